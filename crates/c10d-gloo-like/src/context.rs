//! The real network and board, as one call's algorithm sees them.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::call::{Channel, Stamp};

use crate::board::Seat;
use crate::collectives::{Board, Network, Outcome, Transfers};
use crate::messaging::{Endpoint, Flight, MatchKey, Transfer};

pub(crate) struct CallContext<'a> {
    pub(crate) endpoint: &'a Arc<Endpoint>,
    pub(crate) group: &'a Arc<GroupState>,
    pub(crate) deadline: RefCell<&'a mut Deadline>,
    flight: RefCell<Flight<'a>>,
    channel: Channel,
    stamp: Stamp,
    /// The size of an element.
    unit: usize,
}

impl<'a> CallContext<'a> {
    #[inline(always)]
    pub(crate) fn new(
        endpoint: &'a Arc<Endpoint>,
        group: &'a Arc<GroupState>,
        deadline: &'a mut Deadline,
        channel: Channel,
        stamp: Stamp,
        unit: usize,
    ) -> Self {
        let flight = RefCell::new(Flight::new(endpoint, group));
        Self { endpoint, group, deadline: RefCell::new(deadline), flight, channel, stamp, unit }
    }

    /// Lends `body` the board at which this rank has its `seat`, if it has one.
    #[inline(always)]
    pub(crate) fn at_board<T>(
        &self,
        seat: Option<&mut Seat>,
        body: impl FnOnce(Option<&mut dyn Board>) -> T,
    ) -> T {
        #[cfg(feature = "shm")]
        let mut seated = seat.map(|seat| seated::Seated { seat, call: self });
        #[cfg(feature = "shm")]
        return body(seated.as_mut().map(|seated| seated as &mut dyn Board));
        #[cfg(not(feature = "shm"))]
        body(seat.and(None))
    }
}

impl Network for CallContext<'_> {
    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn size(&self) -> usize {
        self.group.size()
    }

    unsafe fn post(&self, tag: u32, transfers: Transfers<'_, '_>) -> Outcome {
        let Self { stamp, unit, channel, .. } = *self;
        let identity = &self.group.identity;
        self.deadline.borrow_mut().begin(self.group);
        // All calls use the same tags. They run in order, and a message of another call has the
        // wrong stamp.
        let key = MatchKey { group: identity.id, channel, tag };
        let transfers = transfers.map(|(rank, payload)| {
            let peer = Some(identity.members[rank]);
            Transfer { peer, key, stamp, unit, payload }
        });
        // SAFETY: the caller keeps the buffers borrowed for as long as the flight needs.
        unsafe { self.flight.borrow_mut().post(tag, transfers) }
    }

    fn is_complete(&self, tag: u32) -> bool {
        self.flight.borrow().is_complete(tag)
    }

    fn withdraw(&self, tag: u32) {
        self.flight.borrow_mut().withdraw(Some(tag));
    }

    fn progress(&self) {
        self.flight.borrow_mut().progress();
    }

    fn wait(&self) -> Outcome {
        self.flight.borrow_mut().wait(&mut self.deadline.borrow_mut())
    }
}

#[cfg(feature = "shm")]
mod seated {
    use c10d_core::failure::{Cause, Fault};

    use super::{Board, CallContext, Outcome, Seat};
    use crate::board::Caller;
    use crate::collectives::{Inboxes, Loan, WorkOnLoans};

    pub(super) struct Seated<'a, 'b> {
        pub(super) seat: &'a mut Seat,
        pub(super) call: &'a CallContext<'b>,
    }

    impl Seated<'_, '_> {
        /// Runs a method of the seat that may wait.
        #[inline(always)]
        fn waiting<T>(&mut self, method: impl FnOnce(&mut Seat, &mut Caller<'_>) -> T) -> T {
            let CallContext { endpoint, group, deadline, stamp, .. } = self.call;
            let deadline = &mut deadline.borrow_mut();
            method(self.seat, &mut Caller { stamp, context: &endpoint.rank, group, deadline })
        }
    }

    impl Board for Seated<'_, '_> {
        #[inline(always)]
        fn seat(&self) -> usize {
            self.seat.seat()
        }

        #[inline(always)]
        fn seats(&self) -> usize {
            self.seat.ranks().len()
        }

        #[inline(always)]
        fn capacity(&self) -> usize {
            self.seat.capacity()
        }

        #[inline(always)]
        fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault> {
            self.seat.outbox(len)
        }

        fn step(&mut self) -> Outcome {
            self.waiting(Seat::step)
        }

        #[inline(always)]
        fn inbox(&self, seat: usize) -> &[u8] {
            self.seat.inbox(seat)
        }

        fn lend(&mut self, loan: &Loan<'_>, work: &mut WorkOnLoans<'_>) -> Result<bool, Fault> {
            let Some(mut lending) = self.waiting(|seat, caller| seat.lend(loan, caller))? else {
                return Ok(false);
            };
            // SAFETY: the seat outlives this call, and no algorithm lends within its work on loans.
            work(self, &mut unsafe { lending.loans() })?;
            self.waiting(|seat, caller| seat.settle(lending, caller))?;
            Ok(true)
        }

        #[inline(always)]
        fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
            self.seat.boxes()
        }

        fn length_mismatch(&self, seat: usize, sent: usize, expected: usize) -> Fault {
            let unit = self.call.unit.max(1);
            let sender = (self.seat.ranks()[seat], sent / unit);
            let receiver = (self.call.group.rank(), expected / unit);
            Cause::length(self.call.deadline.borrow().call_id, sender, receiver).into()
        }
    }
}
