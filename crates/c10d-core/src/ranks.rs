//! How ranks are numbered, in a job and in its groups.

use c10d_sys::wait_notice;

use crate::{Error, Result};

/// The largest number of ranks in a job.
pub const MAX_WORLD_SIZE: usize = 65_536;

/// Refuses a world size past the limits. `name` is the setting that the size came from.
pub fn check_world_size(name: &str, size: usize) -> Result<()> {
    if (1..=MAX_WORLD_SIZE).contains(&size) {
        return Ok(());
    }
    Err(Error::config(format!("{name} is {size}, but must be from 1 to {MAX_WORLD_SIZE}")))
}

/// Which group this is.
#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    /// The same on all members, and unique in the job.
    pub id: u64,
    pub name: String,
    /// This process's rank in the group.
    pub rank: usize,
    /// The job's rank for each of the group's.
    pub members: Vec<usize>,
}

/// 1, 2, 4 and so on, below `size`: the distances at which ⌈log₂ size⌉ rounds reach every rank.
pub fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit)
}

/// Ranks in ascending order, as `rank 2` or `ranks 0-2, 5`.
pub fn in_full(ranks: &[usize]) -> String {
    format!("{} {}", noun(ranks), runs(ranks).join(", "))
}

/// [`in_full`], cut short if it would not fit a line.
pub fn brief(ranks: &[usize]) -> String {
    format!("{} {}", noun(ranks), wait_notice::list(runs(ranks).into_iter()))
}

fn noun(ranks: &[usize]) -> &'static str {
    if ranks.len() == 1 { "rank" } else { "ranks" }
}

fn runs(ranks: &[usize]) -> Vec<String> {
    let run = |run: &[usize]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
    };
    ranks.chunk_by(|a, b| a + 1 == *b).map(run).collect()
}
