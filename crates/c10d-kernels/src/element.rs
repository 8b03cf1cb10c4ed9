//! The types that buffers may hold.

use std::any::TypeId;
use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};
use serde::{Deserialize, Serialize};

use crate::ReduceOp;

/// Plain data that can travel as its bytes.
///
/// Every number, `bool`, `char` and every [`bytemuck::Pod`] type is an element, so a struct of your
/// own needs only `#[repr(C)]` and `#[derive(Clone, Copy, Pod, Zeroable)]`. Ranks compare `bool`
/// and the numbers of a fixed size by name, and all others by size.
///
/// ```
/// # c10d::run_on_threads(3, |pg| {
/// #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     owner: u32,
/// }
///
/// let own = Particle::default();
/// let mut all = [Particle::default(); 3];
/// pg.all_gather(&[Particle { owner: pg.rank() as u32, ..own }], &mut all)?;
/// assert_eq!(all[2].owner, 2);
/// # Ok(()) }).unwrap();
/// ```
pub trait Element: NoUninit + CheckedBitPattern + Zeroable + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Zeroable + Send + Sync> Element for T {}

/// The element types that reductions accept: the numbers up to 64 bits, `usize` and `isize` among them,
/// `bool`, and arrays of numbers, which reduce number by number. This trait is sealed.
pub trait Reducible: Element + sealed::Sealed {
    /// What a reduction takes this for: one of them, or an array.
    #[doc(hidden)]
    type ReducedAs: Reducible + Scalar;
}

/// A type that has a [`DType`] of its own.
#[doc(hidden)]
pub trait Scalar: Copy {
    /// The value that `op` leaves all others alone with.
    fn identity(op: ReduceOp) -> Self;
}

macro_rules! scalars {
    ($($($type:ident),* => |$it:ident| [$zero:expr, $one:expr, $least:expr, $greatest:expr, $ones:expr];)*) => {$($(
        impl Scalar for $type {
            fn identity(op: ReduceOp) -> Self {
                type $it = $type;
                match op {
                    ReduceOp::Sum | ReduceOp::Avg | ReduceOp::BitOr | ReduceOp::BitXor => $zero,
                    ReduceOp::Product => $one,
                    ReduceOp::Max => $least,
                    ReduceOp::Min => $greatest,
                    ReduceOp::BitAnd => $ones,
                }
            }
        }
    )*)*};
}

// Where an operator has no meaning for a type, its value is never asked for.
scalars! {
    u8, i8, u16, i16, u32, i32, u64, i64 => |T| [0, 1, T::MIN, T::MAX, !0];
    f32, f64 => |T| [0.0, 1.0, T::NEG_INFINITY, T::INFINITY, 0.0];
    f16, bf16 => |T| [T::ZERO, T::ONE, T::NEG_INFINITY, T::INFINITY, T::ZERO];
    Complex32, Complex64 => |T| [T::ZERO, T::ONE, T::ZERO, T::ZERO, T::ZERO];
    bool => |T| [T::default(), true, false, true, true];
}

macro_rules! reduced_as {
    ($($type:ty => $number:ty),*) => {$(
        impl sealed::Sealed for $type {}
        impl Reducible for $type {
            type ReducedAs = $number;
        }
    )*};
}

#[cfg(target_pointer_width = "64")]
reduced_as!(usize => u64, isize => i64);
#[cfg(target_pointer_width = "32")]
reduced_as!(usize => u32, isize => i32);

impl<T: Reducible, const N: usize> sealed::Sealed for [T; N] {}
impl<T: Reducible + bytemuck::Pod, const N: usize> Reducible for [T; N] {
    type ReducedAs = T::ReducedAs;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! dtypes {
    ($($code:literal $variant:ident $type:ident),* $(,)?) => {
        /// An element type at run time.
        #[doc(hidden)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum DType {
            $($variant,)*
            /// The header that announces a serialised object.
            Object,
            /// Any other element, known by its size in bytes.
            Opaque(u32),
            /// A byte of a type that Rust lacks, such as an 8-bit float, known by four letters.
            Foreign([u8; 4]),
        }

        #[doc(hidden)]
        impl DType {
            pub const REDUCIBLE: &[DType] = &[$(DType::$variant),*];

            #[inline]
            pub fn of<T: Element>() -> Self {
                $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return DType::$variant;
                })*
                const { assert!(size_of::<T>() > 0, "an element has at least one byte") };
                const { assert!(size_of::<T>() <= u32::MAX as usize, "an element is at most 4 GiB") };
                DType::Opaque(size_of::<T>() as u32)
            }

            #[inline]
            pub fn size(self) -> usize {
                match self {
                    $(DType::$variant => size_of::<$type>(),)*
                    DType::Object => size_of::<u64>(),
                    DType::Opaque(size) => size as usize,
                    DType::Foreign(_) => 1,
                }
            }

            /// The number that stands for this type on the wire. It fits in 33 bits.
            #[inline]
            pub fn code(self) -> u64 {
                match self {
                    $(DType::$variant => $code,)*
                    DType::Object => OBJECT_CODE,
                    DType::Opaque(size) => OPAQUE_BIT | u64::from(size),
                    DType::Foreign(name) => FOREIGN_BIT | u64::from(u32::from_le_bytes(name)),
                }
            }

            pub fn from_code(code: u64) -> Option<Self> {
                match code {
                    $($code => Some(DType::$variant),)*
                    OBJECT_CODE => Some(DType::Object),
                    _ => match code >> 32 << 32 {
                        OPAQUE_BIT => Some(DType::Opaque(code as u32)),
                        FOREIGN_BIT => Some(DType::Foreign((code as u32).to_le_bytes())),
                        _ => None,
                    },
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(DType::$variant => f.pad(stringify!($type)),)*
                    DType::Object => f.pad("object"),
                    DType::Opaque(size) => write!(f, "a {size}-byte type"),
                    DType::Foreign(name) => write!(f, "bytes of {}", name.escape_ascii()),
                }
            }
        }

        reduced_as!($($type => $type),*);
    };
}

const OBJECT_CODE: u64 = 255;
const OPAQUE_BIT: u64 = 1 << 32;
const FOREIGN_BIT: u64 = 1 << 33;

dtypes! {
    1 U8 u8, 2 I8 i8, 3 U16 u16, 4 I16 i16, 5 U32 u32, 6 I32 i32, 7 U64 u64, 8 I64 i64,
    9 F16 f16, 10 Bf16 bf16, 11 F32 f32, 12 F64 f64, 13 Bool bool, 14 C32 Complex32, 15 C64 Complex64,
}
