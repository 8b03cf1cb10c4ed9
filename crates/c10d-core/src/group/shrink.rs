//! Replacing a group by one without the ranks that were lost, or by one that has grown.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use c10d_sys::wait_notice;

use super::blocking::Blocking;
use super::{Origin, ProcessGroup, Succession};
use crate::agreement::{Agreement, Candidate, Ending, Progress, Setback, Terms};
use crate::call::Op;
use crate::failure::{Cause, Fault};
use crate::{Error, Result};

impl ProcessGroup {
    /// Forms a new group of the ranks that are left. Every survivor calls it, usually after an
    /// error; on a healthy group it aborts first.
    ///
    /// It waits for each rank to call it too, unless that rank is dead. A rank that caused a
    /// timeout gets one more second, and any other until this handle's deadline. Where living ranks
    /// cannot reach each other, it drops as few of them as it can. The survivors agree on who is
    /// left even if more die meanwhile, and keep their order. See
    /// [`parent_ranks`](Self::parent_ranks) and [`last_common_call`](Self::last_common_call).
    ///
    /// Calls that wait for this rank in other groups fail, so that their ranks can come here too.
    ///
    /// ```
    /// # use c10d::Error;
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() == 1 {
    ///     return pg.clone().close(); // or it dies
    /// }
    /// assert!(matches!(pg.barrier(), Err(Error::PeerLost { rank: 1, .. })));
    /// let survivors = pg.shrink()?;
    /// survivors.barrier()?;
    /// assert_eq!(survivors.parent_ranks(), Some(&[0, 2][..]));
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Excluded`] if the others went on without this rank. [`Error::Unavailable`] if the
    /// ranks that this one reaches cannot rule out that others go on too: as when the store is lost
    /// and a member is neither here nor known to be dead, or when `min_world_size` calls for a majority.
    pub fn shrink(&self) -> Result<ProcessGroup> {
        self.check_can_regroup(Op::Shrink)?;
        self.group().declare_failure(Cause::Shrinking { rank: self.rank(), elsewhere: false });
        self.regroup(Op::Shrink)
    }

    /// For a group made by [`shrink`](Self::shrink), the last call on the old group that every
    /// survivor completed, as [`last_completed_call`](Self::last_completed_call) numbers them.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.last_common_call(), None);
    /// assert_eq!(pg.shrink()?.last_common_call(), Some(0));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn last_common_call(&self) -> Option<u64> {
        self.progress().iter().map(|progress| progress.completed).min()
    }

    /// For a group made by `shrink`, how far each member had come in the old group.
    #[doc(hidden)]
    pub fn progress(&self) -> &[Progress] {
        self.group().origin.as_ref().map_or(&[], |origin| &origin.progress)
    }

    /// Sets what the next group's [`progress`](Self::progress) says of this rank.
    #[doc(hidden)]
    pub fn set_mark(&self, mark: u64) {
        self.group().succession.mark.store(mark, Ordering::Relaxed);
    }

    pub(super) fn cannot_regroup(&self, op: Op) -> Error {
        let (site, name) = (self.group().site(op), self.backend());
        Error::unsupported(format!("{site}: the {name} backend cannot shrink or grow a group"))
    }

    pub(super) fn check_can_regroup(&self, op: Op) -> Result<()> {
        let group = self.group();
        group.check_process(op)?;
        if !group.capabilities.shrink {
            return Err(self.cannot_regroup(op));
        }
        group.job(op).map(drop)
    }

    /// `shrink`, but without aborting the group: all members are known to be coming.
    #[doc(hidden)]
    pub fn regroup(&self, op: Op) -> Result<ProcessGroup> {
        let group = self.group();
        let _turn = group.sequencer.turn();
        let next = match group.succession.is_current() {
            true => Some(self.agree(op, None)?),
            false => None,
        };
        let next = group.succession.end().or(next).ok_or_else(|| self.replaced(op))?;
        group.reported.store(true, Ordering::Relaxed);
        next.note_membership();
        Ok(next)
    }

    /// Settles whether `grown` replaces this group. This rank has connected it and voted for it, and
    /// `vote` is how that call ended. After an error, `shrink` gives the group to go on in.
    #[doc(hidden)]
    pub fn settle_growth(&self, grown: &ProcessGroup, vote: Result<()>) -> Result<()> {
        let group = self.group();
        let op = Op::Admit;
        let _turn = group.sequencer.turn();
        let token = grown.group().state.identity.id;
        let candidate = Candidate { token, group: (grown.clone(), Ok(())), is_ready: vote.is_ok() };
        let next = self.agree(op, Some(candidate))?;
        if next.group().state.identity.id == token {
            group.succession.end();
            group.reported.store(true, Ordering::Relaxed);
            return Ok(());
        }
        group.succession.prepare(next);
        group.declare_failure(Cause::Shrinking { rank: self.rank(), elsewhere: false });
        vote.and(Err(group.fail(op.into(), Fault::Poisoned)))
    }

    /// The first call on a `grown` group once it stands. It tells the newcomers so. If it fails, so does
    /// the caller's next.
    #[doc(hidden)]
    pub fn confirm_growth(&self, grown: &ProcessGroup) {
        if grown.highest(Op::Admit, 0).is_ok() {
            grown.group().succession.standing.lock().trust();
            grown.note_membership();
        } else if self.needs_majority() {
            // A majority that had lost the arbiter may have gone on from this group instead.
            grown.group().succession.standing.lock().doubt(self.world_size());
        }
    }

    fn needs_majority(&self) -> bool {
        self.epoch().is_some() && 2 * self.group().min_world_size > self.world_size()
    }

    /// Closes a grown group that does not stand. A member that thinks otherwise cannot shrink it.
    #[doc(hidden)]
    pub fn discard(self) {
        self.disown();
        // Nobody needs what this rank has sent, so the drop need not wait for it.
        self.group().state.poison(Cause::Closed);
    }

    /// Announces a successor that no rank has.
    pub(super) fn disown(&self) {
        let state = &self.group().state;
        state.control.announce_successor(state.identity.id, u64::MAX);
    }

    /// Replaces this group, failed or not, by one of `ranks`. All of them call it with the same list,
    /// and it is up to them that the rest do not go on.
    #[doc(hidden)]
    pub fn shrink_to(&self, ranks: &[usize]) -> Result<ProcessGroup> {
        let group = self.group();
        let op = Op::Shrink;
        self.check_can_regroup(op)?;
        self.check_members(op, ranks)?;
        let origin = Origin { ranks: ranks.to_vec(), progress: Vec::new() };
        let succession = group.succession.next(group.succession.arbiter);
        let child = self.child(op, self.salt_for(ranks), origin, succession)?;
        child.connect(op, None)?;
        group.reported.store(true, Ordering::Relaxed);
        child.note_membership();
        Ok(child)
    }

    pub(super) fn replaced(&self, op: Op) -> Error {
        let problem =
            "this group has been shrunk already, or has grown; use the group that came of it";
        self.group().invalid(op, problem)
    }

    /// Runs the agreement, and returns the group that stands.
    fn agree(
        &self,
        op: Op,
        candidate: Option<Candidate<(ProcessGroup, Result<()>)>>,
    ) -> Result<ProcessGroup> {
        let group = self.group();
        let job = group.job(op)?;
        let Succession { mark, standing, .. } = &group.succession;
        let least = group.min_world_size;
        let terms = Terms {
            group: group.state.identity.id,
            rank: self.rank(),
            members: group.state.identity.members.clone(),
            timeout: self.timeout,
            needs_majority: self.needs_majority(),
        };
        let progress =
            Progress { completed: self.last_completed_call(), mark: mark.load(Ordering::Relaxed) };
        let mut around = Blocking::start(self, &job)?;
        let mut standing = standing.lock();
        let agreement = Agreement::new(&terms, &mut around, &mut standing, progress, candidate);
        let mut context = Context::from_waker(Waker::noop());
        let Poll::Ready(ending) = pin!(agreement.run(group.state.failure())).poll(&mut context)
        else {
            unreachable!("these surroundings block, and are never pending")
        };

        if let Ok(Ending::Formed((next, _)) | Ending::Rumoured((next, _))) = &ending {
            next.group().succession.standing.lock().follow(&standing);
        }

        let site = group.site(op);
        match ending {
            Ok(Ending::Formed((next, _))) => Ok(next),
            Ok(Ending::Rumoured((next, _))) => {
                next.group().succession.standing.lock().doubt(0);
                Ok(next)
            }
            Ok(Ending::Failed((child, connected))) => {
                connected?;
                Err(child.group().fail(op.into(), Fault::Poisoned))
            }
            Ok(Ending::Excluded) => Err(Error::excluded(format!(
                "{site}: rank {} came too late or could not reach the others, and they went on without it",
                self.rank()
            ))),
            Err(Setback::ArbiterLost(error)) => Err(Error::unavailable(format!("{site}: {error}"))),
            Err(Setback::NoQuorum(ranks)) => {
                let rule = match terms.needs_majority {
                    true => format!("with a min_world_size of {least} only a majority may go on"),
                    false => "the store is lost".into(),
                };
                Err(Error::unavailable(format!(
                    "{site}: cannot go on without {}, who may be alive and going on elsewhere, since {rule}; check the network",
                    wait_notice::names("rank", &ranks)
                )))
            }
            Err(Setback::Other(error)) => Err(error),
        }
    }
}
