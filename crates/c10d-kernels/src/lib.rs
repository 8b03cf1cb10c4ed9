//! The arithmetic of c10d for Rust. Programs use it through the `c10d` crate.
//!
//! It has the element types, the reduction operators, and the loops that fold and copy bytes. It
//! knows nothing of ranks or groups.
//!
//! The hidden items are plumbing between the crates of this workspace and may change in any release.

mod copy;
mod element;
mod fold;
mod op;

#[doc(hidden)]
pub use crate::copy::{copy, stream};
#[doc(hidden)]
pub use crate::element::{DType, Scalar};
pub use crate::element::{Element, Reducible};
#[doc(hidden)]
pub use crate::fold::{Reducer, Source};
pub use crate::op::ReduceOp;
