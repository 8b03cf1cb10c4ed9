//! What the launcher itself says, without ever being held up by a stuck output.

use std::fmt::{Display, Write};
use std::sync::mpsc;
use std::time::Duration;

use super::children::End;
use super::cluster::Failure;
use super::output::Stream;
use super::supervisor;
use super::worker::Worker;

pub(super) fn list<'a>(failed: impl Iterator<Item = &'a (Worker, End)>) -> String {
    let mut ends: Vec<_> =
        failed.map(|(worker, end)| format!("rank {} {end}", worker.rank)).collect();
    let more = ends.split_off(ends.len().min(8)).len();
    ends.extend((more > 0).then(|| format!("{more} more failed")));
    ends.join(", ")
}

pub(super) fn summary(heading: &str, first: &Failure, failed: &[(Worker, End)]) -> String {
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
pub(super) fn say(text: impl Display) {
    let _ = Stream::Err.write(format!("c10d: {text}\n").as_bytes());
}

/// The same for the thread that must stay free to end the ranks, even if the output is stuck.
pub(super) fn say_soon(text: String) {
    briefly(Duration::from_secs(5), move || say(text));
}

/// Waits for `work`, but no longer than `limit`.
pub(super) fn briefly(limit: Duration, work: impl FnOnce() + Send + 'static) {
    let (busy, done) = mpsc::channel::<()>();
    let _ = supervisor::spawn("errand", move || {
        work();
        drop(busy);
    });
    let _ = done.recv_timeout(limit);
}
