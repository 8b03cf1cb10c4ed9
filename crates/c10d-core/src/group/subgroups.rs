//! Groups within groups.
//!
//! Members derive a new group's id from what they already share, so forming one needs neither the
//! store nor the ranks that stay out.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use super::{ProcessGroup, Succession};
use crate::agreement::Progress;
use crate::backend::{Deadline, GroupState, Intent};
use crate::buffer::Target;
use crate::call::{Collective, Counts, Op, digest};
use crate::failure::Cause;
use crate::ranks::Identity;
use crate::{Error, Result};

/// How a group relates to the one that it was made from.
#[derive(Debug)]
pub(super) struct Origin {
    pub(super) ranks: Vec<usize>,
    /// Empty unless `shrink` made the group.
    pub(super) progress: Vec<Progress>,
}

impl ProcessGroup {
    /// Divides the group. All ranks call it, and those that pass the same `color` get a group,
    /// ordered by `key` and then by their rank here. A rank that passes `None` gets none.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let alike = pg.split(Some(pg.rank() as u32 % 2), 0)?.unwrap();
    /// assert_eq!(alike.world_size(), [2, 1, 2][pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// Only [those of any call](Self#errors).
    pub fn split(&self, color: Option<u32>, key: usize) -> Result<Option<ProcessGroup>> {
        let group = self.group();
        let op = Op::Split;
        group.check_usable(op)?;
        let _turn = group.turn(op)?;
        let own = color.map_or(u64::MAX, u64::from);
        let mut choices = vec![[own, key as u64]; self.world_size()];
        let collective = Collective::AllGather { counts: Counts::Equal(2) };
        self.run(op, collective, None, Target::of(choices.as_flattened_mut()))?;
        if color.is_none() {
            let mut deadline = Deadline::new(op.into(), self.timeout);
            group
                .backend
                .skip_split(&mut deadline)
                .map_err(|fault| group.fail(op.into(), fault))?;
            deadline.end(&group.state, true);
            return Ok(None);
        }
        let mut ranks: Vec<usize> =
            (0..self.world_size()).filter(|&rank| choices[rank][0] == own).collect();
        ranks.sort_by_key(|&rank| choices[rank][1]);
        self.form(op, digest([self.last_completed_call(), own]), &ranks).map(Some)
    }

    /// Forms a group of `ranks`, in which `ranks[i]` has rank `i`.
    ///
    /// Only the members call it, each with the same list. It takes no place in this group's order
    /// of collectives. If it fails for want of a member, this group is poisoned too.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() != 1 {
    ///     let ends = pg.new_group(&[2, 0])?;
    ///     assert_eq!(ends.all_gather_object(&pg.rank())?, [2, 0]);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the list lacks this rank, repeats one, or has one that does not exist;
    /// and [those of any call](Self#errors).
    pub fn new_group(&self, ranks: &[usize]) -> Result<ProcessGroup> {
        let group = self.group();
        let op = Op::NewGroup;
        group.check_usable(op)?;
        self.check_members(op, ranks)?;
        group.vet(op, || Intent::Subgroup)?;
        self.form(op, self.salt_for(ranks), ranks)
    }

    pub(super) fn check_members(&self, op: Op, ranks: &[usize]) -> Result<()> {
        let group = self.group();
        let mut seen = HashSet::new();
        for &rank in ranks {
            group.check_rank(op, "member", rank)?;
            if !seen.insert(rank) {
                return Err(group.invalid(op, format_args!("rank {rank} is listed twice")));
            }
        }
        if !seen.contains(&self.rank()) {
            return Err(group.invalid(
                op,
                format_args!("only members call, and rank {} is not listed", self.rank()),
            ));
        }
        Ok(())
    }

    /// A number that only these ranks derive, and another each time.
    pub(super) fn salt_for(&self, ranks: &[usize]) -> u64 {
        let list = digest(ranks.iter().map(|&rank| rank as u64));
        let mut formed = self.group().formed.lock();
        digest([list, *formed.entry(list).and_modify(|count| *count += 1).or_default()])
    }

    /// Each rank's rank in the group on which [`split`](Self::split),
    /// [`new_group`](Self::new_group) or [`shrink`](Self::shrink) was called to make this one.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.parent_ranks(), None);
    /// let reversed = pg.split(Some(0), 9 - pg.rank())?.unwrap();
    /// assert_eq!(reversed.parent_ranks(), Some(&[2, 1, 0][..]));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn parent_ranks(&self) -> Option<&[usize]> {
        self.group().origin.as_ref().map(|origin| &origin.ranks[..])
    }

    /// Makes and connects a child. A lost or missing member fails this group too.
    fn form(&self, op: Op, salt: u64, ranks: &[usize]) -> Result<ProcessGroup> {
        let group = self.group();
        let origin = Origin { ranks: ranks.to_vec(), progress: Vec::new() };
        let child =
            self.child(op, salt, origin, Succession::new(group.succession.arbiter, None))?;
        let Err(error) = child.connect(op, Some(group)) else { return Ok(child) };
        let Some(mut cause) = child.group().state.failure().cloned() else { return Err(error) };
        let translate = |rank: &mut usize| *rank = ranks.get(*rank).copied().unwrap_or(*rank);
        match &mut cause {
            Cause::Lost { rank, .. } => translate(rank),
            Cause::Timeout { call_id, late, .. } if call_id.forms_group() => {
                for (rank, _) in late {
                    translate(rank);
                }
            }
            Cause::Closed => return Err(error),
            // This failure concerns only the child: a faster member may have used it already, for
            // example. Return the child, whose first call reports the failure.
            _ if matches!(
                error,
                Error::Mismatch { .. } | Error::Timeout { .. } | Error::Aborted { .. }
            ) =>
            {
                child.group().reported.store(false, Ordering::Relaxed);
                return Ok(child);
            }
            _ => return Err(error),
        }
        Err(group.fail(op.into(), cause.into()))
    }

    /// Makes a group of the origin's ranks, which include this one. It is not connected yet.
    pub(super) fn child(
        &self,
        op: Op,
        salt: u64,
        origin: Origin,
        succession: Succession,
    ) -> Result<ProcessGroup> {
        let ranks = &origin.ranks;
        let group = self.group();
        let job = group.job(op)?;
        let parent = &group.state.identity;
        let id = digest([parent.id, op as u64, salt]);
        let rank =
            ranks.iter().position(|&rank| rank == parent.rank).expect("the caller is a member");
        let identity = Identity {
            id,
            name: format!("{op}-{:012x}", id >> 16),
            rank,
            members: ranks.iter().map(|&rank| parent.members[rank]).collect(),
        };
        let state = GroupState::new(identity, job.control.clone());
        let backend = match op {
            Op::Split => group.backend.split(state.clone()),
            _ => group.backend.subgroup(state.clone()),
        };
        let topology = group.topology.subset(ranks);
        Ok(Self::assemble(job, state, backend, topology, self.timeout, Some(origin), succession))
    }
}
