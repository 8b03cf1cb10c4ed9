//! Elements that do not lie side by side. A call works on a packed copy of them.

#![allow(unsafe_code)]

use std::panic::RefUnwindSafe;
use std::{fmt, ptr};

use crate::{Element, Memory};

/// The most axes that a buffer may have, after those that continue each other have been merged.
pub(crate) const MOST_AXES: usize = 8;

/// Where the elements are, in their logical order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strides {
    /// Innermost first: a length, and a step in elements.
    axes: [(usize, isize); MOST_AXES],
    used: usize,
}

impl Strides {
    /// `axes` come outermost first. Gives `Ok(None)` if the elements are contiguous and in order.
    #[cfg(feature = "ndarray")]
    pub(super) fn new(
        axes: impl DoubleEndedIterator<Item = (usize, isize)>,
    ) -> Result<Option<Self>, ()> {
        let mut strides = Self { axes: [(1, 1); MOST_AXES], used: 1 };
        for (len, step) in axes.rev().filter(|&(len, _)| len != 1) {
            let (inner_len, inner_step) = &mut strides.axes[strides.used - 1];
            if *inner_len == 1 {
                (*inner_len, *inner_step) = (len, step);
            } else if inner_step.checked_mul(*inner_len as isize) == Some(step) {
                *inner_len *= len;
            } else {
                *strides.axes.get_mut(strides.used).ok_or(())? = (len, step);
                strides.used += 1;
            }
        }
        Ok((strides.used > 1 || strides.axes[0].1 != 1).then_some(strides))
    }

    /// Calls `visit` with each element's offset, in order.
    fn walk(&self, mut visit: impl FnMut(isize)) {
        fn along(axes: &[(usize, isize)], start: isize, visit: &mut impl FnMut(isize)) {
            let Some((&(len, step), inner)) = axes.split_last() else { return };
            let offsets = (0..len as isize).map(|index| start + index * step);
            if inner.is_empty() {
                offsets.for_each(visit);
            } else {
                offsets.for_each(|offset| along(inner, offset, visit));
            }
        }
        along(&self.axes[..self.used], 0, &mut visit);
    }
}

/// A packed copy, with its element type erased.
pub(super) trait Packed: fmt::Debug + Send + RefUnwindSafe {
    /// # Safety
    ///
    /// The copy must hold valid elements, and the original must still be borrowed mutably.
    unsafe fn unpack(&self);
}

struct Replica<T> {
    elements: Vec<T>,
    original: *mut T,
    strides: Strides,
}

// SAFETY: the pointer stands for a borrow of elements, which are `Send` and `Sync`.
unsafe impl<T: Element> Send for Replica<T> {}

impl<T> RefUnwindSafe for Replica<T> {}

impl<T> fmt::Debug for Replica<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.strides.fmt(f)
    }
}

impl<T: Element> Packed for Replica<T> {
    unsafe fn unpack(&self) {
        let mut elements = self.elements.iter();
        // SAFETY: each offset is that of an element of the original, which the caller may write.
        let put = |offset, &element| unsafe { ptr::write(self.original.offset(offset), element) };
        self.strides
            .walk(|offset| elements.next().into_iter().for_each(|element| put(offset, element)));
    }
}

/// Copies the elements if they are strided, and describes the copy, which lasts as long as the box.
///
/// # Safety
///
/// `memory` must come from a buffer that is still borrowed.
#[inline(always)]
pub(super) unsafe fn pack<T: Element>(memory: Memory<T>) -> (Memory<T>, Option<Box<dyn Packed>>) {
    let Some(strides) = memory.strides else { return (memory, None) };
    let mut elements = Vec::with_capacity(memory.len);
    // SAFETY: each offset is that of an element, which `Buffer` promises to be readable.
    strides.walk(|offset| elements.push(unsafe { memory.start.offset(offset).read() }));
    let mut replica = Box::new(Replica { elements, original: memory.start, strides });
    (Memory { start: replica.elements.as_mut_ptr(), strides: None, ..memory }, Some(replica))
}
