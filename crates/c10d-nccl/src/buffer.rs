//! Device memory as a buffer for any call.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::{fmt, ptr};

use bytemuck::AnyBitPattern;
use c10d_core::{Buffer, BufferMut, Element, Memory};
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use self::sealed::Token;
use crate::gpu::{Region, Stream};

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
    /// ```no_run
    /// # use c10d_core::{ProcessGroup, ReduceOp, Result};
    /// # use c10d_nccl::RawDevice;
    /// # fn call(pg: &ProcessGroup, address: usize, len: usize, stream: usize) -> Result<()> {
    /// // SAFETY: the framework keeps the tensor on device 0, and uses it only on this stream.
    /// let mut grads = unsafe { RawDevice::<f32>::new(address, len, 0, stream) };
    /// pg.all_reduce(&mut grads, ReduceOp::Sum)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    ///
    /// The elements must be aligned and initialised memory of that device's primary context, and
    /// the stream one of that context that outlives the result. A call only puts its work on the
    /// stream. Until the stream has passed that, the memory must stay allocated, and anything that
    /// writes it, or reads what the call writes, must come later on the stream or wait for it.
    /// Nothing checks that what arrives is a valid `T`.
    pub unsafe fn new(address: usize, len: usize, ordinal: usize, stream: usize) -> Self {
        Self { address, len, ordinal, stream, elements: PhantomData }
    }
}

impl<T> RawDevice<T> {
    pub(crate) fn locate(&self) -> (Region, Stream) {
        (Region { address: self.address, len: self.len * size_of::<T>() }, Stream(self.stream))
    }

    fn on(stream: &CudaStream, address: u64, len: usize) -> Self {
        let context = stream.context();
        Self {
            address: address as usize,
            len,
            ordinal: if context.is_primary() { context.ordinal() } else { FOREIGN },
            stream: stream.cu_stream().addr(),
            elements: PhantomData,
        }
    }
}

// SAFETY: the caller of `new` promises valid memory and a live stream that orders its use. The only
// other constructor, `on`, is given a borrowed cudarc slice's own memory and stream.
unsafe impl<T: Element> Buffer for RawDevice<T> {
    type Element = T;

    fn memory(&self) -> Memory<T> {
        Memory::device(ptr::without_provenance(self.address), self.len, self.ordinal, self.stream)
    }
}

// SAFETY: the caller of `new` promises valid memory whose other uses are ordered with a call's
// writes. For a value made by `on`, only `DeviceMut` writes, and it borrows the slice exclusively.
unsafe impl<T: Element> BufferMut for RawDevice<T> {
    fn memory_mut(&mut self) -> Memory<T> {
        self.memory()
    }
}

/// A cudarc slice that calls can read: `CudaSlice`, `CudaView` or `CudaViewMut`.
///
/// It is sealed, because anyone may implement cudarc's own traits, with any address.
///
/// Nor does the bound give a way to the memory that outlasts the borrow:
///
/// ```compile_fail,E0061
/// fn keep<S: c10d_nccl::Slice<f32>>(slice: &S) -> c10d_nccl::RawDevice<f32> {
///     slice.lend()
/// }
/// ```
pub trait Slice<T>: sealed::Lend<T> {}

/// A cudarc slice that calls can overwrite: `CudaSlice` or `CudaViewMut`.
///
/// It is sealed, because anyone may implement cudarc's own traits, with any address.
pub trait SliceMut<T>: sealed::LendMut<T> {}

/// Lending a slice makes its stream wait for the slice's uses on other streams. It also records a
/// use, for which those streams will wait in turn.
mod sealed {
    /// Only this file can make one. Without it, another crate could call `lend` through a bound, and
    /// keep a `RawDevice` that borrows nothing.
    #[derive(Debug)]
    pub struct Token(pub(super) ());

    pub trait Lend<T> {
        fn lend(&self, _: Token) -> super::RawDevice<T>;
    }

    pub trait LendMut<T> {
        fn lend_mut(&mut self, _: Token) -> super::RawDevice<T>;
    }
}

macro_rules! slices {
    (read: $($read:ty),*; write: $($write:ty),*) => {
        $(impl<T> Slice<T> for $read {}

        impl<T> sealed::Lend<T> for $read {
            fn lend(&self, _: Token) -> RawDevice<T> {
                let (address, _) = self.device_ptr(self.stream());
                RawDevice::on(self.stream(), address, self.len())
            }
        })*

        $(impl<T> SliceMut<T> for $write {}

        impl<T> sealed::LendMut<T> for $write {
            fn lend_mut(&mut self, _: Token) -> RawDevice<T> {
                let stream = DeviceSlice::stream(self).clone();
                let len = self.len();
                let (address, _) = self.device_ptr_mut(&stream);
                RawDevice::on(&stream, address, len)
            }
        })*
    };
}

slices! {
    read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>;
    write: CudaSlice<T>, CudaViewMut<'_, T>
}

/// A cudarc slice that calls may overwrite. [`device`] makes it.
pub struct DeviceMut<'a, T, S: SliceMut<T>> {
    slice: &'a mut S,
    pub(crate) raw: RawDevice<T>,
}

/// A cudarc slice that calls may read. [`device_ref`] makes it.
pub struct DeviceRef<'a, T, S: Slice<T>> {
    slice: &'a S,
    pub(crate) raw: RawDevice<T>,
}

/// Lends a `CudaSlice` or a `CudaViewMut` to a call, whose work goes onto the slice's stream.
///
/// cudarc frees a slice in the order of that stream, so it may be dropped as soon as the call has
/// returned. Wrap it on the thread that makes the call, and again for each call.
///
/// Nothing checks what a peer writes into device memory, so every bit pattern must be a valid
/// element. Keep a mask as `u8`, and not as `bool`.
pub fn device<T: Element + AnyBitPattern, S: SliceMut<T>>(slice: &mut S) -> DeviceMut<'_, T, S> {
    DeviceMut { raw: slice.lend_mut(Token(())), slice }
}

/// [`device`] for a `CudaSlice` or a view that is only read.
///
/// ```no_run
/// # use c10d_nccl::{cudarc::driver::CudaSlice, device, device_ref};
/// # fn call(pg: &c10d_core::ProcessGroup, own: &CudaSlice<f32>, all: &mut CudaSlice<f32>) -> c10d_core::Result<()> {
/// pg.all_gather(&device_ref(own), &mut device(all))?;
/// # Ok(()) }
/// ```
pub fn device_ref<T: Element, S: Slice<T>>(slice: &S) -> DeviceRef<'_, T, S> {
    DeviceRef { raw: slice.lend(Token(())), slice }
}

// Dropping a wrapper records the use again, so that other streams wait for what calls have queued.

impl<T, S: SliceMut<T>> Drop for DeviceMut<'_, T, S> {
    fn drop(&mut self) {
        self.slice.lend_mut(Token(()));
    }
}

impl<T, S: Slice<T>> Drop for DeviceRef<'_, T, S> {
    fn drop(&mut self) {
        self.slice.lend(Token(()));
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
                f.debug_struct(stringify!($wrapper))
                    .field("len", &self.raw.len)
                    .finish_non_exhaustive()
            }
        }
    )*};
}

readable!(DeviceMut: SliceMut, DeviceRef: Slice);

// SAFETY: the slice is borrowed exclusively, and cudarc orders its later uses and its release after
// the work on its stream.
unsafe impl<T: Element, S: SliceMut<T>> BufferMut for DeviceMut<'_, T, S> {
    fn memory_mut(&mut self) -> Memory<T> {
        self.raw.memory()
    }
}
