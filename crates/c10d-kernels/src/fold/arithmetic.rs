//! The meaning of each operator on each type, written without branches so that it vectorises.

#![allow(unsafe_code)]

use std::array;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_complex::Complex;

/// An element as it is stored, and its conversion to and from the type it accumulates in.
pub(super) trait Stored: Copy {
    type Acc: Accumulator;

    fn load<const N: usize>(block: [Self; N]) -> [Self::Acc; N];
    fn store<const N: usize>(block: [Self::Acc; N]) -> [Self; N];

    /// Returns `false` only if the block has no NaN. A type overrides this where the test is
    /// cheaper than making every lane canonical.
    #[inline(always)]
    fn may_hold_nan<const N: usize>(_block: &[Self::Acc; N]) -> bool {
        true
    }
}

pub(super) trait Accumulator: Copy {
    fn divide(self, divisor: f64) -> Self;

    /// Replaces every NaN by one fixed NaN. Processors differ in which NaN an operation yields,
    /// and ranks must agree on the bits.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

pub(super) trait Combine<A> {
    fn apply(a: A, b: A) -> A;
}

pub(super) struct Add;
pub(super) struct Mul;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;

macro_rules! combine {
    ($type:ty, $($op:ident($a:ident, $b:ident) $body:expr),* $(,)?) => {$(
        impl Combine<$type> for $op {
            #[inline(always)]
            fn apply($a: $type, $b: $type) -> $type {
                $body
            }
        }
    )*};
}

macro_rules! accumulates_in_itself {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            type Acc = Self;

            #[inline(always)]
            fn load<const N: usize>(block: [Self; N]) -> [Self; N] {
                block
            }

            #[inline(always)]
            fn store<const N: usize>(block: [Self; N]) -> [Self; N] {
                block
            }
        }
    )*};
}

/// `$wide` holds both the type and any number of ranks.
macro_rules! integers {
    ($($type:ty: $wide:ty),*) => {$(
        accumulates_in_itself!($type);

        impl Accumulator for $type {
            #[inline(always)]
            fn divide(self, divisor: f64) -> Self {
                (<$wide>::from(self) / divisor as $wide) as Self
            }
        }

        combine!($type,
            Add(a, b) a.wrapping_add(b),
            Mul(a, b) a.wrapping_mul(b),
            Min(a, b) a.min(b),
            Max(a, b) a.max(b),
            And(a, b) a & b,
            Or(a, b) a | b,
            Xor(a, b) a ^ b,
        );
    )*};
}

integers!(u8: u32, i8: i32, u16: u32, i16: i32, u32: u32, i32: i32, u64: u64, i64: i64);

macro_rules! floats {
    ($($type:ident: $nan:literal),*) => {$(
        accumulates_in_itself!($type, Complex<$type>);

        impl Accumulator for $type {
            #[inline(always)]
            fn divide(self, divisor: f64) -> Self {
                self / divisor as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::from_bits($nan) } else { self }
            }
        }

        impl Accumulator for Complex<$type> {
            #[inline(always)]
            fn divide(self, divisor: f64) -> Self {
                Self::new(self.re.divide(divisor), self.im.divide(divisor))
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                Self::new(self.re.canonical(), self.im.canonical())
            }
        }

        combine!($type,
            Add(a, b) a + b,
            Mul(a, b) a * b,
            // The two selections differ only for NaN and for zeros of opposite sign. Joining their
            // bits then gives a NaN, or -0.
            Min(a, b) $type::from_bits((if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits()),
            Max(a, b) -<Min as Combine<$type>>::apply(-a, -b),
        );
        combine!(Complex<$type>, Mul(a, b) a * b);
    )*};
}

floats!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);

/// A block is taken as pairs, with the even elements in the first half of the accumulators and the
/// odd ones in the second. That takes shifts and masks, where keeping the order would take
/// shuffles.
impl Stored for bf16 {
    type Acc = f32;

    #[inline(always)]
    fn load<const N: usize>(block: [Self; N]) -> [f32; N] {
        let mut wide = [f32::from_bits(u32::from(block[N - 1].to_bits()) << 16); N];
        for pair in 0..N / 2 {
            // SAFETY: `pair < N / 2`, so both of its elements are within `block`.
            let bits = unsafe { block.as_ptr().cast::<u32>().add(pair).read_unaligned() };
            (wide[pair], wide[N / 2 + pair]) =
                (f32::from_bits(bits << 16), f32::from_bits(bits & 0xffff_0000));
        }
        wide
    }

    /// Rounds to nearest, ties to even. The canonical NaN passes through unchanged.
    #[inline(always)]
    fn store<const N: usize>(block: [f32; N]) -> [Self; N] {
        let round = |wide: f32| wide.to_bits().wrapping_add(0x7fff + ((wide.to_bits() >> 16) & 1));
        let mut narrow = [Self::from_bits((round(block[N - 1]) >> 16) as u16); N];
        for pair in 0..N / 2 {
            let bits = round(block[pair]) >> 16 | round(block[N / 2 + pair]) & 0xffff_0000;
            // SAFETY: `pair < N / 2`, so both of its elements are within `narrow`.
            unsafe { narrow.as_mut_ptr().cast::<u32>().add(pair).write_unaligned(bits) };
        }
        narrow
    }
}

impl Stored for f16 {
    type Acc = f32;

    #[inline(always)]
    fn load<const N: usize>(block: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        block.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn store<const N: usize>(block: [f32; N]) -> [Self; N] {
        let mut narrow = array::from_fn(|_| Self::ZERO);
        narrow.convert_from_f32_slice(&block);
        narrow
    }
}

/// An `f16` that converts in hardware. Only the AVX2 kernels may use it, and only the AVX-512 ones
/// its `WIDE` form.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct F16c<const WIDE: bool>(u16);

#[cfg(target_arch = "x86_64")]
impl<const WIDE: bool> F16c<WIDE> {
    const LANES: usize = if WIDE { 16 } else { 8 };
}

#[cfg(target_arch = "x86_64")]
impl<const WIDE: bool> Stored for F16c<WIDE> {
    type Acc = f32;

    #[inline(always)]
    fn load<const N: usize>(block: [Self; N]) -> [f32; N] {
        use std::arch::x86_64::*;
        if !N.is_multiple_of(Self::LANES) {
            return block.map(|lane| f16::from_bits(lane.0).to_f32());
        }
        let mut wide = [0.0; N];
        for vector in 0..N / Self::LANES {
            // SAFETY: both arrays hold `LANES` elements from `at` on. Only kernels for F16C use
            // this type, and only those for AVX-512 its `WIDE` form.
            unsafe {
                let at = vector * Self::LANES;
                let (from, to) = (block.as_ptr().add(at), wide.as_mut_ptr().add(at));
                if WIDE {
                    _mm512_storeu_ps(to, _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
                } else {
                    _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
                }
            }
        }
        wide
    }

    #[inline(always)]
    fn store<const N: usize>(block: [f32; N]) -> [Self; N] {
        use std::arch::x86_64::*;
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        if !N.is_multiple_of(Self::LANES) {
            return block.map(|lane| Self(f16::from_f32(lane).to_bits()));
        }
        let mut narrow = [Self(0); N];
        for vector in 0..N / Self::LANES {
            // SAFETY: both arrays hold `LANES` elements from `at` on. Only kernels for F16C use
            // this type, and only those for AVX-512 its `WIDE` form.
            unsafe {
                let at = vector * Self::LANES;
                let (from, to) = (block.as_ptr().add(at), narrow.as_mut_ptr().add(at));
                if WIDE {
                    let halves = _mm512_cvtps_ph::<NEAREST>(_mm512_loadu_ps(from));
                    _mm256_storeu_si256(to.cast(), halves);
                } else {
                    _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<NEAREST>(_mm256_loadu_ps(from)));
                }
            }
        }
        narrow
    }

    #[inline(always)]
    fn may_hold_nan<const N: usize>(block: &[f32; N]) -> bool {
        use std::arch::x86_64::*;
        if WIDE || N != 32 {
            return true;
        }
        // SAFETY: `N` is 32, so the block holds four vectors of eight lanes. Only kernels for AVX2
        // use this type.
        unsafe {
            let lanes = block.as_ptr();
            let low = _mm256_cmp_ps::<_CMP_UNORD_Q>(
                _mm256_loadu_ps(lanes),
                _mm256_loadu_ps(lanes.add(8)),
            );
            let high = _mm256_cmp_ps::<_CMP_UNORD_Q>(
                _mm256_loadu_ps(lanes.add(16)),
                _mm256_loadu_ps(lanes.add(24)),
            );
            _mm256_movemask_ps(_mm256_or_ps(low, high)) != 0
        }
    }
}
