//! The totals of a group's calls.

use std::time::Duration;

/// What this rank has done in a group since it was formed; from
/// [`ProcessGroup::stats`](crate::ProcessGroup::stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The collectives, sends and receives that it has begun. A call on objects counts as several.
    pub calls: u64,
    /// The size of those that have succeeded: that of a message, or of the larger of a collective's
    /// input and output. It is not the traffic, which depends on the algorithm.
    pub bytes: u64,
    /// The time that it has spent inside those that block and have ended, summed over threads. A call
    /// that takes about a microsecond or less may count as none.
    pub waited: Duration,
}
