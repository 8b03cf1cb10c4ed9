//! Saying whom a long wait at the start or the end of a job is for.
//!
//! This goes to standard error and not to `tracing`, because it is for the person who wonders why
//! nothing happens, and most programs have no subscriber.

use std::io::{self, Write};
use std::time::{Duration, Instant};

/// When the first notice is due. The time between notices then doubles.
pub const FIRST: Duration = Duration::from_secs(10);
/// How many ranks a message lists.
const LISTED: usize = 16;

#[derive(Debug)]
pub struct WaitNotice {
    started: Instant,
    due: Duration,
}

impl WaitNotice {
    pub fn start() -> Self {
        Self { started: Instant::now(), due: FIRST }
    }

    /// Prints a notice that names `whom` the wait is for, if one is due.
    pub fn tick(&mut self, whom: impl FnOnce() -> String) {
        let waited = self.started.elapsed();
        if waited >= self.due {
            self.due = waited * 2;
            say(waited, &whom());
        }
    }
}

pub fn say(waited: Duration, whom: &str) {
    warn(&format!("still waiting, after {} s, for {whom}", waited.as_secs()));
}

pub fn warn(text: &str) {
    // In one write, so that the lines of several ranks do not mix.
    let _ = io::stderr().write_all(format!("c10d: {text}\n").as_bytes());
}

/// As in "rank 1, rank 4, 30 more".
pub fn names(noun: &str, ranks: &[usize]) -> String {
    list(ranks.iter().map(|rank| format!("{noun} {rank}")))
}

pub fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let rest = (items.len() > LISTED).then(|| format!("{} more", items.len() - LISTED));
    items.take(LISTED).chain(rest).collect::<Vec<_>>().join(", ")
}

/// A line that a terminal shows and does not obey, whoever chose its labels or host names. The escapes
/// are JSON's, so a line of JSON keeps its meaning.
pub fn printable(line: &str) -> String {
    let is_direction = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let show = |c: char| match c.is_control() || is_direction(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.into(),
    };
    line.chars().map(show).collect()
}
