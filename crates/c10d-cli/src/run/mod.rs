//! `c10d run`: the launcher.

mod args;
mod attempt;
mod binding;
mod children;
mod cluster;
mod evidence;
mod healing;
mod messages;
mod outcome;
mod output;
mod referee;
mod supervisor;
mod timed;
mod worker;

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;

use self::args::OnFailure;
pub(crate) use self::args::{Args, instead_of, parse_ranks};
use self::attempt::Outcome;
use self::cluster::{Cluster, Previous, Round, Sequel};
use self::messages::{list, summary};
use self::outcome::Verdict;
use self::supervisor::Events;
use self::timed::{run_with_timeout, say_with_timeout};
use self::worker::WorkerSpec;
use crate::limits::Descriptors;

/// How long a launcher that was stopped tries to tell the store. That takes about ten round trips.
const LEAVING_TIME: Duration = Duration::from_secs(3);

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    supervisor::run(|events| launch(&Arc::new(args), events))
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

    // The attempt before a restart, with the code to exit with if there can be none.
    let mut last: Option<(Previous, u8)> = None;
    loop {
        let (meeting, previous) = (cluster.clone(), last.clone().map(|(previous, _)| previous));
        let last_round = previous.as_ref().map(|previous| previous.round.clone());
        let last_code = last.as_ref().map(|&(_, code)| ExitCode::from(code));
        let round = match events.unless_stopped(move || meeting.rendezvous(previous.as_ref())) {
            Ok(Ok(Sequel::Attempt(round))) => Arc::<Round>::from(round),
            Ok(Ok(Sequel::Exhausted)) => {
                say_with_timeout("the job failed, and no restart is left".into());
                return Ok(last_code.unwrap_or(ExitCode::FAILURE));
            }
            Ok(Ok(Sequel::Unneeded)) => {
                say_with_timeout("the job has ended before there was room for this node".into());
                return Ok(last_code.unwrap_or(ExitCode::SUCCESS));
            }
            Ok(Err(signal)) => {
                run_with_timeout(LEAVING_TIME, move || drop(cluster.leave(last_round.as_deref())));
                return stopped(signal);
            }
            Err(error) => {
                let Some(code) = last_code else { return Err(error) };
                let reason = crate::describe(&error);
                say_with_timeout(format!("the job failed, and cannot restart: {reason}"));
                return Ok(code);
            }
        };
        if args.nnodes.is_range() && last.is_some() {
            say_with_timeout(describe_restart(args, &round));
        }
        let outcome = attempt::run(&spec, &round, events)?;
        match conclude(args, &round, &outcome) {
            Next::Restart(code) => {
                last = Some((
                    Previous { round, has_failed: outcome.verdict != Verdict::Resized },
                    code,
                ));
            }
            Next::Exit(code) => {
                run_with_timeout(LEAVING_TIME, move || {
                    round.mark_ending();
                    let _ = cluster.retire(!outcome.has_left);
                });
                return Ok(ExitCode::from(code));
            }
        }
    }
}

enum Next {
    /// With the exit code in case that fails.
    Restart(u8),
    Exit(u8),
}

/// Says how an attempt has ended.
fn conclude(args: &Args, round: &Round, Outcome { verdict, has_left, failed }: &Outcome) -> Next {
    // Under `replace` the restarts are for single ranks.
    let may_restart = args.on_failure != OnFailure::Replace && !has_left;
    let restarts = round.restarts + 1;
    let (heading, first, next): (String, _, fn(u8) -> Next) = match verdict {
        Verdict::Succeeded => {
            if !failed.is_empty() {
                say_with_timeout(format!("the job succeeded, though {}", list(failed.iter())));
            }
            return Next::Exit(output::has_failed().into());
        }
        Verdict::Resized => return Next::Restart(1),
        // Only the next muster shows whether a node was lost.
        Verdict::Failed(first) | Verdict::Broken(first)
            if may_restart && args.nnodes.is_range() =>
        {
            ("the attempt failed".into(), first, Next::Restart)
        }
        Verdict::Failed(first) if may_restart && restarts <= args.max_restarts => {
            (format!("restart {restarts} of {}", args.max_restarts), first, Next::Restart)
        }
        Verdict::Failed(first) | Verdict::Broken(first) => {
            ("the job failed".into(), first, Next::Exit)
        }
    };
    say_with_timeout(summary(&heading, first, failed));
    next(first.code)
}

fn describe_restart(args: &Args, round: &Round) -> String {
    let reason = match round.change {
        (0, 0) => format!("restart {} of {}", round.restarts, args.max_restarts),
        (1, 0) => "a node joins".into(),
        (0, 1) => "a node is lost".into(),
        (came, went) => format!("{came} nodes join and {went} are lost"),
    };
    format!("{reason}; starting again, with {} of {} nodes", round.nodes, args.nnodes)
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
