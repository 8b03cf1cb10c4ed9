//! The control plane as groups see it: liveness, aborts, and "which call are you in?".

use std::fmt;
use std::sync::Arc;

use crate::backend::GroupState;
use crate::call::CallId;
use crate::failure::Suspicion;

/// One rank's end of its job's control plane. Only `audit` and `shutdown` block.
pub trait Control: fmt::Debug + Send + Sync {
    /// Starts answering other ranks' questions about a group, and poisons the group when one of its
    /// ranks fails or already has.
    fn register(&self, group: &Arc<GroupState>);

    fn unregister(&self, group: &GroupState);

    /// Finds the cause behind a suspicion, and poisons the group with it on every rank.
    ///
    /// The work happens on another thread, so the caller may hold any lock.
    fn investigate(&self, group: Arc<GroupState>, call_id: CallId, suspicion: Suspicion);

    /// Compares this rank's calls with those of some others, and poisons the group if they differ.
    fn audit(&self, group: Arc<GroupState>);

    /// Tells the other ranks that a rank of the job has died.
    fn report_death(&self, job_rank: usize);

    /// Whether a rank of the job is known to have died or exited.
    fn is_gone(&self, job_rank: usize) -> bool;

    /// Finds out in the background whether a rank of the job is gone.
    fn ping(&self, job_rank: usize);

    /// Tells the peers that this rank is leaving, and stops.
    fn shutdown(&self);
}
