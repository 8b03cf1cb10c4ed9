//! How a meeting's messages speak of its participants, which are ranks or nodes.

use c10d_core::Error;
use c10d_sys::wait_notice;

/// What the participants are called in messages.
#[derive(Debug)]
pub struct Words {
    pub(super) occasion: &'static str,
    pub(super) member: &'static str,
    pub(super) size: &'static str,
    rank_setting: &'static str,
    pub(super) size_setting: &'static str,
}

/// The wording for a meeting of a job's ranks.
pub const RANKS: &Words = &Words {
    occasion: "init",
    member: "rank",
    size: "world size",
    rank_setting: "RANK",
    size_setting: "WORLD_SIZE",
};
/// The wording for a meeting of a job's launchers, one on each node.
pub const NODES: &Words = &Words {
    occasion: "launch",
    member: "node",
    size: "node count",
    rank_setting: "--node-rank",
    size_setting: "--nnodes",
};

impl Words {
    pub(super) fn names(&self, ranks: &[usize]) -> String {
        wait_notice::names(self.member, ranks)
    }

    pub(super) fn claimed_twice(&self, rank: usize) -> Error {
        let Self { occasion, member, rank_setting, .. } = self;
        Error::config(format!(
            "{occasion}: two processes claim {member} {rank}; give each its own {rank_setting}, and each job its own store"
        ))
    }

    pub(super) fn missing(&self, ranks: Vec<usize>) -> Error {
        let Self { occasion, member, .. } = self;
        let message = format!(
            "{occasion} timed out waiting for {}; check that every {member} was started, with the same store and job id",
            self.names(&ranks)
        );
        Error::timeout(ranks, message)
    }
}
