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

/// The process that has failed `first`, if it was on this node.
pub(super) fn culprit<'a>(
    first: &Failure,
    failed: &'a [(Worker, ExitStatus)],
) -> Option<&'a Worker> {
    // A rank that was replaced may have failed before.
    failed
        .iter()
        .map(|(worker, _)| worker)
        .rfind(|worker| Some(worker.placement.rank) == first.rank)
}

pub(super) fn summary(heading: &str, first: &Failure, failed: &[(Worker, ExitStatus)]) -> String {
    let mut text = format!("{heading}: {}", first.text);
    if let Some(worker) = culprit(first, failed) {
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
    let others =
        list(failed.iter().filter(|(worker, _)| Some(worker.placement.rank) != first.rank));
    if !others.is_empty() {
        let _ = write!(text, "\n  also, {others}");
    }
    text
}
