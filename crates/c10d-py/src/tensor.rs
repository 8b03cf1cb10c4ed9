//! A tensor's memory as a buffer.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};

use c10d::{Buffer, BufferMut, Element, Memory};
use c10d_kernels::DType;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Contiguous memory of a tensor, which stays allocated as long as this lives.
pub(crate) struct Tensor {
    _storage: Py<PyAny>,
    address: usize,
    pub(crate) bytes: usize,
    /// `None` for a type that can only be moved, such as `float8_e4m3fn`.
    pub(crate) dtype: Option<DType>,
}

fn dtype_named(name: &str) -> Option<DType> {
    Some(match name {
        "float32" => DType::F32,
        "bfloat16" => DType::Bf16,
        "float16" => DType::F16,
        "float64" => DType::F64,
        "uint8" => DType::U8,
        "int8" => DType::I8,
        "uint16" => DType::U16,
        "int16" => DType::I16,
        "uint32" => DType::U32,
        "int32" => DType::I32,
        "uint64" => DType::U64,
        "int64" => DType::I64,
        "bool" => DType::Bool,
        "complex64" => DType::C32,
        "complex128" => DType::C64,
        _ => return None,
    })
}

impl<'py> FromPyObject<'_, 'py> for Tensor {
    type Error = PyErr;

    fn extract(span: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (_storage, address, bytes, name): (_, usize, usize, &str) = span.extract()?;
        let dtype = dtype_named(name);
        let size = dtype.map_or(1, DType::size);
        if bytes > 0 && (address == 0 || !(address | bytes).is_multiple_of(size)) {
            return Err(PyValueError::new_err("the tensor's memory is missing or not aligned"));
        }
        Ok(Self { _storage, address, bytes, dtype })
    }
}

impl Tensor {
    /// The element type for a call that only moves the data. A `bool` moves as a `u8`, because
    /// PyTorch lets it hold any byte.
    pub(crate) fn moved_as(&self) -> DType {
        self.dtype.filter(|&dtype| dtype != DType::Bool).unwrap_or(DType::U8)
    }

    /// The tensor's elements. The caller must keep `self` for as long as it uses the span.
    pub(crate) fn span<T: Element>(&self) -> Span<T> {
        let start = NonNull::new(ptr::with_exposed_provenance_mut::<T>(self.address));
        let start = start.filter(|_| self.bytes > 0).unwrap_or(NonNull::dangling());
        assert!(start.is_aligned());
        Span { start, len: self.bytes / size_of::<T>() }
    }
}

/// Elements in a [`Tensor`] or a [`Scratch`] that outlives this.
///
/// Python may hold other views of the same memory, so no Rust reference to it is ever made.
#[derive(Clone, Copy)]
pub(crate) struct Span<T> {
    start: NonNull<T>,
    pub(crate) len: usize,
}

impl<T: Element> Span<T> {
    pub(crate) const EMPTY: Self = Self { start: NonNull::dangling(), len: 0 };

    /// As much of `range` as there is.
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len);
        let start = range.start.min(end);
        // SAFETY: `start` is within the elements, or just past them.
        Self { start: unsafe { self.start.add(start) }, len: end - start }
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
        Memory::host(self.start.as_ptr(), self.len)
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
    pub(crate) fn new(len: usize) -> Self {
        const { assert!(align_of::<T>() <= align_of::<u128>()) };
        let mut words = vec![0u128; (len * size_of::<T>()).div_ceil(size_of::<u128>())];
        let start = NonNull::new(words.as_mut_ptr().cast()).expect("a `Vec` is never null");
        Self { _words: words, span: Span { start, len } }
    }
}

/// A tensor that a transfer owns.
pub(crate) struct Owned<T> {
    _tensor: Tensor,
    span: Span<T>,
}

impl<T: Element> Owned<T> {
    pub(crate) fn new(tensor: Tensor) -> Self {
        Self { span: tensor.span(), _tensor: tensor }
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
