//! How ranks are numbered, in a job and in its groups.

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
