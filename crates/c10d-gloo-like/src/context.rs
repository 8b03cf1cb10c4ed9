//! The real network and board, as one call's algorithm sees them.

use std::sync::Arc;

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::call::{Channel, Payload, Stamp};

use crate::board::Seat;
use crate::collectives::{Board, Network, Outcome};
use crate::messaging::{Endpoint, MatchKey, Transfer};

pub(crate) struct CallContext<'a> {
    pub(crate) endpoint: &'a Arc<Endpoint>,
    pub(crate) group: &'a Arc<GroupState>,
    pub(crate) deadline: &'a mut Deadline,
    /// `None` if this rank shares memory with no other member.
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    pub(crate) seat: Option<&'a mut Seat>,
    pub(crate) channel: Channel,
    pub(crate) stamp: Stamp,
    /// The size of an element.
    pub(crate) unit: usize,
}

impl Network for CallContext<'_> {
    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn size(&self) -> usize {
        self.group.size()
    }

    fn exchange(&mut self, sends: &[(usize, &[u8])], recvs: &mut [(usize, &mut [u8])]) -> Outcome {
        let Self { stamp, unit, channel, .. } = *self;
        let identity = &self.group.identity;
        // Collectives need no tag. They run in order, and a message of another call has the wrong
        // stamp.
        let key = MatchKey { group: identity.id, channel, tag: 0 };
        let sends = sends.iter().map(|&(rank, bytes)| (rank, Payload::Send(bytes)));
        let recvs = recvs.iter_mut().map(|(rank, bytes)| (*rank, Payload::Recv(&mut **bytes)));
        let transfers = sends.chain(recvs).map(|(rank, payload)| {
            let peer = Some(identity.members[rank]);
            Transfer { peer, key, stamp, unit, payload }
        });
        self.endpoint.run(self.group, self.deadline, transfers, |_, _| {})
    }

    #[inline]
    fn board(&mut self) -> Option<&mut dyn Board> {
        #[cfg(feature = "shm")]
        if self.seat.is_some() {
            return Some(self);
        }
        None
    }
}

#[cfg(feature = "shm")]
mod seated {
    use c10d_core::failure::{Cause, Fault};

    use super::{Board, CallContext, Outcome};
    use crate::board::capacity;
    use crate::collectives::Inboxes;

    const SEATED: &str = "`board` hands the context out only if it has a seat";

    impl Board for CallContext<'_> {
        #[inline(always)]
        fn seat(&self) -> usize {
            self.seat.as_ref().expect(SEATED).seat()
        }

        #[inline(always)]
        fn seats(&self) -> usize {
            self.seat.as_ref().expect(SEATED).ranks().len()
        }

        #[inline(always)]
        fn capacity(&self) -> usize {
            capacity(self.seats())
        }

        #[inline(always)]
        fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault> {
            self.seat.as_mut().expect(SEATED).outbox(len)
        }

        fn step(&mut self) -> Outcome {
            let seat = self.seat.as_mut().expect(SEATED);
            seat.step(self.stamp, &self.endpoint.rank, self.group, self.deadline)
        }

        #[inline(always)]
        fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
            self.seat.as_mut().expect(SEATED).boxes()
        }

        fn length_mismatch(&self, seat: usize, sent: usize, expected: usize) -> Fault {
            let unit = self.unit.max(1);
            let sender = (self.seat.as_ref().expect(SEATED).ranks()[seat], sent / unit);
            let receiver = (self.group.rank(), expected / unit);
            Cause::length(self.deadline.call_id, sender, receiver).into()
        }
    }
}
