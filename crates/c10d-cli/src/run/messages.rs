//! What the launcher itself says, without ever being held up by a stuck output.

use std::fmt::Write;
use std::sync::mpsc;
use std::time::Duration;

use super::children::ExitStatus;
use super::outcome::Failure;
use super::output::say;
use super::supervisor;
use super::worker::Worker;

/// How many failed ranks a message names.
const MOST_LISTED: usize = 8;

pub(super) fn list<'a>(failed: impl Iterator<Item = &'a (Worker, ExitStatus)>) -> String {
    let mut parts: Vec<_> =
        failed.map(|(worker, status)| format!("rank {} {status}", worker.placement.rank)).collect();
    let more = parts.len().saturating_sub(MOST_LISTED);
    if more > 0 {
        parts.truncate(MOST_LISTED);
        parts.push(format!("{more} more failed"));
    }
    parts.join(", ")
}

pub(super) fn summary(heading: &str, first: &Failure, failed: &[(Worker, ExitStatus)]) -> String {
    let mut text = format!("{heading}: {}", first.text);
    let (culprit, others): (Vec<_>, Vec<_>) =
        failed.iter().partition(|(worker, _)| Some(worker.placement.rank) == first.rank);
    // A rank that was replaced may have failed before.
    if let Some((worker, _)) = culprit.last() {
        for (name, tail) in ["output", "error"].into_iter().zip(&worker.tails) {
            let lines = tail.lines();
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

/// Like [`say`], for the thread that must stay free to end the ranks even if the output is stuck.
pub(super) fn say_with_timeout(text: String) {
    run_with_timeout(Duration::from_secs(5), move || say(text));
}

/// Runs `work` on a thread of its own, and waits for it no longer than `limit`.
pub(super) fn run_with_timeout(limit: Duration, work: impl FnOnce() + Send + 'static) {
    let (busy, done) = mpsc::channel::<()>();
    let _ = supervisor::spawn("timed", move || {
        work();
        drop(busy);
    });
    let _ = done.recv_timeout(limit);
}
