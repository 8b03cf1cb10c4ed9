//! Packets between pairs of ranks, in order. MPI only ever holds buffers that the wire owns.

use std::collections::{BTreeMap, HashSet};
use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use c10d_core::Result;
use mpi::ffi;

use super::comm::byte;
use super::{Comm, Shared, call, has_ended, tags};

/// A packet that MPI is reading or writing. If it is dropped before its end, it is leaked.
#[derive(Debug)]
struct Request {
    handle: Shared<ffi::MPI_Request>,
    bytes: mem::ManuallyDrop<Vec<u8>>,
}

impl Request {
    fn new(bytes: Vec<u8>) -> Self {
        // SAFETY: `RSMPI_REQUEST_NULL` is a constant that nothing writes.
        let handle = Shared(unsafe { ffi::RSMPI_REQUEST_NULL });
        Self { handle, bytes: mem::ManuallyDrop::new(bytes) }
    }

    /// The packet, once MPI is done with it.
    fn test(&mut self) -> Result<Option<Vec<u8>>> {
        // SAFETY: the request is live or null.
        let is_done = unsafe { has_ended(&mut self.handle.0) }?;
        Ok(is_done.then(|| mem::take(&mut *self.bytes)))
    }
}

#[derive(Debug)]
pub(crate) struct Wire {
    comm: Arc<Comm>,
    /// The sends that MPI has not completed, by the packet's number.
    sends: BTreeMap<u64, Request>,
    sent: u64,
    /// The packet that `poll` last looked at.
    tested: u64,
    /// The receives that have not been handed out, each with its sender, oldest first.
    receives: Vec<(usize, Request)>,
}

impl Wire {
    pub(crate) fn new(comm: Arc<Comm>) -> Self {
        Self { comm, sends: BTreeMap::new(), sent: 0, tested: 0, receives: Vec::new() }
    }

    /// Starts sending, and returns a number for [`is_sent`](Self::is_sent).
    pub(crate) fn send(&mut self, peer: usize, packet: Vec<u8>) -> Result<u64> {
        let mut request = Request::new(packet);
        let start = request.bytes.as_ptr().cast();
        let len = request.bytes.len() as c_int;
        // SAFETY: the request keeps the bytes in place until MPI is done with them.
        unsafe {
            call!(MPI_Isend(
                start,
                len,
                byte(),
                peer as c_int,
                tags::WIRE,
                self.comm.raw(),
                &mut request.handle.0
            ))
        }?;
        self.sent += 1;
        if request.test()?.is_none() {
            self.sends.insert(self.sent, request);
        }
        Ok(self.sent)
    }

    /// Whether MPI will deliver a packet with no further help from this rank.
    pub(crate) fn is_sent(&mut self, number: u64) -> Result<bool> {
        let Some(request) = self.sends.get_mut(&number) else { return Ok(true) };
        let is_sent = request.test()?.is_some();
        if is_sent {
            self.sends.remove(&number);
        }
        Ok(is_sent)
    }

    /// Lets MPI make progress, and gives the next packet that is whole, with its sender.
    pub(crate) fn poll(&mut self) -> Result<Option<(usize, Vec<u8>)>> {
        // Test one send each time, in turn. Otherwise those that nobody waits for, such as a failed
        // call's, would never be freed.
        let next = self.sends.range(self.tested + 1..).chain(&self.sends).next();
        if let Some((&number, _)) = next {
            self.tested = number;
            self.is_sent(number)?;
        }
        // SAFETY: the pointers are valid for the writes, the status is written when a message is
        // found, and the request keeps the bytes in place until MPI is done with them.
        unsafe {
            let mut is_found = 0;
            let mut message = ffi::RSMPI_MESSAGE_NULL;
            let mut status = MaybeUninit::zeroed();
            call!(MPI_Improbe(
                ffi::RSMPI_ANY_SOURCE,
                tags::WIRE,
                self.comm.raw(),
                &mut is_found,
                &mut message,
                status.as_mut_ptr()
            ))?;
            if is_found != 0 {
                let status: ffi::MPI_Status = status.assume_init();
                let mut len = 0;
                call!(MPI_Get_count(&status, byte(), &mut len))?;
                let mut request = Request::new(vec![0; len as usize]);
                call!(MPI_Imrecv(
                    request.bytes.as_mut_ptr().cast(),
                    len,
                    byte(),
                    &mut message,
                    &mut request.handle.0
                ))?;
                self.receives.push((status.MPI_SOURCE as usize, request));
            }
        }
        let mut blocked_senders = HashSet::new();
        for index in 0..self.receives.len() {
            let (sender, request) = &mut self.receives[index];
            if !blocked_senders.contains(sender)
                && let Some(bytes) = request.test()?
            {
                let (sender, _) = self.receives.remove(index);
                return Ok(Some((sender, bytes)));
            }
            blocked_senders.insert(*sender);
        }
        Ok(None)
    }
}
