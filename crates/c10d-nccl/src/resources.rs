//! Streams, events and memory that free themselves.
//!
//! A failure to free is ignored: it means that the device has failed, which the next call reports,
//! or that the process is exiting.

#![allow(unsafe_code)]

use std::sync::Arc;

use c10d_core::{Location, Result, View};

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
        let region = Region { address: view.address(), len: view.size() };
        Some((region, Self(Stream(stream), std::marker::PhantomData)))
    }

    /// An error counts as no, since the call that follows will meet it again.
    pub(crate) fn is_capturing(self, gpu: &dyn Gpu) -> bool {
        // SAFETY: a `StreamRef` names a live stream.
        unsafe { gpu.is_capturing(self.0) }.unwrap_or(false)
    }

    pub(crate) fn raw(self) -> Stream {
        self.0
    }
}

#[derive(Debug)]
pub(crate) struct OwnedStream {
    gpu: Arc<dyn Gpu>,
    handle: Stream,
}

impl OwnedStream {
    pub(crate) fn new(gpu: &Arc<dyn Gpu>) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), handle: gpu.create_stream()? })
    }

    pub(crate) fn borrow(&self) -> StreamRef<'_> {
        StreamRef(self.handle, std::marker::PhantomData)
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and no `StreamRef` outlives it.
        let _ = unsafe { self.gpu.destroy_stream(self.handle) };
    }
}

/// A CUDA event, which marks a point in a stream's work.
#[derive(Debug)]
pub(crate) struct RecordedEvent {
    gpu: Arc<dyn Gpu>,
    handle: Event,
}

impl RecordedEvent {
    pub(crate) fn new(gpu: &Arc<dyn Gpu>, stream: StreamRef<'_>) -> Result<Self> {
        // SAFETY: a `StreamRef` names a live stream.
        let handle = unsafe { gpu.record(stream.0) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    pub(crate) fn is_complete(&self) -> Result<bool> {
        // SAFETY: `self` owns the event, which is live until `self` is dropped.
        unsafe { self.gpu.has_happened(self.handle) }
    }

    /// Keeps a stream's later work from starting before this event.
    pub(crate) fn block(&self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: `self` owns the event, and a `StreamRef` names a live stream.
        unsafe { self.gpu.make_wait(stream.0, self.handle) }
    }
}

impl Drop for RecordedEvent {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event. Destroying it does not disturb streams that wait for it.
        let _ = unsafe { self.gpu.destroy_event(self.handle) };
    }
}

/// Device memory that takes a host buffer's place, for work on the group's own stream.
pub(crate) struct Staged<'a> {
    stream: &'a OwnedStream,
    pub(crate) region: Region,
}

impl<'a> Staged<'a> {
    pub(crate) fn new(stream: &'a OwnedStream, len: usize) -> Result<Self> {
        // SAFETY: the stream is live for as long as it is borrowed.
        let region = unsafe { stream.gpu.allocate(len, stream.handle) }?;
        Ok(Self { stream, region })
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.region.len);
        // SAFETY: `self` owns the region, which has the length of `bytes`, and borrows the stream.
        unsafe { self.stream.gpu.upload(bytes, self.region, self.stream.handle) }
    }

    pub(crate) fn download(&self, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.region.len);
        // SAFETY: `self` owns the region, which has the length of `bytes`, and borrows the stream.
        unsafe { self.stream.gpu.download(self.region, bytes, self.stream.handle) }
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        // SAFETY: the region is ours, and was only used on this stream.
        let _ = unsafe { self.stream.gpu.free(self.region, self.stream.handle) };
    }
}
