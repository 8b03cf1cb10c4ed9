//! A tensor's memory as a buffer.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};

use c10d::{Buffer, BufferMut, Element, Memory};
use c10d_kernels::DType;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::torch::{Elements, Torch};

/// Contiguous memory of a tensor, which stays allocated as long as this lives.
pub(crate) struct Tensor {
    _storage: Py<PyAny>,
    address: usize,
    pub(crate) bytes: usize,
    pub(crate) elements: &'static Elements,
}

impl Tensor {
    /// The tensor's own memory, if that is on the host and holds its values in order.
    pub(crate) fn plain(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let torch = Torch::get(py)?;
        if !torch.is_dense_on_host(tensor)? {
            return Ok(None);
        }
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let capacity: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        let bytes: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        if bytes > 0 && (capacity == 0 || start == 0) {
            return Err(PyValueError::new_err("the tensor's storage has been freed"));
        }
        if !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            return Ok(None);
        }
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        if bytes > 0 && address + bytes > start + capacity {
            return Err(PyValueError::new_err("the tensor is larger than its storage"));
        }
        let elements = torch.elements(&tensor.getattr(intern!(py, "dtype"))?)?;
        let is_aligned = address.is_multiple_of(elements.size);
        Ok(is_aligned.then(|| Self { _storage: storage.unbind(), address, bytes, elements }))
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.bytes
    }

    /// The tensor's elements, as `dtype`, which is that of `T` or else foreign. The caller must keep
    /// `self` for as long as it uses the span.
    pub(crate) fn span<T: Element>(&self, dtype: DType) -> Span<T> {
        let start = NonNull::new(ptr::with_exposed_provenance_mut::<T>(self.address));
        let start = start.filter(|_| self.bytes > 0).unwrap_or(NonNull::dangling());
        assert!(start.is_aligned());
        Span { start, len: self.bytes / size_of::<T>(), ..Span::empty(dtype) }
    }
}

/// Elements in a [`Tensor`] or a [`Scratch`] that outlives this.
///
/// Python may hold other views of the same memory, so no Rust reference to it is ever made.
#[derive(Clone, Copy)]
pub(crate) struct Span<T> {
    start: NonNull<T>,
    pub(crate) len: usize,
    foreign: Option<[u8; 4]>,
}

impl<T: Element> Span<T> {
    pub(crate) fn empty(dtype: DType) -> Self {
        let foreign = if let DType::Foreign(name) = dtype { Some(name) } else { None };
        Self { start: NonNull::dangling(), len: 0, foreign }
    }

    /// As much of `range` as there is.
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len);
        let start = range.start.min(end);
        // SAFETY: `start` is within the elements, or just past them.
        Self { start: unsafe { self.start.add(start) }, len: end - start, ..self }
    }

    pub(crate) fn is(self, other: Self) -> bool {
        (self.start, self.len) == (other.start, other.len)
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        let end = |span: Self| span.start.as_ptr().wrapping_add(span.len);
        self.start.as_ptr().max(other.start.as_ptr()) < end(self).min(end(other))
    }

    pub(crate) fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        // SAFETY: both are allocated for `len` elements, and the copy allows overlap.
        unsafe { source.start.copy_to(self.start, self.len) };
    }
}

// SAFETY: the memory is allocated and aligned. As with any backend of PyTorch, the user must leave
// a tensor alone while a call has it, and `Call` copies the inputs that overlap its outputs.
unsafe impl<T: Element> Buffer for Span<T> {
    type Element = T;

    fn memory(&self) -> Memory<T> {
        Memory::host(self.start.as_ptr(), self.len).foreign(self.foreign)
    }
}

// SAFETY: the memory is allocated and aligned, the user leaves it alone during the call, and `Call`
// copies the inputs that overlap its outputs.
unsafe impl<T: Element> BufferMut for Span<T> {
    fn memory_mut(&mut self) -> Memory<T> {
        self.memory()
    }
}

/// Zeroed memory of our own, to be used as spans.
pub(crate) struct Scratch<T> {
    _words: Vec<u128>,
    pub(crate) span: Span<T>,
}

impl<T: Element> Scratch<T> {
    /// Room for `len` elements of the same type as those of `like`.
    pub(crate) fn new(like: Span<T>, len: usize) -> Self {
        const { assert!(align_of::<T>() <= align_of::<u128>()) };
        let mut words = vec![0u128; (len * size_of::<T>()).div_ceil(size_of::<u128>())];
        let start = NonNull::new(words.as_mut_ptr().cast()).expect("a `Vec` is never null");
        Self { _words: words, span: Span { start, len, ..like } }
    }
}

/// A tensor that a transfer owns.
pub(crate) struct Owned<T> {
    _tensor: Tensor,
    span: Span<T>,
}

impl<T: Element> Owned<T> {
    pub(crate) fn new(tensor: Tensor) -> Self {
        Self { span: tensor.span(tensor.elements.moved_as), _tensor: tensor }
    }
}

// SAFETY: the span is of the tensor's storage, which belongs to no thread.
unsafe impl<T: Element> Send for Owned<T> {}

// SAFETY: the span is a valid `Buffer`, and `_tensor` keeps its memory allocated.
unsafe impl<T: Element> Buffer for Owned<T> {
    type Element = T;

    fn memory(&self) -> Memory<T> {
        self.span.memory()
    }
}

// SAFETY: the span is a valid `BufferMut`, and `_tensor` keeps its memory allocated.
unsafe impl<T: Element> BufferMut for Owned<T> {
    fn memory_mut(&mut self) -> Memory<T> {
        self.span.memory()
    }
}

/// Evaluates `$body` with `$T` as the type that `$dtype` stands for.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T, $body;
            I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64, Bool bool, F16 c10d::f16,
            Bf16 c10d::bf16, F32 f32, F64 f64, C32 c10d::Complex32, C64 c10d::Complex64)
    };
    ($dtype:expr, $T:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(c10d_kernels::DType::$variant => {
                type $T = $type;
                $body
            })*
            _ => {
                type $T = u8;
                $body
            }
        }
    };
}

pub(crate) use with_type;
