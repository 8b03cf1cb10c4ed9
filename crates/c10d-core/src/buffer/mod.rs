//! What a call reads from and writes to.

#![allow(unsafe_code)]

#[cfg(feature = "ndarray")]
mod arrays;
mod shared;
mod strided;
mod view;

use std::sync::Arc;

pub use self::shared::SharedBuffer;
pub(crate) use self::strided::MOST_AXES;
use self::strided::Strides;
pub(crate) use self::view::{Held, Input, Target, read_into};
pub use self::view::{View, ViewMut};
use crate::Element;

/// Where a buffer's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Location {
    /// Ordinary memory of this process.
    Host,
    /// Memory of an accelerator.
    #[non_exhaustive]
    Device {
        /// The device's ordinal in this process.
        ordinal: usize,
        /// The raw handle of the stream that orders access to the memory.
        stream: usize,
    },
    /// Host memory that has too many strided axes to be packed. Every call refuses it.
    Scattered,
}

/// A run of elements in host or device memory. It is only a description and grants no access.
#[derive(Clone, Copy, Debug)]
pub struct Memory<T> {
    pub(crate) start: *mut T,
    pub(crate) len: usize,
    pub(crate) location: Location,
    pub(crate) foreign: Option<[u8; 4]>,
    /// `None` if the elements are side by side, and in order.
    strides: Option<Strides>,
}

impl<T> Memory<T> {
    /// Describes `len` elements of host memory.
    pub fn host(start: *const T, len: usize) -> Self {
        Self {
            start: start.cast_mut(),
            len,
            location: Location::Host,
            foreign: None,
            strides: None,
        }
    }

    /// Describes `len` elements on device `ordinal`, which are in use on `stream`.
    pub fn device(start: *const T, len: usize, ordinal: usize, stream: usize) -> Self {
        Self { location: Location::Device { ordinal, stream }, ..Self::host(start, len) }
    }

    /// Names the type that `u8`s stand for, so that ranks must agree on it. It does nothing to other
    /// elements, and a reduction must not be given such a name.
    #[doc(hidden)]
    #[must_use]
    pub fn foreign(self, name: Option<[u8; 4]>) -> Self {
        Self { foreign: name, ..self }
    }
}

/// Elements that a call can read.
///
/// Slices, arrays, `Vec`s and [`SharedBuffer`]s are buffers, and so are references, `Box`es and
/// `Arc`s of buffers.
///
/// With the feature `ndarray`, so are that crate's arrays and views. A call takes their elements in
/// logical order, last axis fastest, and works on a packed copy if they lie otherwise in memory.
///
/// # Safety
///
/// [`memory`](Self::memory) must describe aligned, initialised elements that stay in place, and
/// that nothing writes to, for as long as `self` is borrowed. Host pointers are never null.
///
/// Work on device memory may outlast the borrow. Its stream must be live for the borrow, and must
/// order whatever frees the elements or touches them next.
pub unsafe trait Buffer {
    /// The type of the elements.
    type Element: Element;

    /// Describes the elements, for reading.
    fn memory(&self) -> Memory<Self::Element>;
}

/// Elements that a call can overwrite.
///
/// ```
/// # use c10d::ReduceOp;
/// # c10d::run_on_threads(3, |pg| {
/// use c10d::{Buffer, BufferMut, Memory};
///
/// struct Matrix(Vec<f32>);
///
/// // SAFETY: borrowing the matrix borrows its elements.
/// unsafe impl Buffer for Matrix {
///     type Element = f32;
///
///     fn memory(&self) -> Memory<f32> {
///         Memory::host(self.0.as_ptr(), self.0.len())
///     }
/// }
///
/// // SAFETY: borrowing the matrix mutably gives exclusive access to its elements.
/// unsafe impl BufferMut for Matrix {
///     fn memory_mut(&mut self) -> Memory<f32> {
///         Memory::host(self.0.as_mut_ptr(), self.0.len())
///     }
/// }
///
/// let mut matrix = Matrix(vec![1.0; 4]);
/// pg.all_reduce(&mut matrix, ReduceOp::Sum)?;
/// assert_eq!(matrix.0, [3.0; 4]);
/// # Ok(()) }).unwrap();
/// ```
///
/// # Safety
///
/// The contract of [`Buffer`] must hold, and the elements that [`memory_mut`](Self::memory_mut)
/// describes must be writable and accessed by nothing else for as long as `self` is mutably
/// borrowed.
pub unsafe trait BufferMut: Buffer {
    /// Describes the elements, for reading and writing.
    fn memory_mut(&mut self) -> Memory<Self::Element>;
}

macro_rules! contiguous {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        // SAFETY: a shared borrow of any of these containers freezes its elements.
        unsafe impl<$($generics)*> Buffer for $type {
            type Element = T;

            fn memory(&self) -> Memory<T> {
                Memory::host(self.as_ptr(), self.len())
            }
        }

        // SAFETY: a mutable borrow of any of these containers gives exclusive access to its
        // elements.
        unsafe impl<$($generics)*> BufferMut for $type {
            fn memory_mut(&mut self) -> Memory<T> {
                Memory::host(self.as_mut_ptr(), self.len())
            }
        }
    )*};
}

contiguous!(
    [T: Element] [T],
    [T: Element, const N: usize] [T; N],
    [T: Element] Vec<T>,
    [T: Element] SharedBuffer<T>
);

macro_rules! pointer {
    ($($type:ty),*) => {$(
        // SAFETY: borrowing the pointer borrows the buffer behind it.
        unsafe impl<B: Buffer + ?Sized> Buffer for $type {
            type Element = B::Element;

            fn memory(&self) -> Memory<B::Element> {
                (**self).memory()
            }
        }
    )*};
}

pointer!(&B, &mut B, Box<B>, Arc<B>);

// SAFETY: borrowing the reference mutably borrows the buffer behind it mutably.
unsafe impl<B: BufferMut + ?Sized> BufferMut for &mut B {
    fn memory_mut(&mut self) -> Memory<B::Element> {
        (**self).memory_mut()
    }
}

// SAFETY: a `Box` owns its contents alone.
unsafe impl<B: BufferMut + ?Sized> BufferMut for Box<B> {
    fn memory_mut(&mut self) -> Memory<B::Element> {
        (**self).memory_mut()
    }
}
