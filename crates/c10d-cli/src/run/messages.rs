//! How the launcher words the failures of ranks.

use std::fmt::Write;

use super::children::ExitStatus;
use super::outcome::Failure;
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
