//! Folding the bytes of several ranks into one result.

#![allow(unsafe_code)]

mod arithmetic;
mod kernel;
#[cfg(test)]
mod tests;

use std::ptr;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use smallvec::SmallVec;

use self::kernel::{Isa, Kernel, Pass};
use crate::{DType, ReduceOp};

/// One input of a fold.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// What the output holds before the fold.
    Output,
    /// What the place for the copy holds before the fold.
    Copy,
    /// Memory apart from those two.
    Bytes(&'a [u8]),
}

/// An operator bound to an element type and to the best kernel for this processor.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    dtype: DType,
    op: ReduceOp,
    /// What a fold divides its result by; 1 for no division.
    divisor: f64,
    kernel: Kernel,
}

impl Reducer {
    /// The reduction over `ranks` ranks, or `None` if `op` has no meaning for `dtype`.
    #[inline(always)]
    pub fn new(dtype: DType, op: ReduceOp, ranks: usize) -> Option<Self> {
        Self::on(Isa::detect(), dtype, op, ranks)
    }

    #[inline(always)]
    fn on(isa: Isa, dtype: DType, op: ReduceOp, ranks: usize) -> Option<Self> {
        let divisor = if op == ReduceOp::Avg { ranks as f64 } else { 1.0 };
        Some(Self { dtype, op, divisor, kernel: kernel::select(isa, dtype, op)? })
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The operator.
    #[inline]
    pub fn op(&self) -> ReduceOp {
        self.op
    }

    /// The reducer for a fold that is not the last one: an average does not divide yet.
    #[inline]
    pub fn partial(self) -> Self {
        Self { divisor: 1.0, ..self }
    }

    /// Two reducers to apply in turn, the first to at most `fan_in` ranks.
    ///
    /// A 16-bit average divides in both stages, so that the value between them stays in range.
    pub fn in_two_stages(self, fan_in: usize) -> (Self, Self) {
        if self.op == ReduceOp::Avg && self.rounds() {
            let first = fan_in as f64;
            (Self { divisor: first, ..self }, Self { divisor: self.divisor / first, ..self })
        } else {
            (self.partial(), self)
        }
    }

    /// Whether every fold ends by rounding to 16 bits.
    #[inline]
    pub fn rounds(&self) -> bool {
        matches!(self.dtype, DType::F16 | DType::Bf16)
            && !matches!(self.op, ReduceOp::Min | ReduceOp::Max)
    }

    /// This reduction on `f32`, if it [`rounds`](Self::rounds).
    #[inline]
    pub fn widened(self) -> Option<Self> {
        if !self.rounds() {
            return None;
        }
        let kernel = kernel::select(Isa::detect(), DType::F32, self.op)?;
        Some(Self { dtype: DType::F32, kernel, ..self })
    }

    /// Converts this reducer's 16-bit elements to `f32`. Both slices are aligned for their type.
    pub fn widen(&self, wide: &mut [u8], narrow: &[u8]) {
        match self.dtype {
            _ if narrow.is_empty() => {}
            DType::F16 => bytemuck::cast_slice::<_, f16>(narrow)
                .convert_to_f32_slice(bytemuck::cast_slice_mut(wide)),
            _ => bytemuck::cast_slice::<_, bf16>(narrow)
                .convert_to_f32_slice(bytemuck::cast_slice_mut(wide)),
        }
    }

    /// The inverse of [`widen`](Self::widen), rounding to nearest.
    pub fn narrow(&self, narrow: &mut [u8], wide: &[u8]) {
        match self.dtype {
            _ if narrow.is_empty() => {}
            DType::F16 => bytemuck::cast_slice_mut::<_, f16>(narrow)
                .convert_from_f32_slice(bytemuck::cast_slice(wide)),
            _ => bytemuck::cast_slice_mut::<_, bf16>(narrow)
                .convert_from_f32_slice(bytemuck::cast_slice(wide)),
        }
    }

    /// Folds `sources` from left to right into `output`, in one pass over memory.
    ///
    /// No slice need be aligned.
    ///
    /// # Panics
    ///
    /// If there is no source, or the slices differ in length or hold a partial element.
    #[inline]
    pub fn fold<'a>(&self, output: &mut [u8], sources: impl IntoIterator<Item = Source<'a>>) {
        self.fold_and_copy(output, None, sources);
    }

    /// Like [`fold`](Self::fold), and stores the result in `copy` during the same pass.
    #[inline]
    pub fn fold_and_copy<'a>(
        &self,
        output: &mut [u8],
        copy: Option<&mut [u8]>,
        sources: impl IntoIterator<Item = Source<'a>>,
    ) {
        let len = output.len();
        let output = output.as_mut_ptr();
        let copy = copy.map_or(ptr::null_mut(), |copy| {
            assert_eq!(copy.len(), len);
            copy.as_mut_ptr()
        });
        let start = |source| match source {
            Source::Output => output.cast_const(),
            Source::Copy => {
                assert!(!copy.is_null());
                copy.cast_const()
            }
            Source::Bytes(bytes) => {
                assert!(bytes.len() == len);
                bytes.as_ptr()
            }
        };
        let sources = SmallVec::<[*const u8; 256]>::from_iter(sources.into_iter().map(start));
        // Every reducible type's size is a power of two.
        assert!(!sources.is_empty() && len & (self.dtype.size() - 1) == 0);
        // SAFETY: every pointer is good for `len` bytes. The borrows keep the slices apart, except
        // that a source may be exactly one of the destinations. `select` chose the kernel for this
        // processor.
        unsafe {
            (self.kernel)(&Pass { output, copy, sources: &sources, len, divisor: self.divisor })
        }
    }

    /// [`fold`](Self::fold) for two sources, which takes no list of them. Bytes after the last whole
    /// element are left alone.
    #[inline(always)]
    pub fn fold_pair(&self, output: &mut [u8], first: Source<'_>, second: Source<'_>) {
        let (len, output) = (output.len(), output.as_mut_ptr());
        let start = |source| match source {
            Source::Output => output.cast_const(),
            Source::Bytes(bytes) if bytes.len() == len => bytes.as_ptr(),
            _ => panic!("a source does not fit the output"),
        };
        let (copy, sources) = (ptr::null_mut(), &[start(first), start(second)]);
        // SAFETY: as in `fold_and_copy`.
        unsafe { (self.kernel)(&Pass { output, copy, sources, len, divisor: self.divisor }) }
    }
}
