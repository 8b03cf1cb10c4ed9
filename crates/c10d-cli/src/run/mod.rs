//! `c10d run`: the launcher.

mod args;
mod attempt;
mod binding;
mod children;
mod cluster;
mod error_file;
mod evidence;
mod gpus;
mod healing;
mod messages;
mod outcome;
mod output;
mod rdzv_conf;
mod referee;
mod supervisor;
mod timed;
mod unsupported;
mod worker;

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use tempfile::TempDir;

use self::args::OnFailure;
pub(crate) use self::args::{Args, parse_ranks};
use self::attempt::Outcome;
use self::cluster::{Cluster, Previous, Round, Sequel};
use self::error_file::{ErrorFile, Report};
use self::messages::{list, summary};
use self::outcome::Verdict;
use self::supervisor::Events;
use self::timed::{run_with_timeout, say_with_timeout};
pub(crate) use self::unsupported::{instead_of, warn_of_ignored_variables};
use self::worker::WorkerSpec;
use crate::limits::Descriptors;

/// How long a launcher that was stopped tries to tell the store. That takes about ten round trips.
const LEAVING_TIME: Duration = Duration::from_secs(3);

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    args.check()?;
    for setting in &args.rdzv_conf.ignored {
        output::say(format_args!("{setting} in --rdzv-conf is ignored"));
    }
    supervisor::run(|events| {
        let error_file = ErrorFile::open();
        let ending =
            launch(&Arc::new(args), events, error_file.as_ref().and_then(ErrorFile::scratch));
        let report = match &ending {
            Ok(ending) => ending.as_ref().map(|failed| failed.report.clone()),
            Err(error) => Some(Report::new(&crate::describe(error), 1)),
        };
        if let (Some(error_file), Some(report)) = (error_file, report) {
            error_file.write(&report);
        }
        Ok(ending?.map_or(ExitCode::SUCCESS, |failed| failed.code.into()))
    })
}

/// How a launcher that has failed tells of that.
#[derive(Clone)]
struct Failed {
    code: u8,
    report: Report,
}

impl Failed {
    fn new(message: &str, code: u8) -> Self {
        Self { code, report: Report::new(message, code) }
    }
}

/// Runs the job, and returns `None` if it has succeeded.
fn launch(
    args: &Arc<Args>,
    events: &Events,
    scratch: Option<&Path>,
) -> anyhow::Result<Option<Failed>> {
    let stopped = |signal| {
        let message = format!("the launcher got {signal} while it waited for the other nodes");
        say_with_timeout(message.clone());
        Ok(Some(Failed::new(&message, 128 + signal as u8)))
    };
    let descriptors = Descriptors::raise()?;
    let own_args = args.clone();
    let cluster = match events.unless_stopped(|| Cluster::join(own_args))? {
        Ok(cluster) => Arc::new(cluster),
        Err(signal) => return stopped(signal),
    };
    let cpus = binding::sets(args.bind_to, args.nproc_per_node)
        .context("cannot bind the ranks to CPUs")?;
    let logs = log_directory(args, cluster.run_id())?;
    let spec = WorkerSpec { args, cpus, logs, scratch, descriptors };

    // The attempt before a restart, with what to report if there can be none.
    let mut last: Option<(Previous, Failed)> = None;
    loop {
        let (meeting, previous) = (cluster.clone(), last.clone().map(|(previous, _)| previous));
        let last_round = previous.as_ref().map(|previous| previous.round.clone());
        let last_failure = last.as_ref().map(|(_, failed)| failed.clone());
        let round = match events.unless_stopped(move || meeting.rendezvous(previous.as_ref())) {
            Ok(Ok(Sequel::Attempt(round))) => Arc::<Round>::from(round),
            Ok(Ok(Sequel::Exhausted)) => {
                let message = "the job failed, and no restart is left";
                say_with_timeout(message.into());
                return Ok(last_failure.or_else(|| Some(Failed::new(message, 1))));
            }
            Ok(Ok(Sequel::Unneeded)) => {
                say_with_timeout("the job has ended before there was room for this node".into());
                return Ok(last_failure);
            }
            Ok(Err(signal)) => {
                run_with_timeout(LEAVING_TIME, move || drop(cluster.leave(last_round.as_deref())));
                return stopped(signal);
            }
            Err(error) => {
                if last_failure.is_none() {
                    return Err(error);
                }
                let reason = crate::describe(&error);
                say_with_timeout(format!("the job failed, and cannot restart: {reason}"));
                return Ok(last_failure);
            }
        };
        if args.nnodes.is_range() && last.is_some() {
            say_with_timeout(describe_restart(args, &round));
        }
        if last.is_none() && round.placements.iter().any(|it| args.stdin_rank >= it.world_size) {
            let rank = args.stdin_rank;
            say_with_timeout(format!("--stdin-rank is {rank}, but the job has no such rank"));
        }
        let outcome = attempt::run(&spec, &round, events)?;
        match conclude(args, &round, &outcome) {
            Next::Restart(failed) => {
                last = Some((
                    Previous { round, has_failed: outcome.verdict != Verdict::Resized },
                    failed,
                ));
            }
            Next::Exit(ending) => {
                run_with_timeout(LEAVING_TIME, move || {
                    round.mark_ending();
                    let _ = cluster.retire(!outcome.has_left);
                });
                return Ok(ending);
            }
        }
    }
}

enum Next {
    /// With what to report in case that fails.
    Restart(Failed),
    Exit(Option<Failed>),
}

/// Says how an attempt has ended.
fn conclude(args: &Args, round: &Round, Outcome { verdict, has_left, failed }: &Outcome) -> Next {
    // Under `replace` the restarts are for single ranks.
    let may_restart = args.on_failure != OnFailure::Replace && !has_left;
    let restarts = round.restarts + 1;
    let (heading, first, next): (String, _, fn(Failed) -> Next) = match verdict {
        Verdict::Succeeded => {
            if !failed.is_empty() {
                say_with_timeout(format!("the job succeeded, though {}", list(failed.iter())));
            }
            return Next::Exit(
                output::has_failed().then(|| Failed::new("the ranks' output was lost", 1)),
            );
        }
        Verdict::Resized => {
            return Next::Restart(Failed::new("the job was stopped to let a node in", 1));
        }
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
            ("the job failed".into(), first, |failed| Next::Exit(Some(failed)))
        }
    };
    say_with_timeout(summary(&heading, first, failed));
    next(Failed { code: first.code, report: Report::of(first, failed) })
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

/// Where this launch's logs go, if there are any.
fn log_directory(args: &Args, run_id: &str) -> anyhow::Result<Option<PathBuf>> {
    if let Some(parent) = &args.log_dir {
        let context = || format!("cannot make a directory in {}", parent.display());
        return new_directory(parent, run_id).with_context(context).map(Some);
    }
    if args.redirects.is_empty() && args.tee.is_empty() {
        return Ok(None);
    }
    let directory =
        TempDir::with_prefix("c10d-logs-").context("cannot make a directory for logs")?;
    say_with_timeout(format!("the logs are in {}", directory.path().display()));
    Ok(Some(directory.keep()))
}

/// A new one, so that no earlier run's logs are lost.
fn new_directory(parent: &Path, run_id: &str) -> io::Result<PathBuf> {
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
