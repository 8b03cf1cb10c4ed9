//! Inputs, and what reducing them must give.

use std::fmt::Debug;

use c10d_core::ReduceOp::{self, *};
use c10d_core::{Complex32, Complex64, Reducible, bf16, f16};

/// Bits that depend on all three arguments.
#[inline]
pub(super) fn noise(salt: u64, rank: usize, index: usize) -> u64 {
    let mixed = (index as u64 ^ (rank as u64) << 40 ^ salt << 50)
        .wrapping_add(1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 31).wrapping_mul(0xd6e8_feb8_6659_fd93).rotate_left(29)
}

/// A type that reductions take.
pub trait Value: Reducible + PartialEq + Debug {
    /// An input with which `op` is exact on up to 16 ranks, in whatever order it is applied.
    fn sample(op: ReduceOp, noise: u64) -> Self;

    /// Reduces `inputs`. `None` if the operator has no meaning for the type.
    fn fold(op: ReduceOp, inputs: &[Self]) -> Option<Self>;

    /// Whether an average, which may be rounded twice, is near enough to the `exact` one.
    fn is_near(self, exact: Self) -> bool {
        self == exact
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn sample(op: ReduceOp, noise: u64) -> Self {
                // Odd factors keep a product from running to zero.
                (noise | u64::from(op == Product)) as Self
            }

            fn fold(op: ReduceOp, inputs: &[Self]) -> Option<Self> {
                let combine: fn(i128, i128) -> i128 = match op {
                    Sum | Avg => |a, b| a + b,
                    Product => i128::wrapping_mul,
                    Min => i128::min,
                    Max => i128::max,
                    BitAnd => |a, b| a & b,
                    BitOr => |a, b| a | b,
                    BitXor => |a, b| a ^ b,
                    _ => return None,
                };
                let wrapped = inputs.iter().map(|&input| i128::from(input)).reduce(combine)? as Self;
                Some(if op == Avg { (i128::from(wrapped) / inputs.len() as i128) as Self } else { wrapped })
            }
        }
    )*};
}

integers!(u8, i8, u16, i16, u32, i32, u64, i64);

/// Whole numbers below `range`, or for a product, factors that keep it small.
fn real(op: ReduceOp, noise: u64, range: u64) -> f64 {
    if op == Product {
        [1.0, -1.0, 2.0, 0.5][noise as usize % 4]
    } else {
        (noise % (2 * range)) as f64 - range as f64
    }
}

macro_rules! floats {
    ($($type:ty: $range:literal, $slack:literal, $round:expr;)*) => {$(
        impl Value for $type {
            #[inline]
            fn sample(op: ReduceOp, noise: u64) -> Self {
                $round(real(op, noise, $range))
            }

            #[inline]
            fn fold(op: ReduceOp, inputs: &[Self]) -> Option<Self> {
                let values = inputs.iter().map(|&input| f64::from(input));
                Some($round(match op {
                    Sum => values.sum(),
                    Avg => values.sum::<f64>() / inputs.len() as f64,
                    Product => values.product(),
                    Min => values.reduce(f64::min)?,
                    Max => values.reduce(f64::max)?,
                    _ => return None,
                }))
            }

            fn is_near(self, exact: Self) -> bool {
                (f64::from(self) - f64::from(exact)).abs() <= $slack
            }
        }
    )*};
}

floats! {
    f16: 64, 0.0625, f16::from_f64;
    bf16: 8, 0.0625, bf16::from_f64;
    f32: 65_536, 0.0, |value: f64| value as f32;
    f64: 65_536, 0.0, |value: f64| value;
}

impl Value for bool {
    fn sample(op: ReduceOp, noise: u64) -> Self {
        // Mostly neutral, so that results are not all the same.
        noise.is_multiple_of(5) != matches!(op, Product | Min | BitAnd)
    }

    fn fold(op: ReduceOp, inputs: &[Self]) -> Option<Self> {
        match op {
            Sum | Max | BitOr => Some(inputs.contains(&true)),
            Product | Min | BitAnd => Some(!inputs.contains(&false)),
            BitXor => Some(inputs.iter().fold(false, |a, b| a != *b)),
            _ => None,
        }
    }
}

macro_rules! complex {
    ($($type:ty: $part:ty),*) => {$(
        impl Value for $type {
            fn sample(op: ReduceOp, noise: u64) -> Self {
                let imaginary = if op == Product {
                    (noise >> 8 & 1) as $part
                } else {
                    real(op, noise >> 8, 100) as $part
                };
                Self::new((noise % 3) as $part + 1.0, imaginary)
            }

            fn fold(op: ReduceOp, inputs: &[Self]) -> Option<Self> {
                match op {
                    Sum => Some(inputs.iter().sum()),
                    Avg => Some(inputs.iter().sum::<Self>() / inputs.len() as $part),
                    Product => Some(inputs.iter().product()),
                    _ => None,
                }
            }
        }
    )*};
}

complex!(Complex32: f32, Complex64: f64);
