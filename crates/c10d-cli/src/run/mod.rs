//! `c10d run`: the launcher.

mod args;
mod attempt;
mod binding;
mod cluster;
mod family;
mod keeper;
mod output;
mod worker;

use std::fmt::{Display, Write};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;

pub(crate) use self::args::{Args, instead_of, parse_ranks};
pub(crate) use self::binding::allowed_cpus;
use self::cluster::{Cluster, Failure, Roll, Verdict};
use self::family::End;
use self::keeper::Events;
use self::output::Stream;
use self::worker::{Site, Worker};
use crate::limits::Descriptors;

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    keeper::run(|events| launch(&Arc::new(args), events))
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

fn list<'a>(failed: impl Iterator<Item = &'a (Worker, End)>) -> String {
    let mut ends: Vec<_> =
        failed.map(|(worker, end)| format!("rank {} {end}", worker.rank)).collect();
    let more = ends.split_off(ends.len().min(8)).len();
    ends.extend((more > 0).then(|| format!("{more} more failed")));
    ends.join(", ")
}

fn summary(heading: &str, first: &Failure, failed: &[(Worker, End)]) -> String {
    let mut text = format!("{heading}: {}", first.text);
    let (culprit, others): (Vec<_>, Vec<_>) =
        failed.iter().partition(|(worker, _)| Some(worker.rank) == first.rank);
    for (worker, _) in culprit {
        for (name, lines) in
            ["output", "error"].into_iter().zip(worker.tails.iter().map(|tail| tail.lines()))
        {
            if !lines.is_empty() {
                let _ = write!(
                    text,
                    "\n  the last lines of its standard {name}:\n    {}",
                    lines.join("\n    ")
                );
            }
        }
        if let Some(logs) = &worker.logs {
            let _ = write!(text, "\n  its logs are in {}", logs.display());
        }
    }
    if !others.is_empty() {
        let _ = write!(text, "\n  also, {}", list(others.into_iter()));
    }
    text
}

/// A line from the launcher itself. It carries on if nobody reads it.
fn say(text: impl Display) {
    let _ = Stream::Err.write(format!("c10d: {text}\n").as_bytes());
}

/// The same for the thread that must stay free to end the ranks, even if the output is stuck.
fn say_soon(text: String) {
    briefly(Duration::from_secs(5), move || say(text));
}

/// Waits for `work`, but no longer than `limit`.
fn briefly(limit: Duration, work: impl FnOnce() + Send + 'static) {
    let (busy, done) = mpsc::channel::<()>();
    let _ = keeper::spawn("errand", move || {
        work();
        drop(busy);
    });
    let _ = done.recv_timeout(limit);
}
