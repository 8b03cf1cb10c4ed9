//! Where a group's members agree, and what they do when that place is lost.
//!
//! The arbiter is the job's store at first. Its successor is a table in the lowest living member.
//! A rank cannot tell an arbiter that has died from one that only it has lost, where the others may
//! be going on. So a successor decides nothing until every member has come to it or is known to be
//! dead, and a rank never returns to an arbiter that it has left.
//!
//! If the group `needs_majority`, a majority will do instead, and then every arbiter demands one.

use super::ledger::Line;
use crate::backend::Arbiter;

impl Arbiter {
    /// The number of its first round. No two arbiters have a round in common.
    pub(super) fn first_round(self) -> u64 {
        match self {
            Self::Store => 0,
            Self::Member(rank) => (rank as u64 + 1) << 32,
        }
    }
}

/// One rank's dealings with the arbiters of a group. It outlasts a `shrink` that fails.
#[derive(Debug)]
pub struct Standing {
    pub(super) arbiter: Arbiter,
    /// Whether all members are known to have this arbiter, so that it may leave any of them out.
    pub(super) is_common: bool,
    /// See [`doubt`](Self::doubt).
    pub(super) elders: usize,
    pub(super) abandoned: Vec<Arbiter>,
    /// The ranks of each group that this rank has entered without hearing the outcome. Such a group may
    /// stand, so no other may unless it has a majority of those ranks too.
    pub(super) pledges: Vec<Vec<usize>>,
    /// The latest decision that this rank has read, and where. It belongs in that arbiter's ledger.
    pub(super) last_line: Option<(Arbiter, Line)>,
}

impl Standing {
    /// For a group whose members all start with `arbiter`.
    pub fn new(arbiter: Arbiter) -> Self {
        let (abandoned, pledges) = (Vec::new(), Vec::new());
        Self { arbiter, is_common: true, elders: 0, abandoned, pledges, last_line: None }
    }

    /// For a group that replaces the one of `earlier`.
    pub(crate) fn follow(&mut self, earlier: &Self) {
        self.last_line = earlier.last_line;
    }

    /// For a group that this rank has gone on in, though the others may have given it up. It then leaves
    /// out no member that may be alive, unless a majority of the first `elders` agrees.
    pub fn doubt(&mut self, elders: usize) {
        (self.is_common, self.elders) = (false, elders);
    }

    /// All members have turned out to be in the group.
    pub fn trust(&mut self) {
        (self.is_common, self.elders) = (true, 0);
    }
}
