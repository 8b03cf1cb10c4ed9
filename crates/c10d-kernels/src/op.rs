//! The reduction operators.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a reduction combines the ranks' elements.
///
/// Integers wrap. On `bool`, `Sum` and `Max` mean *or*, and `Product` and `Min` mean *and*. A pair
/// of operator and type with no meaning, such as a complex `Max`, is an invalid argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The sum divided by the number of ranks. For integers the division truncates.
    Avg,
    /// The product.
    Product,
    /// The least value. NaN wins over everything, and -0 over +0.
    Min,
    /// The greatest value. NaN wins over everything, and +0 over -0.
    Max,
    /// Bitwise *and*.
    BitAnd,
    /// Bitwise *or*.
    BitOr,
    /// Bitwise *exclusive or*.
    BitXor,
}

impl ReduceOp {
    /// Every operator, in the order of its discriminant.
    #[doc(hidden)]
    pub const ALL: [Self; 8] = [
        Self::Sum,
        Self::Avg,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
