//! Packets between pairs of ranks, in order. MPI only ever holds buffers that the wire owns.

use std::collections::{BTreeMap, HashSet};
use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use c10d_core::Result;
use mpi::ffi;

use super::comm::byte;
use super::{Comm, Shared, call};

const TAG: c_int = 0;

/// A packet that MPI is reading or writing. If it is dropped before its end, it is leaked.
#[derive(Debug)]
struct Flight {
    request: Shared<ffi::MPI_Request>,
    bytes: mem::ManuallyDrop<Vec<u8>>,
}

impl Flight {
    fn new(bytes: Vec<u8>) -> Self {
        // SAFETY: it is a constant.
        let request = Shared(unsafe { ffi::RSMPI_REQUEST_NULL });
        Self { request, bytes: mem::ManuallyDrop::new(bytes) }
    }

    /// The packet, once MPI is done with it.
    fn land(&mut self) -> Result<Option<Vec<u8>>> {
        let mut is_done = 0;
        // SAFETY: the request is live or null, and the pointers are valid for the writes.
        unsafe { call!(MPI_Test(&mut self.request.0, &mut is_done, ffi::RSMPI_STATUS_IGNORE)) }?;
        Ok((is_done != 0).then(|| mem::take(&mut *self.bytes)))
    }
}

#[derive(Debug)]
pub(crate) struct Wire {
    comm: Arc<Comm>,
    /// By the packet's number.
    leaving: BTreeMap<u64, Flight>,
    sent: u64,
    /// The packet that `poll` last looked at.
    tested: u64,
    /// With their senders, oldest first.
    arriving: Vec<(usize, Flight)>,
}

impl Wire {
    pub(crate) fn new(comm: Arc<Comm>) -> Self {
        Self { comm, leaving: BTreeMap::new(), sent: 0, tested: 0, arriving: Vec::new() }
    }

    /// Starts sending, and returns a number for [`has_left`](Self::has_left).
    pub(crate) fn send(&mut self, peer: usize, packet: Vec<u8>) -> Result<u64> {
        let mut flight = Flight::new(packet);
        let (start, len) = (flight.bytes.as_ptr().cast(), flight.bytes.len() as c_int);
        // SAFETY: the flight keeps the bytes in place until MPI is done with them.
        unsafe {
            call!(MPI_Isend(
                start,
                len,
                byte(),
                peer as c_int,
                TAG,
                self.comm.raw(),
                &mut flight.request.0
            ))
        }?;
        self.sent += 1;
        if flight.land()?.is_none() {
            self.leaving.insert(self.sent, flight);
        }
        Ok(self.sent)
    }

    /// Whether MPI will deliver a packet with no further help from this rank.
    pub(crate) fn has_left(&mut self, number: u64) -> Result<bool> {
        let has_left = self
            .leaving
            .get_mut(&number)
            .map_or(Ok(true), |flight| flight.land().map(|bytes| bytes.is_some()))?;
        if has_left {
            self.leaving.remove(&number);
        }
        Ok(has_left)
    }

    /// Lets MPI make progress, and gives the next packet that is whole, with its sender.
    pub(crate) fn poll(&mut self) -> Result<Option<(usize, Vec<u8>)>> {
        // Nobody asks after some packets, such as those of a call that failed.
        let next = self.leaving.range(self.tested + 1..).chain(&self.leaving).next();
        if let Some((&number, _)) = next {
            self.tested = number;
            self.has_left(number)?;
        }
        // SAFETY: the pointers are valid for the writes, the status is written when a message is
        // found, and the flight keeps the bytes in place until MPI is done with them.
        unsafe {
            let (mut is_found, mut message, mut status) =
                (0, ffi::RSMPI_MESSAGE_NULL, MaybeUninit::zeroed());
            call!(MPI_Improbe(
                ffi::RSMPI_ANY_SOURCE,
                TAG,
                self.comm.raw(),
                &mut is_found,
                &mut message,
                status.as_mut_ptr()
            ))?;
            if is_found != 0 {
                let (status, mut len): (ffi::MPI_Status, _) = (status.assume_init(), 0);
                call!(MPI_Get_count(&status, byte(), &mut len))?;
                let mut flight = Flight::new(vec![0; len as usize]);
                call!(MPI_Imrecv(
                    flight.bytes.as_mut_ptr().cast(),
                    len,
                    byte(),
                    &mut message,
                    &mut flight.request.0
                ))?;
                self.arriving.push((status.MPI_SOURCE as usize, flight));
            }
        }
        let mut held_up = HashSet::new();
        for index in 0..self.arriving.len() {
            let (sender, flight) = &mut self.arriving[index];
            if !held_up.contains(sender)
                && let Some(bytes) = flight.land()?
            {
                return Ok(Some((self.arriving.remove(index).0, bytes)));
            }
            held_up.insert(*sender);
        }
        Ok(None)
    }
}
