//! The control plane as groups see it: liveness, aborts, and "which call are you in?".

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Arbiter, GroupState, Request};
use crate::call::CallId;
use crate::failure::Suspicion;

/// How many links [`Control::check_links`] checks at a time. Each takes a descriptor.
pub const LINKS_AT_ONCE: usize = 128;

/// One rank's end of its job's control plane. Only `audit` and `shutdown` block.
pub trait Control: fmt::Debug + Send + Sync {
    /// Starts answering other ranks' questions about a group, and poisons the group when one of its
    /// ranks fails or already has.
    fn register(&self, group: &Arc<GroupState>);

    fn unregister(&self, group: &GroupState);

    /// The registered groups. Of those that one piece of news fails, all have failed or none.
    fn groups(&self) -> Vec<Arc<GroupState>>;

    /// Finds the cause behind a suspicion, and poisons the group with it on every rank.
    ///
    /// The work happens on another thread, so the caller may hold any lock.
    fn investigate(&self, group: Arc<GroupState>, call_id: CallId, suspicion: Suspicion);

    /// Compares this rank's calls with those of some others, and poisons the group if they differ.
    fn audit(&self, group: Arc<GroupState>);

    /// Tells the other ranks that a rank of the job has died. That is final, so it needs proof.
    fn report_death(&self, job_rank: usize);

    /// Whether a rank of the job is known to have died or exited. This rank itself is gone if the
    /// others have declared it dead.
    fn is_gone(&self, job_rank: usize) -> bool;

    /// Whether a rank only seems gone, and may be alive behind a firewall that bars this rank.
    fn is_barred(&self, job_rank: usize) -> bool;

    /// Finds out in the background whether a rank of the job is gone.
    fn ping(&self, job_rank: usize);

    /// Reports, on the control thread, which ranks of the job do not answer within `limit`. It may
    /// take that long for every [`LINKS_AT_ONCE`] of them.
    fn check_links(
        &self,
        job_ranks: Vec<usize>,
        limit: Duration,
        report: Box<dyn FnOnce(Vec<usize>) + Send>,
    );

    /// Notes that this rank has called `shrink` on a group, and is at `arbiter`. While it
    /// `is_choosing` the survivors, calls that wait for it in other groups fail.
    fn set_shrinking(&self, group: &GroupState, arbiter: Arbiter, is_choosing: bool);

    /// Puts a request to a rank of the job as an arbiter. The reply comes on the control thread, and
    /// is `None` if the rank is gone or does not answer within `limit`.
    fn consult(
        &self,
        job_rank: usize,
        key: &str,
        request: Request,
        limit: Duration,
        reply: Box<dyn FnOnce(Option<Vec<u8>>) + Send>,
    );

    /// Tells all ranks that a group has been replaced by the one with this token. They hear it before
    /// they hear that this rank has left.
    fn announce_successor(&self, group: u64, token: u64);

    /// What any rank has announced of a group.
    fn successors(&self, group: u64) -> Vec<u64>;

    /// `limit`, plus the time that an exchange with the farthest rank spends on the network.
    fn allow_for_delay(&self, limit: Duration) -> Duration;

    /// Tells the peers that this rank is leaving, and stops.
    fn shutdown(&self);
}
