//! The real links and board, as one call's algorithm sees them.

use std::sync::Arc;

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::call::{Channel, Stamp};
use c10d_core::failure::{Cause, Fault};

use crate::collectives::{Board, Inboxes, Network, Outcome};
use crate::messaging::{Buffer, Endpoint, MatchKey, Transfer};
use crate::shm::{self, Seat};

pub(crate) struct CallContext<'a> {
    pub(crate) endpoint: &'a Arc<Endpoint>,
    pub(crate) group: &'a Arc<GroupState>,
    pub(crate) deadline: &'a mut Deadline,
    /// `None` if this rank shares memory with no other member.
    pub(crate) table: Option<&'a mut Seat>,
    pub(crate) channel: Channel,
    pub(crate) stamp: Stamp,
    /// The size of an element.
    pub(crate) unit: usize,
}

const SEATED: &str = "a rank with neighbours has a table";

impl Network for CallContext<'_> {
    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn size(&self) -> usize {
        self.group.size()
    }

    fn exchange(&mut self, sends: &[(usize, &[u8])], recvs: &mut [(usize, &mut [u8])]) -> Outcome {
        let identity = &self.group.identity;
        // Collectives need no tag: they run in order, and a message out of turn has the wrong stamp.
        let (key, stamp, unit) =
            (MatchKey { group: identity.id, channel: self.channel, tag: 0 }, self.stamp, self.unit);
        let sends = sends.iter().map(|&(rank, bytes)| (rank, Buffer::Send(bytes)));
        let recvs = recvs.iter_mut().map(|(rank, bytes)| (*rank, Buffer::Recv(bytes)));
        let transfers = sends.chain(recvs).map(|(rank, buffer)| Transfer {
            peer: Some(identity.members[rank]),
            key,
            stamp,
            unit,
            buffer,
        });
        self.endpoint.run(self.group, self.deadline, transfers, |_, _| {})
    }

    #[inline]
    fn board(&mut self) -> Option<&mut dyn Board> {
        if self.table.is_some() { Some(self) } else { None }
    }
}

impl Board for CallContext<'_> {
    #[inline(always)]
    fn seat(&self) -> usize {
        self.table.as_ref().map_or(0, |table| table.seat())
    }

    #[inline(always)]
    fn seats(&self) -> usize {
        self.table.as_ref().map_or(1, |table| table.ranks().len())
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        shm::capacity(self.seats())
    }

    #[inline(always)]
    fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault> {
        self.table.as_mut().expect(SEATED).outbox(len)
    }

    #[inline(always)]
    fn step(&mut self) -> Outcome {
        self.table.as_mut().expect(SEATED).step(
            self.stamp,
            self.endpoint,
            self.group,
            self.deadline,
        )
    }

    #[inline(always)]
    fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
        self.table.as_mut().expect(SEATED).boxes()
    }

    fn length_mismatch(&self, seat: usize, sent: usize, expected: usize) -> Fault {
        let (sender, unit) = (self.table.as_ref().expect(SEATED).ranks()[seat], self.unit.max(1));
        Cause::length(self.deadline.call_id, (sender, sent / unit), (self.rank(), expected / unit))
            .into()
    }
}
