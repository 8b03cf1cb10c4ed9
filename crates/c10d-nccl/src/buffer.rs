//! Device memory as a buffer for any call.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::{fmt, ptr};

use c10d_core::{Buffer, BufferMut, Element, Memory};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

/// The ordinal of memory in a context that no group uses, and whose streams would order nothing.
pub(crate) const FOREIGN: usize = usize::MAX;

/// Device memory of a framework other than cudarc, with the stream that orders its use.
#[derive(Debug)]
pub struct RawDevice<T> {
    address: usize,
    len: usize,
    ordinal: usize,
    stream: usize,
    elements: PhantomData<T>,
}

impl<T: Element> RawDevice<T> {
    /// Describes `len` elements at `address` on device `ordinal`, in use on the `CUstream` `stream`.
    ///
    /// # Safety
    ///
    /// The elements must be aligned and initialised memory of that device's primary context, and
    /// the stream one of that context that outlives the result. A call only puts its work on the
    /// stream. Until the stream has passed that, the memory must stay allocated, and anything that
    /// writes it, or reads what the call writes, must come later on the stream or wait for it.
    pub unsafe fn new(address: usize, len: usize, ordinal: usize, stream: usize) -> Self {
        Self { address, len, ordinal, stream, elements: PhantomData }
    }

    fn on(stream: &CudaStream, address: u64, len: usize) -> Self {
        Self {
            address: address as usize,
            len,
            ordinal: if stream.context().is_primary() {
                stream.context().ordinal()
            } else {
                FOREIGN
            },
            stream: stream.cu_stream().addr(),
            elements: PhantomData,
        }
    }
}

// SAFETY: `new` demands it, and `on` is given a borrowed cudarc slice's own memory and stream.
unsafe impl<T: Element> Buffer for RawDevice<T> {
    type Element = T;

    fn memory(&self) -> Memory<T> {
        Memory::device(ptr::without_provenance(self.address), self.len, self.ordinal, self.stream)
    }
}

// SAFETY: as above.
unsafe impl<T: Element> BufferMut for RawDevice<T> {
    fn memory_mut(&mut self) -> Memory<T> {
        self.memory()
    }
}

/// A cudarc slice that calls may overwrite. [`device`] makes it.
pub struct DeviceMut<'a, T, S: DevicePtrMut<T>> {
    slice: &'a mut S,
    raw: RawDevice<T>,
}

/// A cudarc slice that calls may read. [`device_ref`] makes it.
pub struct DeviceRef<'a, T, S: DevicePtr<T>> {
    slice: &'a S,
    raw: RawDevice<T>,
}

/// Lends a `CudaSlice` or a `CudaViewMut` to a call, whose work goes onto the slice's stream.
///
/// cudarc frees a slice in the order of that stream, so it may be dropped as soon as the call has
/// returned. Wrap it on the thread that makes the call, and again for each call.
pub fn device<T: Element, S: DevicePtrMut<T>>(slice: &mut S) -> DeviceMut<'_, T, S> {
    let (stream, len) = (slice.stream().clone(), slice.len());
    // This also makes the stream wait for uses of the slice on other streams.
    let (address, _) = slice.device_ptr_mut(&stream);
    DeviceMut { slice, raw: RawDevice::on(&stream, address, len) }
}

/// [`device`] for a `CudaSlice` or a `CudaView` that is only read.
pub fn device_ref<T: Element, S: DevicePtr<T>>(slice: &S) -> DeviceRef<'_, T, S> {
    let (address, _) = slice.device_ptr(slice.stream());
    DeviceRef { slice, raw: RawDevice::on(slice.stream(), address, slice.len()) }
}

// Each of these notes the use anew, so that other streams wait for what the calls have queued.

impl<T, S: DevicePtrMut<T>> Drop for DeviceMut<'_, T, S> {
    fn drop(&mut self) {
        let stream = self.slice.stream().clone();
        drop(self.slice.device_ptr_mut(&stream));
    }
}

impl<T, S: DevicePtr<T>> Drop for DeviceRef<'_, T, S> {
    fn drop(&mut self) {
        drop(self.slice.device_ptr(self.slice.stream()));
    }
}

macro_rules! readable {
    ($($wrapper:ident: $bound:ident),*) => {$(
        // SAFETY: the slice is borrowed, and cudarc orders its later uses and its release after
        // the work on its stream.
        unsafe impl<T: Element, S: $bound<T>> Buffer for $wrapper<'_, T, S> {
            type Element = T;

            fn memory(&self) -> Memory<T> {
                self.raw.memory()
            }
        }

        impl<T, S: $bound<T>> fmt::Debug for $wrapper<'_, T, S> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($wrapper)).field("len", &self.raw.len).finish_non_exhaustive()
            }
        }
    )*};
}

readable!(DeviceMut: DevicePtrMut, DeviceRef: DevicePtr);

// SAFETY: as for reading, and the borrow is exclusive.
unsafe impl<T: Element, S: DevicePtrMut<T>> BufferMut for DeviceMut<'_, T, S> {
    fn memory_mut(&mut self) -> Memory<T> {
        self.raw.memory()
    }
}
