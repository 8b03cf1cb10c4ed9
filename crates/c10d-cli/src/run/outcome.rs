//! How an attempt can end, as the nodes tell each other, and what it is told meanwhile.

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Failure {
    /// `None` if a node failed, and not a rank.
    pub(super) rank: Option<usize>,
    /// As in "rank 1 on HOST exited with code 7".
    pub(super) text: String,
    pub(super) code: u8,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Verdict {
    Succeeded,
    Failed(Failure),
    /// A node is gone, so there can be no restart of the same nodes.
    Broken(Failure),
    /// The job is to start again with a node that is waiting.
    Resized,
}

pub(super) enum News {
    Verdict(Verdict),
    /// This node has lost the others, for this reason.
    CutOff(String),
    Start(Placement),
    /// The job has gone on without the process that has this serial number.
    LeftBehind(u32),
    /// A node is waiting, and there is room for it.
    NodeWaiting,
}

/// What a process is told of its place in the job.
#[derive(Clone, Copy, Default)]
pub(super) struct Placement {
    /// Counts the processes that this launcher has started in the attempt.
    pub(super) serial: u32,
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) local_rank: usize,
    pub(super) node: usize,
    pub(super) nodes: usize,
    pub(super) restarts: usize,
    pub(super) is_newcomer: bool,
}
