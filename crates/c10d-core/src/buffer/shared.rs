//! Buffers that the ranks of a host can reach directly.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use c10d_sys::pages::Pages;

use crate::{Element, Error, Result};

/// A buffer on which large collectives within one host copy nothing in between.
///
/// Ordinary memory is staged: each byte is copied into shared memory, and out again. If every rank
/// of a group on one host passes a `SharedBuffer`, or any part of one, they work straight on each
/// other's buffers instead. The result has the same bits either way.
///
/// It belongs to no group, and works as plain memory with any backend, across hosts, and beside
/// ranks that pass something else.
///
/// ```
/// # use c10d::{ReduceOp, SharedBuffer};
/// # c10d::run_on_threads(3, |pg| {
/// let mut grads = SharedBuffer::<f32>::zeroed(1 << 20)?;
/// grads.fill(1.0);
/// pg.all_reduce(&mut grads[..500_000], ReduceOp::Sum)?;
/// assert_eq!(grads[499_999..500_001], [3.0, 1.0]);
/// # Ok(()) }).unwrap();
/// ```
///
/// - Make one and keep it. The first call on it in each group has every neighbour map it, which
///   takes longer than staging would.
/// - Neighbours write to it only during a call that has it as its output, and only within the part
///   that was passed. If that call fails, the part is taken out of their reach, so a rank that wakes
///   late changes nothing. The buffer is staged from then on; make a new one for the next group.
/// - Each takes a file descriptor. Once half of the process's are in use, or where `memfd_create`
///   is denied, it is plain memory.
/// - A forked child can read it, and its writes stay its own. But that is no snapshot: a page that
///   the child has not written shows what the parent does to it later.
pub struct SharedBuffer<T> {
    pages: Pages,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    /// Allocates `len` elements whose bytes are all zero.
    ///
    /// ```
    /// let counts = c10d::SharedBuffer::<u32>::zeroed(3)?;
    /// assert_eq!(*counts, [0, 0, 0]);
    /// # Ok::<(), c10d::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the system refuses the memory, and [`Error::InvalidArgument`] if no buffer
    /// can be that long.
    pub fn zeroed(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "an element is aligned to at most a page") };
        let bytes = Layout::array::<T>(len).map(|layout| layout.size()).map_err(|_| {
            Error::invalid_argument(format!("SharedBuffer: no buffer can hold {len} such elements"))
        })?;
        let pages = Pages::zeroed(bytes).map_err(|error| {
            Error::io(format!("cannot allocate a SharedBuffer of {bytes} bytes"), error)
        })?;
        Ok(Self { pages, len, elements: PhantomData })
    }
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the pages hold `len` aligned elements, for which zeros are valid. Other ranks
        // write to them only while a call has them borrowed mutably.
        unsafe { slice::from_raw_parts(self.pages.start().as_ptr().cast(), self.len) }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` shows that nothing else borrows the elements.
        unsafe { slice::from_raw_parts_mut(self.pages.start().as_ptr().cast(), self.len) }
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
