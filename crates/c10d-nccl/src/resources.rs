//! Streams, events and memory that free themselves.
//!
//! A failure to free is ignored: it means that the device has failed, which the next call reports,
//! or that the process is exiting.

#![allow(unsafe_code)]

use std::sync::Arc;

use c10d_core::buffer::View;
use c10d_core::{Location, Result};

use crate::gpu::{Event, Gpu, Region, Stream};

/// A stream that stays live for `'a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamRef<'a>(Stream, std::marker::PhantomData<&'a ()>);

impl<'a> StreamRef<'a> {
    pub(crate) const PER_THREAD: Self = Self(Stream::PER_THREAD, std::marker::PhantomData);

    /// Where a device buffer is, and its stream, which `Buffer` promises to be live for the whole
    /// call. The `StreamRef` may outlast this view of the buffer, but must not outlast the call.
    pub(crate) fn of(view: View<'_>) -> Option<(Region, Self)> {
        let Location::Device { stream, .. } = view.location() else { return None };
        Some((
            Region { address: view.address(), len: view.size() },
            Self(Stream(stream), std::marker::PhantomData),
        ))
    }

    pub(crate) fn raw(self) -> Stream {
        self.0
    }
}

#[derive(Debug)]
pub(crate) struct OwnStream(Arc<dyn Gpu>, Stream);

impl OwnStream {
    pub(crate) fn new(gpu: &Arc<dyn Gpu>) -> Result<Self> {
        Ok(Self(gpu.clone(), gpu.create_stream()?))
    }

    pub(crate) fn borrow(&self) -> StreamRef<'_> {
        StreamRef(self.1, std::marker::PhantomData)
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and no `StreamRef` outlives it.
        let _ = unsafe { self.0.destroy_stream(self.1) };
    }
}

/// A point in a stream's work.
#[derive(Debug)]
pub(crate) struct Mark(Arc<dyn Gpu>, Event);

impl Mark {
    pub(crate) fn new(gpu: &Arc<dyn Gpu>, stream: StreamRef<'_>) -> Result<Self> {
        // SAFETY: a `StreamRef` is live.
        Ok(Self(gpu.clone(), unsafe { gpu.record(stream.0) }?))
    }

    pub(crate) fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        unsafe { self.0.has_happened(self.1) }
    }

    /// Keeps a stream's later work from starting before this point.
    pub(crate) fn hold_back(&self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the event is ours, and a `StreamRef` is live.
        unsafe { self.0.make_wait(stream.0, self.1) }
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the event is ours. Streams that wait for it still will.
        let _ = unsafe { self.0.destroy_event(self.1) };
    }
}

/// A host buffer's stand-in on the device, for work on the group's own stream.
pub(crate) struct Staged<'a> {
    stream: &'a OwnStream,
    pub(crate) region: Region,
}

impl<'a> Staged<'a> {
    pub(crate) fn new(stream: &'a OwnStream, len: usize) -> Result<Self> {
        // SAFETY: the stream is live.
        Ok(Self { stream, region: unsafe { stream.0.allocate(len, stream.1) }? })
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.region.len);
        // SAFETY: the region is ours, and as long as the bytes.
        unsafe { self.stream.0.upload(bytes, self.region, self.stream.1) }
    }

    pub(crate) fn download(&self, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.region.len);
        // SAFETY: as above.
        unsafe { self.stream.0.download(self.region, bytes, self.stream.1) }
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        // SAFETY: the region is ours, and was only used on this stream.
        let _ = unsafe { self.stream.0.free(self.region, self.stream.1) };
    }
}
