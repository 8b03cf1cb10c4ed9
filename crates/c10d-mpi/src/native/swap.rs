//! One packet out and one in, on buffers of our own, so that a deadline may abandon both.

use std::ffi::c_int;
use std::mem;

use c10d_core::Result;
use mpi::ffi;

use super::comm::byte;
use super::{Comm, Shared, call, has_ended};

#[derive(Debug)]
pub(crate) struct Swap {
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// Each is `Some` while MPI has its buffer.
    send: Option<Shared<ffi::MPI_Request>>,
    receive: Option<Shared<ffi::MPI_Request>>,
}

/// Forgets a request that has ended, and tells whether it has.
fn test(request: &mut Option<Shared<ffi::MPI_Request>>) -> Result<bool> {
    let Some(Shared(handle)) = request else { return Ok(true) };
    // SAFETY: the request is live.
    let is_done = unsafe { has_ended(handle) }?;
    request.take_if(|_| is_done);
    Ok(is_done)
}

impl Swap {
    /// No packet may be longer than `capacity`, which must be the same on all ranks.
    pub(crate) fn new(capacity: usize) -> Self {
        Self { outgoing: vec![0; capacity], incoming: vec![0; capacity], send: None, receive: None }
    }

    /// The buffers for sending and for receiving. Neither may be with MPI.
    pub(crate) fn buffers(&mut self) -> (&mut [u8], &[u8]) {
        assert!(self.send.is_none() && self.receive.is_none());
        (&mut self.outgoing, &self.incoming)
    }

    /// Starts to send the first `len` bytes.
    pub(crate) fn send(&mut self, comm: &Comm, peer: usize, tag: c_int, len: usize) -> Result<()> {
        assert!(self.send.is_none());
        let start = self.outgoing[..len].as_ptr().cast();
        // SAFETY: while `self.send` is set, nothing writes or frees the buffer.
        unsafe {
            let Shared(handle) = self.send.insert(Shared(ffi::RSMPI_REQUEST_NULL));
            call!(MPI_Isend(start, len as c_int, byte(), peer as c_int, tag, comm.raw(), handle))
        }
    }

    pub(crate) fn receive(&mut self, comm: &Comm, peer: usize, tag: c_int) -> Result<()> {
        assert!(self.receive.is_none());
        let (start, len) = (self.incoming.as_mut_ptr().cast(), self.incoming.len() as c_int);
        // SAFETY: while `self.receive` is set, nothing reads or frees the buffer.
        unsafe {
            let Shared(handle) = self.receive.insert(Shared(ffi::RSMPI_REQUEST_NULL));
            call!(MPI_Irecv(start, len, byte(), peer as c_int, tag, comm.raw(), handle))
        }
    }

    pub(crate) fn is_sent(&mut self) -> Result<bool> {
        test(&mut self.send)
    }

    /// The buffer for receiving, once a packet is at its start.
    pub(crate) fn received(&mut self) -> Result<Option<&[u8]>> {
        Ok(test(&mut self.receive)?.then_some(&self.incoming))
    }

    /// Gives up on what is under way, and starts afresh.
    pub(crate) fn abandon(&mut self) {
        // SAFETY: a receive is live unless it failed to start, and then it is null.
        unsafe {
            if let Some(Shared(handle)) = &mut self.receive
                && *handle != ffi::RSMPI_REQUEST_NULL
            {
                // Otherwise it could take the packet of a later group with the same tag.
                let _ = call!(MPI_Cancel(handle));
            }
        }
        let _ = (self.is_sent(), self.received());
        *self = Self::new(self.incoming.len());
    }
}

/// Leaks the buffers that MPI still has.
impl Drop for Swap {
    fn drop(&mut self) {
        if self.send.is_some() {
            mem::forget(mem::take(&mut self.outgoing));
        }
        if self.receive.is_some() {
            mem::forget(mem::take(&mut self.incoming));
        }
    }
}
