//! How an attempt can end, as the nodes tell each other.

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Failure {
    /// `None` if a node failed, and not a rank.
    pub(super) rank: Option<usize>,
    /// As in "rank 1 on HOST exited with code 7".
    pub(super) text: String,
    pub(super) code: u8,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Verdict {
    Succeeded,
    Failed(Failure),
    /// A node is gone, so there can be no restart.
    Broken(Failure),
}

pub(super) enum VoteEvent {
    Verdict(Verdict),
    /// This node has lost the others, for this reason.
    CutOff(String),
}
