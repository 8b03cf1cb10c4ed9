//! From what one call notices to the cause that every rank names.
//!
//! A backend stops a call with a [`Fault`], most often a [`Suspicion`] of a peer. The control plane
//! turns that into a [`Cause`], which travels to all ranks and there becomes an `Error`.

mod cause;
mod fault;

pub use self::cause::{Cause, Departure, Lateness};
pub use self::fault::{Fault, Suspicion};
