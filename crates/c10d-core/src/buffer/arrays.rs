//! The arrays and views of `ndarray` as buffers. A call sees their elements in logical order, last axis
//! fastest, however they lie in memory.

#![allow(unsafe_code)]

use ndarray::{ArrayBase, ArrayRef, Data, DataMut, Dimension};

use super::strided::Strides;
use crate::{Buffer, BufferMut, Element, Location, Memory};

fn describe<T, D: Dimension>(start: *const T, array: &ArrayRef<T, D>) -> Memory<T> {
    let memory = Memory::host(start, array.len());
    if array.is_empty() {
        return memory;
    }
    match Strides::new(array.shape().iter().copied().zip(array.strides().iter().copied())) {
        Ok(strides) => Memory { strides, ..memory },
        Err(()) => Memory { location: Location::Scattered, ..memory },
    }
}

// SAFETY: a shared borrow of an array freezes its elements, and its strides lead to exactly those.
unsafe impl<T: Element, D: Dimension> Buffer for ArrayRef<T, D> {
    type Element = T;

    fn memory(&self) -> Memory<T> {
        describe(self.as_ptr(), self)
    }
}

// SAFETY: a mutable `ArrayRef` has its elements to itself, and no two of them overlap.
unsafe impl<T: Element, D: Dimension> BufferMut for ArrayRef<T, D> {
    fn memory_mut(&mut self) -> Memory<T> {
        describe(self.as_mut_ptr(), self)
    }
}

// SAFETY: borrowing the array borrows the `ArrayRef` that it derefs to.
unsafe impl<S: Data<Elem: Element>, D: Dimension> Buffer for ArrayBase<S, D> {
    type Element = S::Elem;

    fn memory(&self) -> Memory<S::Elem> {
        (**self).memory()
    }
}

// SAFETY: the same. An array that shares its elements copies them before it derefs mutably.
unsafe impl<S: DataMut<Elem: Element>, D: Dimension> BufferMut for ArrayBase<S, D> {
    fn memory_mut(&mut self) -> Memory<S::Elem> {
        (**self).memory_mut()
    }
}
