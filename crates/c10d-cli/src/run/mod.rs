//! `c10d run`: the launcher.

mod args;
mod attempt;
mod binding;
mod children;
mod cluster;
mod messages;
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
use self::cluster::{Cluster, Roll, Verdict};
use self::messages::{briefly, list, say_soon, summary};
use self::supervisor::Events;
use self::worker::Site;
use crate::limits::Descriptors;

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    supervisor::run(|events| launch(&Arc::new(args), events))
}

fn launch(args: &Arc<Args>, events: &Events) -> anyhow::Result<ExitCode> {
    let stopped = |signal| {
        say_soon(format!("the launcher got {signal} while it waited for the other nodes"));
        Ok(ExitCode::from(128 + signal as u8))
    };
    let (descriptors, own_args) = (Descriptors::raise()?, args.clone());
    let cluster = match events.unless_stopped(|| Cluster::join(own_args))? {
        Ok(cluster) => Arc::new(cluster),
        Err(signal) => return stopped(signal),
    };
    let site = Site {
        args,
        cpus: binding::sets(args.bind_to, args.nproc_per_node)
            .context("cannot bind the ranks to CPUs")?,
        logs: args
            .log_dir
            .as_deref()
            .map(|parent| {
                log_directory(parent, cluster.run_id())
                    .with_context(|| format!("cannot make a directory in {}", parent.display()))
            })
            .transpose()?,
        descriptors,
    };
    // The last attempt, and the exit code of its failure.
    let mut last: Option<(Arc<Roll>, u8)> = None;
    loop {
        let (seat, party) =
            (cluster.seat()?, (cluster.clone(), last.clone().map(|(roll, _)| roll)));
        let (calling, leaving) = (party.clone(), party);
        let roll = match (
            events.unless_stopped(move || calling.0.call_roll(seat, calling.1.as_deref())),
            last,
        ) {
            (Ok(Ok(roll)), _) => Arc::new(roll),
            (Ok(Err(signal)), _) => {
                briefly(Duration::from_secs(1), move || {
                    _ = leaving.0.leave(seat, leaving.1.as_deref())
                });
                return stopped(signal);
            }
            (Err(error), Some((_, code))) => {
                say_soon(format!(
                    "the job failed, and cannot restart: {}",
                    crate::describe(&error)
                ));
                return Ok(ExitCode::from(code));
            }
            (Err(error), None) => return Err(error),
        };
        let (outcome, restarts) = (attempt::run(&site, &roll, events)?, roll.restarts + 1);
        match outcome.verdict {
            Verdict::Succeeded => {
                if !outcome.failed.is_empty() {
                    say_soon(format!("the job succeeded, though {}", list(outcome.failed.iter())));
                }
                return Ok(ExitCode::from(u8::from(output::has_failed())));
            }
            Verdict::Failed(first) if restarts <= args.max_restarts => {
                let heading = format!("restart {restarts} of {}", args.max_restarts);
                say_soon(summary(&heading, &first, &outcome.failed));
                last = Some((roll, first.code));
            }
            Verdict::Failed(first) | Verdict::Broken(first) => {
                say_soon(summary("the job failed", &first, &outcome.failed));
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
