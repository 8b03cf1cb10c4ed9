//! The segment that a group's ranks on one host share, and how a rank waits at it.
//!
//! `absent.rs` stands in when the `shm` feature is off.

mod attach;
mod lending;
mod mappings;

use std::io;
use std::sync::Arc;

use c10d_core::Error;
use c10d_core::backend::{Deadline, GroupState};
use c10d_core::call::Stamp;
use c10d_core::failure::{Fault, Suspicion};
use c10d_kernels::copy;
use c10d_sys::process;
use shm_transport::raw::{Arrival, Board, Lifeline};

pub(crate) use self::attach::Attachment;
use self::mappings::Mappings;
use crate::collectives::brief::Exchange;
use crate::collectives::{Inboxes, Lent, capacity};
use crate::rank::RankContext;

/// The call on whose behalf a seat waits.
pub(crate) struct Caller<'a> {
    pub(crate) stamp: &'a Stamp,
    pub(crate) context: &'a RankContext,
    pub(crate) group: &'a Arc<GroupState>,
    pub(crate) deadline: &'a mut Deadline,
}

/// A rank's seat at the board. Dropping it tells the others that the rank has left.
#[derive(Debug)]
pub(crate) struct Seat {
    board: Board,
    /// The group's rank at each seat.
    ranks: Vec<usize>,
    /// How much of the outbox was last asked for.
    filled: usize,
    mappings: Mappings,
    /// Room for the loans of one call, which is kept so that calls do not allocate.
    lent: Vec<Lent>,
}

/// A seat, in a call.
pub(crate) struct Waiting<'a> {
    pub(crate) seat: &'a mut Seat,
    pub(crate) caller: Caller<'a>,
}

impl Exchange for Waiting<'_> {
    #[inline(always)]
    fn seat(&self) -> usize {
        self.seat.seat()
    }

    #[inline(always)]
    fn publish(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        copy(self.seat.outbox(bytes.len())?, bytes);
        // A brief call takes as long as this step, unless it is part of one that began earlier.
        self.caller.deadline.is_instant = !self.caller.deadline.has_begun();
        self.seat.step(&mut self.caller)
    }

    #[inline(always)]
    fn inbox(&self, seat: usize) -> &[u8] {
        self.seat.inbox(seat)
    }
}

impl Inboxes for Board {
    #[inline(always)]
    fn of(&self, seat: usize) -> &[u8] {
        self.inbox(seat)
    }
}

fn out_of_memory(error: io::Error) -> Fault {
    Error::io("cannot allocate shared memory", error).into()
}

impl Seat {
    /// Takes this rank's seat at a board of `ranks`, all of which have attached.
    pub(crate) fn new(
        attachment: Attachment,
        context: &RankContext,
        group: &GroupState,
        ranks: &[usize],
    ) -> Result<Self, Fault> {
        let seat = ranks.partition_point(|&rank| rank < group.rank());
        let capacity = capacity(ranks.len(), context.choices.threads);
        let board =
            Board::new(attachment.segment, seat, ranks.len(), capacity).map_err(out_of_memory)?;
        let ringer = board.ringer();
        group.on_failure(move || ringer.ring());
        Ok(Self {
            board,
            ranks: ranks.to_vec(),
            filled: 0,
            mappings: Mappings::default(),
            lent: Vec::new(),
        })
    }

    /// Stores the other seats' lifelines in `context`, where they are checked for deaths, and
    /// returns this rank's own lifeline for it to hold. Only the job's first group calls this.
    pub(crate) fn share_lifelines(&self, context: &RankContext) -> Lifeline {
        let others = self.ranks.iter().enumerate().filter(|&(seat, _)| seat != self.seat());
        context.watch(others.map(|(seat, &rank)| (rank, self.board.lifeline(seat))).collect());
        self.board.lifeline(self.seat())
    }

    #[inline]
    pub(crate) fn seat(&self) -> usize {
        self.board.seat()
    }

    #[inline]
    pub(crate) fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.board.capacity()
    }

    #[inline(always)]
    pub(crate) fn inbox(&self, seat: usize) -> &[u8] {
        self.board.inbox(seat)
    }

    #[inline(always)]
    pub(crate) fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault> {
        self.board.reserve(len).map_err(out_of_memory)?;
        self.filled = len;
        Ok(&mut self.board.boxes().0[..len])
    }

    #[inline(always)]
    pub(crate) fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
        let (outbox, board) = self.board.boxes();
        (outbox, board)
    }

    /// Publishes the outbox, and waits until every rank has.
    #[inline(always)]
    pub(crate) fn step(&mut self, caller: &mut Caller<'_>) -> Result<(), Fault> {
        self.meet(false, caller)?;
        if self.board.offers() == 0 { Ok(()) } else { self.repeat(caller) }
    }

    /// Takes the last step again. Some ranks spent it on offering their buffers, and have now seen
    /// that this one stages its own.
    #[cold]
    fn repeat(&mut self, caller: &mut Caller<'_>) -> Result<(), Fault> {
        let (seat, len) = (self.seat(), self.filled);
        let (outbox, board) = self.board.boxes();
        copy(&mut outbox[..len], &board.inbox(seat)[..len]);
        self.meet(false, caller)
    }

    #[inline(always)]
    fn meet(&mut self, is_offer: bool, caller: &mut Caller<'_>) -> Result<(), Fault> {
        let Caller { stamp, context, group, deadline } = caller;
        self.board.publish(stamp.0, is_offer);
        deadline.begin(group);
        let mut backoff = context.wait_policy.backoff();
        loop {
            match self.board.poll() {
                Arrival::Complete => {
                    deadline.is_instant &= backoff.is_young();
                    return Ok(());
                }
                Arrival::Differs(seat, note) => {
                    return Err(Suspicion::Disagrees {
                        rank: self.ranks[seat],
                        stamp: Stamp(note),
                    }
                    .into());
                }
                Arrival::Awaiting(_) if backoff.snooze() => {}
                Arrival::Awaiting(seat) => self.sleep(seat, context, group, deadline)?,
            }
        }
    }

    #[cold]
    fn sleep(
        &self,
        awaited: usize,
        context: &RankContext,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        context.check_lifelines();
        let missing = || (0..self.ranks.len()).filter(|&seat| !self.board.has_published(seat));
        let limit = deadline.check(group, || missing().map(|seat| self.ranks[seat]).collect())?;
        // The order of these two reads matters. Only if a rank was gone first, and has still not
        // published afterwards, is it certain that it never will.
        let has_vanished = group.control.is_gone(group.identity.members[self.ranks[awaited]])
            && !self.board.has_published(awaited);
        let departed = missing().find(|&seat| self.board.has_deserted(seat));
        if let Some(seat) = departed.or(has_vanished.then_some(awaited)) {
            return Err(Suspicion::Gone(self.ranks[seat]).into());
        }
        self.board.sleep(awaited, limit, || group.failure().is_some());
        if let Some(hook) = process::after_sleep() {
            hook();
        }
        Ok(())
    }
}
