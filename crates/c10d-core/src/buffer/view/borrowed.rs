//! A caller's buffer while a call has it: packed if it is strided, and valid again afterwards.

use std::marker::PhantomData;
use std::mem;
use std::ptr::NonNull;

use c10d_kernels::DType;

use super::{View, ViewMut};
use crate::buffer::strided::{Packed, pack};
use crate::{Buffer, BufferMut, Element, Location, Reducible};

/// Copies `bytes` over `values`, and zeroes those that are not valid then.
pub(crate) fn read_into<T: Element>(values: &mut [T], bytes: &[u8]) {
    Target::of(values).lend().host().expect("a slice is on the host").copy_from_slice(bytes);
}

/// A caller's input buffer for the length of a call.
#[derive(Debug)]
pub(crate) struct Input<'a> {
    view: View<'a>,
    /// What `view` points into, if the buffer is strided.
    _packed: Option<Box<dyn Packed>>,
}

impl<'a> Input<'a> {
    #[inline(always)]
    pub(crate) fn of<B: Buffer + ?Sized>(buffer: &'a B) -> Self {
        // SAFETY: the buffer is borrowed.
        let (memory, _packed) = unsafe { pack(buffer.memory()) };
        Self { view: View::describe(memory), _packed }
    }

    /// The buffer as a reduction sees it.
    #[inline(always)]
    pub(crate) fn numbers<B: Buffer<Element: Reducible> + ?Sized>(buffer: &'a B) -> Self {
        let input = Self::of(buffer);
        Self { view: input.view.numbers::<B::Element>(), ..input }
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_> {
        self.view
    }
}

/// A caller's output buffer for the length of a call.
///
/// Not every bit pattern is a valid `bool` or enum, and a peer may send any. Dropping the target
/// zeroes the elements that are not valid, so a target that has lent a view must not be leaked.
#[derive(Debug)]
pub(crate) struct Target<'a> {
    view: View<'a>,
    ending: Ending<'a>,
}

/// What is left to do to a target's elements, at the latest when this is dropped.
#[derive(Debug)]
struct Ending<'a> {
    start: *mut u8,
    count: usize,
    repair: Option<unsafe fn(*mut u8, usize) -> bool>,
    /// What `start` points into, if the buffer is strided.
    packed: Option<Box<dyn Packed>>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [T]` with `T: Send`.
unsafe impl Send for Ending<'_> {}

impl<'a> Target<'a> {
    #[inline(always)]
    pub(crate) fn of<B: BufferMut + ?Sized>(buffer: &'a mut B) -> Self {
        // SAFETY: the buffer is borrowed.
        let (memory, packed) = unsafe { pack(buffer.memory_mut()) };
        Self::new::<B::Element>(View::describe(memory), packed)
    }

    /// The buffer as a reduction sees it.
    #[inline(always)]
    pub(crate) fn numbers<B: BufferMut<Element: Reducible> + ?Sized>(buffer: &'a mut B) -> Self {
        // SAFETY: the buffer is borrowed.
        let (memory, packed) = unsafe { pack(buffer.memory_mut()) };
        let view = View::describe(memory).numbers::<B::Element>();
        Self::new::<<B::Element as Reducible>::ReducedAs>(view, packed)
    }

    /// `view` holds `T`s.
    #[inline(always)]
    fn new<T: Element>(view: View<'a>, packed: Option<Box<dyn Packed>>) -> Self {
        let can_be_invalid =
            view.location == Location::Host && matches!(view.dtype, DType::Bool | DType::Opaque(_));
        let (View { start, count, .. }, repair) =
            (view, can_be_invalid.then_some(repair::<T> as _));
        Self { view, ending: Ending { start, count, repair, packed, borrow: PhantomData } }
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        self.view
    }

    #[inline]
    pub(crate) fn lend(&mut self) -> ViewMut<'_> {
        ViewMut { view: self.view, borrow: PhantomData }
    }

    /// Lends the buffer to `call`, and then [validates](Self::validate) it.
    ///
    /// What may be dropped has to lie in memory. This takes the view out of that, so that its type and
    /// place stay known to the compiler, which saves a small call a tenth of its time.
    #[inline(always)]
    pub(crate) fn lend_to<T, E>(
        self,
        call: impl FnOnce(ViewMut<'_>) -> Result<T, E>,
    ) -> Result<(T, bool), E> {
        let Self { view, mut ending } = self;
        let value = call(ViewMut { view, borrow: PhantomData })?;
        Ok((value, ending.run()))
    }

    /// Zeroes the invalid elements, and tells whether there were none. A strided buffer gets its
    /// elements now. The view is empty afterwards.
    #[inline]
    pub(crate) fn validate(&mut self) -> bool {
        (self.view.start, self.view.count) = (NonNull::dangling().as_ptr(), 0);
        self.ending.run()
    }
}

impl Ending<'_> {
    /// No view of the elements may be in use any more.
    #[inline]
    fn run(&mut self) -> bool {
        // SAFETY: `repair` was instantiated for this buffer's element type, which is still borrowed.
        let is_valid =
            self.repair.take().is_none_or(|repair| unsafe { repair(self.start, self.count) });
        if let Some(packed) = self.packed.take() {
            // SAFETY: the elements have been repaired, and the buffer is still borrowed.
            unsafe { packed.unpack() };
        }
        is_valid
    }
}

impl Drop for Ending<'_> {
    #[inline]
    fn drop(&mut self) {
        self.run();
    }
}

/// # Safety
///
/// `start` must point to `count` writable, initialised slots aligned for `T`.
unsafe fn repair<T: Element>(start: *mut u8, count: usize) -> bool {
    let mut valid = true;
    for index in 0..count {
        // SAFETY: the slot is in bounds, and `T::Bits` is `T`'s layout with every pattern valid.
        unsafe {
            let slot = start.cast::<T>().add(index);
            if !T::is_valid_bit_pattern(&*slot.cast::<T::Bits>()) {
                slot.write(T::zeroed());
                valid = false;
            }
        }
    }
    valid
}

/// An owned buffer, held at a fixed address while a backend uses it with no caller waiting.
pub(crate) struct Held<B> {
    // Declared before `buffer`, so that a drop repairs the elements before it frees them.
    target: Option<Target<'static>>,
    input: Option<Input<'static>>,
    buffer: Pinned<B>,
}

/// A `Box` that, unlike a real one, may move while pointers into it are in use.
struct Pinned<B>(NonNull<B>);

// SAFETY: a `Pinned` owns its `B`, as a `Box` would.
unsafe impl<B: Send> Send for Pinned<B> {}

impl<B> Drop for Pinned<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak` and is freed only here or in `Held::release`,
        // which skips this drop.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<B: 'static> Held<B> {
    /// # Safety
    ///
    /// The view must not be used once the result is released or dropped.
    pub(crate) unsafe fn for_reading(buffer: B) -> (Self, View<'static>)
    where
        B: Buffer,
    {
        let buffer = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box lives until the `Held` is released or dropped, and the caller stops using
        // the view by then.
        let input = Input::of(unsafe { buffer.as_ref() });
        let view = input.view;
        (Self { target: None, input: Some(input), buffer: Pinned(buffer) }, view)
    }

    /// # Safety
    ///
    /// The view must not be used once the result is released or dropped.
    pub(crate) unsafe fn for_writing(buffer: B) -> (Self, ViewMut<'static>)
    where
        B: BufferMut,
    {
        let mut buffer = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box lives until the `Held` is released or dropped, and the caller stops using
        // the view by then. Until then nothing but the view reaches the box.
        let target = Target::of(unsafe { buffer.as_mut() });
        let view = ViewMut { view: target.view, borrow: PhantomData };
        (Self { target: Some(target), input: None, buffer: Pinned(buffer) }, view)
    }

    /// Gives the buffer back, and tells whether every element was valid.
    pub(crate) fn release(self) -> (B, bool) {
        let Self { target, input, buffer } = self;
        drop(input);
        let valid = target.is_none_or(|mut target| target.validate());
        let buffer = mem::ManuallyDrop::new(buffer);
        // SAFETY: the pointer came from `Box::leak`, and `Pinned::drop` will not run.
        (*unsafe { Box::from_raw(buffer.0.as_ptr()) }, valid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_elements_are_zeroed_and_reported() {
        let mut flags = [true; 3];
        let mut target = Target::of(&mut flags);
        target.lend().host().unwrap().copy_from_slice(&[1, 7, 0]);
        assert!(!target.validate());
        drop(target);
        assert_eq!(flags, [true, false, false]);
    }
}
