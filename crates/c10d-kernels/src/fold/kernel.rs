//! One fused loop, compiled for every type, operator and instruction set.

#![allow(unsafe_code)]

use std::sync::LazyLock;

use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

#[cfg(target_arch = "x86_64")]
use super::arithmetic::F16c;
use super::arithmetic::{Accumulator, Add, And, Combine, Max, Min, Mul, Or, Stored, Xor};
use crate::{DType, ReduceOp};

/// The arguments of a kernel. Every pointer is good for `len` bytes and may be unaligned.
pub(super) struct Pass<'a> {
    pub(super) output: *mut u8,
    /// A second place for the result, or null.
    pub(super) copy: *mut u8,
    /// At least one. A source is either exactly one of the destinations or apart from both.
    pub(super) sources: &'a [*const u8],
    pub(super) len: usize,
    pub(super) divisor: f64,
}

pub(super) type Kernel = unsafe fn(&Pass<'_>);

/// The instruction sets that have kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Isa {
    /// What the compiler makes of the loop for the build's target: SSE2, NEON.
    Portable,
    /// AVX2 with F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// Only 16-bit floats use it. The other types wait for memory, not for arithmetic.
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    #[inline]
    pub(super) fn detect() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(Isa::ask_processor);
        *BEST
    }

    fn ask_processor() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            return if is_x86_feature_detected!("avx512bw") { Self::Avx512 } else { Self::Avx2 };
        }
        Self::Portable
    }

    /// Every set that this processor can run.
    #[cfg(test)]
    pub(super) fn usable() -> impl Iterator<Item = Self> {
        let all = [
            Self::Portable,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512,
        ];
        all.into_iter().filter(|&isa| isa as u8 <= Self::detect() as u8)
    }
}

/// The kernel for a type and operator, if the pair has a meaning.
///
/// If this were inlined, every crate that reduces would compile all the kernels again.
#[inline(never)]
pub(super) fn select(isa: Isa, dtype: DType, op: ReduceOp) -> Option<Kernel> {
    use ReduceOp as Op;

    // The lane counts keep 128 bytes of accumulators: four AVX2 or eight NEON registers.
    macro_rules! kernels {
        ($type:ty, $lanes:literal, $($op:pat => $combine:ty),*) => {
            match op {
                $($op => Some(compiled::<$type, $combine, $lanes>(isa)),)*
                #[allow(unreachable_patterns)]
                _ => None,
            }
        };
    }
    macro_rules! float {
        ($type:ty, $lanes:literal $(, $op:pat => $combine:ty)*) => {
            kernels!($type, $lanes,
                Op::Sum | Op::Avg => Add, Op::Product => Mul, Op::Min => Min, Op::Max => Max $(, $op => $combine)*)
        };
    }
    macro_rules! integer {
        ($type:ty, $lanes:literal) => {
            float!($type, $lanes, Op::BitAnd => And, Op::BitOr => Or, Op::BitXor => Xor)
        };
    }

    match dtype {
        DType::U8 => integer!(u8, 128),
        DType::I8 => integer!(i8, 128),
        DType::U16 => integer!(u16, 64),
        DType::I16 => integer!(i16, 64),
        DType::U32 => integer!(u32, 32),
        DType::I32 => integer!(i32, 32),
        DType::U64 => integer!(u64, 16),
        DType::I64 => integer!(i64, 16),
        #[cfg(target_arch = "x86_64")]
        DType::F16 if isa == Isa::Avx512 => wide::<F16c<true>>(op),
        #[cfg(target_arch = "x86_64")]
        DType::Bf16 if isa == Isa::Avx512 => wide::<bf16>(op),
        #[cfg(target_arch = "x86_64")]
        DType::F16 if isa == Isa::Avx2 => float!(F16c<false>, 32),
        DType::F16 => float!(f16, 32),
        DType::Bf16 => float!(bf16, 32),
        DType::F32 => float!(f32, 32),
        DType::F64 => float!(f64, 16),
        DType::Bool => kernels!(u8, 128,
            Op::Sum | Op::Max | Op::BitOr => Or, Op::Product | Op::Min | Op::BitAnd => And, Op::BitXor => Xor),
        DType::C32 if op == Op::Product => Some(compiled::<Complex32, Mul, 16>(isa)),
        DType::C64 if op == Op::Product => Some(compiled::<Complex64, Mul, 8>(isa)),
        DType::C32 => kernels!(f32, 32, Op::Sum | Op::Avg => Add),
        DType::C64 => kernels!(f64, 16, Op::Sum | Op::Avg => Add),
        DType::Object | DType::Opaque(_) | DType::Foreign(_) => None,
    }
}

fn compiled<T: Stored, C: Combine<T::Acc>, const N: usize>(isa: Isa) -> Kernel {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn avx2<T: Stored, C: Combine<T::Acc>, const N: usize>(pass: &Pass<'_>) {
        // SAFETY: the caller passes pointers that meet the conditions stated on `Pass`.
        unsafe { run::<T, C, N>(pass) }
    }

    match isa {
        Isa::Portable => run::<T, C, N>,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 | Isa::Avx512 => avx2::<T, C, N>,
    }
}

/// The AVX-512 kernel of a 16-bit float.
#[cfg(target_arch = "x86_64")]
fn wide<T: Stored<Acc = f32>>(op: ReduceOp) -> Option<Kernel> {
    #[target_feature(enable = "avx512bw,f16c")]
    unsafe fn avx512<T: Stored, C: Combine<T::Acc>>(pass: &Pass<'_>) {
        // SAFETY: the caller passes pointers that meet the conditions stated on `Pass`.
        unsafe { run::<T, C, 64>(pass) }
    }

    match op {
        ReduceOp::Sum | ReduceOp::Avg => Some(avx512::<T, Add>),
        ReduceOp::Product => Some(avx512::<T, Mul>),
        ReduceOp::Min => Some(avx512::<T, Min>),
        ReduceOp::Max => Some(avx512::<T, Max>),
        ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => None,
    }
}

/// # Safety
///
/// The pointers in `pass` must meet the conditions stated on [`Pass`].
#[inline(always)]
unsafe fn run<T: Stored, C: Combine<T::Acc>, const N: usize>(pass: &Pass<'_>) {
    let Pass { output, copy, sources, len, divisor } = *pass;
    // A local copy, which the stores below cannot alias, so that its fields stay in registers.
    let pass = Pass { output, copy, sources, len, divisor };
    let mut at = 0;
    // A copy of the loop for exactly two sources needs no inner loop, and keeps their pointers in
    // registers.
    if let [first, second] = *sources {
        let pair = Pass { sources: &[first, second], ..pass };
        while len - at >= size_of::<[T; N]>() {
            // SAFETY: `pair` has the caller's valid pointers, and `N` elements are left at `at`.
            unsafe { block::<T, C, N>(&pair, at) };
            at += size_of::<[T; N]>();
        }
        while len - at >= size_of::<T>() {
            // SAFETY: `pair` has the caller's valid pointers, and one element is left at `at`.
            unsafe { block::<T, C, 1>(&pair, at) };
            at += size_of::<T>();
        }
        return;
    }
    while len - at >= size_of::<[T; N]>() {
        // SAFETY: `pass` has the caller's valid pointers, and `N` elements are left at `at`.
        unsafe { block::<T, C, N>(&pass, at) };
        at += size_of::<[T; N]>();
    }
    while len - at >= size_of::<T>() {
        // SAFETY: `pass` has the caller's valid pointers, and one element is left at `at`.
        unsafe { block::<T, C, 1>(&pass, at) };
        at += size_of::<T>();
    }
}

/// # Safety
///
/// The pointers in `pass` must meet the conditions stated on [`Pass`], and `N` elements must lie at
/// byte offset `at`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "indexing arrays is what vectorises reliably")]
unsafe fn block<T: Stored, C: Combine<T::Acc>, const N: usize>(pass: &Pass<'_>, at: usize) {
    // SAFETY: the caller promises `N` elements at `at` behind every pointer, and no access needs
    // alignment. Every source is read before anything is written, so it may be a destination.
    unsafe {
        let mut acc = T::load(pass.sources[0].add(at).cast::<[T; N]>().read_unaligned());
        for source in &pass.sources[1..] {
            let next = T::load(source.add(at).cast::<[T; N]>().read_unaligned());
            for lane in 0..N {
                acc[lane] = C::apply(acc[lane], next[lane]);
            }
        }
        if pass.divisor != 1.0 {
            for lane in 0..N {
                acc[lane] = acc[lane].divide(pass.divisor);
            }
        }
        if T::may_hold_nan(&acc) {
            for lane in 0..N {
                acc[lane] = acc[lane].canonical();
            }
        }
        let result = T::store(acc);
        pass.output.add(at).cast::<[T; N]>().write_unaligned(result);
        if !pass.copy.is_null() {
            pass.copy.add(at).cast::<[T; N]>().write_unaligned(result);
        }
    }
}
