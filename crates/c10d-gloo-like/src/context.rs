//! The real links and board, as one call's algorithm sees them.

use std::sync::Arc;

use c10d_core::backend::{GroupState, Watch};
use c10d_core::call::Stamp;
use c10d_core::failure::{Cause, Fault};

use crate::collectives::{Board, Outcome, Transport};
use crate::messaging::{Address, Buffer, Endpoint, Lane, Order};
use crate::shm::{self, Table};

pub(crate) struct Mesh<'a> {
    pub(crate) endpoint: &'a Arc<Endpoint>,
    pub(crate) group: &'a Arc<GroupState>,
    pub(crate) watch: &'a mut Watch,
    /// `None` if this rank shares memory with no other member.
    pub(crate) table: Option<&'a mut Table>,
    pub(crate) lane: Lane,
    pub(crate) stamp: Stamp,
    /// The size of an element.
    pub(crate) unit: usize,
}

const SEATED: &str = "a rank with neighbours has a table";

impl Transport for Mesh<'_> {
    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn size(&self) -> usize {
        self.group.size()
    }

    fn exchange(&mut self, sends: &[(usize, &[u8])], recvs: &mut [(usize, &mut [u8])]) -> Outcome {
        let identity = &self.group.identity;
        // Collectives need no tag: they run in order, and a message out of turn has the wrong stamp.
        let (address, stamp, unit) =
            (Address { group: identity.id, lane: self.lane, tag: 0 }, self.stamp, self.unit);
        let sends = sends.iter().map(|&(rank, bytes)| (rank, Buffer::Send(bytes)));
        let recvs = recvs.iter_mut().map(|(rank, bytes)| (*rank, Buffer::Recv(bytes)));
        let orders = sends.chain(recvs).map(|(rank, buffer)| Order {
            peer: Some(identity.members[rank]),
            address,
            stamp,
            unit,
            buffer,
        });
        self.endpoint.run(self.group, self.watch, orders, |_, _| {})
    }
}

impl Board for Mesh<'_> {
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
        self.table.as_mut().expect(SEATED).step(self.stamp, self.endpoint, self.group, self.watch)
    }

    #[inline(always)]
    fn boxes<'a>(&'a mut self) -> (&'a mut [u8], impl Fn(usize) -> &'a [u8]) {
        self.table.as_mut().expect(SEATED).boxes()
    }

    fn length_mismatch(&self, seat: usize, sent: usize, expected: usize) -> Fault {
        let (sender, unit) = (self.table.as_ref().expect(SEATED).ranks()[seat], self.unit.max(1));
        Cause::length(self.watch.subject, (sender, sent / unit), (self.rank(), expected / unit))
            .into()
    }
}
