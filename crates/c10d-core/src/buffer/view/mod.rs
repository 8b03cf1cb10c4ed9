//! Buffers with their element type erased, as backends see them.

#![allow(unsafe_code)]

mod borrowed;

use std::marker::PhantomData;
use std::slice;

use c10d_kernels::DType;

pub(crate) use self::borrowed::{Held, Input, Target, read_into};
use crate::{Buffer, BufferMut, Element, Location, Memory, Reducible};

/// A borrowed buffer that a backend may read.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: *mut u8,
    count: usize,
    dtype: DType,
    /// The size of an element.
    unit: usize,
    location: Location,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a view stands for a `&[T]` with `T: Sync`.
unsafe impl Send for View<'_> {}

impl<'a> View<'a> {
    /// Views one of the library's own buffers. A caller's may be strided, and needs an `Input`.
    #[inline]
    pub fn of<T: Element>(buffer: &'a [T]) -> Self {
        Self::describe(buffer.memory())
    }

    /// The numbers that these `T`s consist of.
    #[inline]
    fn numbers<T: Reducible>(self) -> Self {
        let unit = size_of::<T::ReducedAs>();
        Self {
            count: self.count * (size_of::<T>() / unit),
            dtype: DType::of::<T::ReducedAs>(),
            unit,
            ..self
        }
    }

    #[inline]
    fn describe<T: Element>(memory: Memory<T>) -> Self {
        let Memory { start, len, location, foreign, strides } = memory;
        debug_assert!(strides.is_none());
        let dtype = match (DType::of::<T>(), foreign) {
            (DType::U8, Some(name)) => DType::Foreign(name),
            (dtype, _) => dtype,
        };
        Self {
            start: start.cast(),
            count: len,
            dtype,
            unit: size_of::<T>(),
            location,
            borrow: PhantomData,
        }
    }

    /// Marks `u64`s as the header of a serialised object, so that a plain receive cannot mistake
    /// them for data.
    pub(crate) fn into_object(self) -> Self {
        assert_eq!(self.dtype, DType::U64);
        Self { dtype: DType::Object, ..self }
    }

    /// The length in elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub fn location(&self) -> Location {
        self.location
    }

    /// The size of an element in bytes.
    #[inline]
    pub fn unit(&self) -> usize {
        self.unit
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.count * self.unit
    }

    /// The address of the first element, in the memory of its [`location`](Self::location).
    pub fn address(&self) -> usize {
        self.start.addr()
    }

    /// The bytes, unless they are on a device.
    #[inline]
    pub fn host(self) -> Option<&'a [u8]> {
        let len = self.count * self.unit;
        // SAFETY: `Buffer` promises readable elements for `'a`, and elements have no padding.
        (self.location == Location::Host).then(|| unsafe { slice::from_raw_parts(self.start, len) })
    }
}

/// A borrowed buffer that a backend may overwrite with any bytes.
#[doc(hidden)]
#[derive(Debug)]
pub struct ViewMut<'a> {
    view: View<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    /// Views one of the library's own buffers, of a type for which every bit pattern is valid.
    pub fn plain<T: Element + bytemuck::Pod>(buffer: &'a mut [T]) -> Self {
        Self { view: View::describe(buffer.memory_mut()), borrow: PhantomData }
    }

    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { view: self.view, borrow: PhantomData }
    }

    /// See [`View::into_object`].
    pub(crate) fn into_object(self) -> Self {
        Self { view: self.view.into_object(), ..self }
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// The bytes, unless they are on a device.
    #[inline]
    pub fn host(self) -> Option<&'a mut [u8]> {
        let View { start, count, unit, location, .. } = self.view;
        // SAFETY: `BufferMut` promises exclusive access for `'a`. The `Target` that lent this view
        // repairs invalid elements before their owner can see them.
        (location == Location::Host)
            .then(|| unsafe { slice::from_raw_parts_mut(start, count * unit) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_memory_is_never_read_as_host_memory() {
        let view = View::describe(Memory::<f32>::device(std::ptr::without_provenance(64), 4, 0, 0));
        assert_eq!(view.host(), None);
    }
}
