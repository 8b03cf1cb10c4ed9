//! Letting ranks into a running job. A grown group is the first of a new [`Job`](super::Job), which
//! only the `c10d` crate can start. So the work is left to it, as the [`Membership`].

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::ProcessGroup;
use crate::agreement::Arbiter;
use crate::buffer::Target;
use crate::call::{Collective, Op};
use crate::failure::Cause;
use crate::{ReduceOp, Result};

/// This process's part in a job, across all the groups that replace each other.
#[doc(hidden)]
pub trait Membership: Any + fmt::Debug + Send + Sync {
    /// See [`ProcessGroup::admit`].
    fn admit(&self, group: &ProcessGroup) -> Result<Option<ProcessGroup>>;

    /// The job now consists of this group.
    fn note(&self, group: &ProcessGroup);
}

/// What a [`Job`](super::Job) starts with. Apart from the `membership`, it is the same on all ranks.
#[doc(hidden)]
#[derive(Debug)]
pub struct Charter {
    /// The number that each rank keeps for life.
    pub numbers: Vec<usize>,
    /// Rises with each group of the whole job.
    pub epoch: u64,
    pub arbiter: Arbiter,
    /// The rank whose process serves the store, if one does.
    pub store_host: Option<usize>,
    pub min_world_size: usize,
    /// `None` for a backend that cannot regroup.
    pub membership: Option<Arc<dyn Membership>>,
}

impl ProcessGroup {
    /// Lets in the processes that are waiting in `builder().join()`. All members call it, on the
    /// group that `init` or `join` gave them or on its latest successor.
    ///
    /// It returns the group to go on in, with the members in their order and the newcomers last; or
    /// `None` if nobody came in, which costs one small collective. A newcomer that does not fit or
    /// dies meanwhile is left out, and this group stays usable.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut pg = pg.clone();
    /// if let Some(grown) = pg.admit()? {
    ///     pg = grown; // and send the newcomers what they need
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` on a sub-group, or on one that has been replaced. `Unsupported` on MPI. If a
    /// member is lost, [those of any call](Self#errors), after which the others
    /// [`shrink`](Self::shrink) this group; and those of `shrink`.
    pub fn admit(&self) -> Result<Option<ProcessGroup>> {
        let group = self.group();
        let op = Op::Admit;
        self.check_can_regroup(op)?;
        group.check_usable(op)?;
        if group.succession.epoch.is_none() {
            return Err(group.invalid(op, "only the group of the whole job can admit ranks"));
        }
        if !group.succession.is_current() {
            return Err(self.replaced(op));
        }
        let _turn = group.turn(op)?;
        self.membership(op)?.admit(self)
    }

    /// For each rank, a number that its process keeps for as long as it is in the job.
    ///
    /// Those who started the job have their first rank, and each newcomer the next number that no
    /// process has had.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let reversed = pg.split(Some(0), 9 - pg.rank())?.unwrap();
    /// assert_eq!(reversed.shrink()?.job_ranks(), [2, 1, 0]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn job_ranks(&self) -> &[usize] {
        &self.group().numbers
    }

    #[doc(hidden)]
    pub fn membership(&self, op: Op) -> Result<Arc<dyn Membership>> {
        self.group().job(op)?.charter.membership.clone().ok_or_else(|| self.cannot_regroup(op))
    }

    pub(super) fn note_membership(&self) {
        if self.epoch().is_some()
            && let Ok(membership) = self.membership(Op::Shrink)
        {
            membership.note(self);
        }
    }

    /// Rises with each group of the whole job. `None` in a sub-group.
    #[doc(hidden)]
    pub fn epoch(&self) -> Option<u64> {
        self.group().succession.epoch
    }

    /// Whether the members still agree through the job's store.
    #[doc(hidden)]
    pub fn has_store(&self) -> bool {
        self.group().succession.arbiter == Arbiter::Store
    }

    #[doc(hidden)]
    pub fn failure(&self) -> Option<&Cause> {
        self.group().state.failure()
    }

    /// Calls `wake` on the control thread once the group has failed or closed.
    #[doc(hidden)]
    pub fn on_failure(&self, wake: impl FnOnce() + Send + 'static) {
        self.group().state.on_failure(wake);
    }

    /// The highest of all ranks' values, by a collective that goes by the name of `op`.
    #[doc(hidden)]
    #[inline]
    pub fn highest(&self, op: Op, own: u32) -> Result<u32> {
        let mut value = [own];
        let reducer = self.reducer::<u32>(op, ReduceOp::Max)?;
        self.run(op, Collective::AllReduce { reducer }, None, Target::of(&mut value))?;
        Ok(value[0])
    }
}
