//! `c10d run`: the launcher.

mod args;
mod attempt;
mod binding;
mod children;
mod cluster;
mod messages;
mod outcome;
mod output;
mod supervisor;
mod worker;

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;

pub(crate) use self::args::{Args, instead_of, parse_ranks};
use self::cluster::{Cluster, Round};
use self::messages::{list, run_with_timeout, say_with_timeout, summary};
use self::outcome::Verdict;
use self::supervisor::Events;
use self::worker::WorkerSpec;
use crate::limits::Descriptors;

/// How long a launcher that was stopped tries to tell the store. That takes about ten round trips.
const LEAVING_TIME: Duration = Duration::from_secs(3);

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    supervisor::run(|events| launch(&Arc::new(args), events))
}

/// The attempt before a restart.
struct FailedAttempt {
    round: Arc<Round>,
    exit_code: u8,
}

fn launch(args: &Arc<Args>, events: &Events) -> anyhow::Result<ExitCode> {
    let stopped = |signal| {
        say_with_timeout(format!("the launcher got {signal} while it waited for the other nodes"));
        Ok(ExitCode::from(128 + signal as u8))
    };
    let descriptors = Descriptors::raise()?;
    let own_args = args.clone();
    let cluster = match events.unless_stopped(|| Cluster::join(own_args))? {
        Ok(cluster) => Arc::new(cluster),
        Err(signal) => return stopped(signal),
    };
    let cpus = binding::sets(args.bind_to, args.nproc_per_node)
        .context("cannot bind the ranks to CPUs")?;
    let logs = match &args.log_dir {
        Some(parent) => Some(
            log_directory(parent, cluster.run_id())
                .with_context(|| format!("cannot make a directory in {}", parent.display()))?,
        ),
        None => None,
    };
    let spec = WorkerSpec { args, cpus, logs, descriptors };

    let mut last: Option<FailedAttempt> = None;
    loop {
        let participant = cluster.participant()?;
        let last_round = last.as_ref().map(|last| last.round.clone());
        let meet = {
            let cluster = cluster.clone();
            let last_round = last_round.clone();
            move || cluster.rendezvous(participant, last_round.as_deref())
        };
        let round = match events.unless_stopped(meet) {
            Ok(Ok(round)) => Arc::new(round),
            Ok(Err(signal)) => {
                let cluster = cluster.clone();
                run_with_timeout(LEAVING_TIME, move || {
                    let _ = cluster.leave(participant, last_round.as_deref());
                });
                return stopped(signal);
            }
            Err(error) => {
                let Some(last) = last else { return Err(error) };
                let reason = crate::describe(&error);
                say_with_timeout(format!("the job failed, and cannot restart: {reason}"));
                return Ok(ExitCode::from(last.exit_code));
            }
        };
        let outcome = attempt::run(&spec, &round, events)?;
        let restarts = round.restarts + 1;
        match outcome.verdict {
            Verdict::Succeeded => {
                if !outcome.failed.is_empty() {
                    say_with_timeout(format!(
                        "the job succeeded, though {}",
                        list(outcome.failed.iter())
                    ));
                }
                return Ok(ExitCode::from(u8::from(output::has_failed())));
            }
            Verdict::Failed(first) if restarts <= args.max_restarts => {
                let heading = format!("restart {restarts} of {}", args.max_restarts);
                say_with_timeout(summary(&heading, &first, &outcome.failed));
                last = Some(FailedAttempt { round, exit_code: first.code });
            }
            Verdict::Failed(first) | Verdict::Broken(first) => {
                say_with_timeout(summary("the job failed", &first, &outcome.failed));
                return Ok(ExitCode::from(first.code));
            }
        }
    }
}

/// A new directory, so that no earlier run's logs are lost.
fn log_directory(parent: &Path, run_id: &str) -> io::Result<PathBuf> {
    fs::create_dir_all(parent)?;
    let name: String = run_id
        .chars()
        .take(64)
        .map(|c| if c.is_alphanumeric() || c == '-' { c } else { '_' })
        .collect();
    let mut number = 0;
    loop {
        let directory = path::absolute(parent.join(format!("{name}_{number}")))?;
        match fs::create_dir(&directory) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            outcome => return outcome.map(|()| directory),
        }
    }
}
