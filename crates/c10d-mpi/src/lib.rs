//! The MPI backend of c10d for Rust. It has no public API; use the `c10d` crate.
//!
//! MPI cannot withdraw a collective or a send, so a caller's buffer is lent to it only when the
//! call is certain to end. Ranks first meet under the deadline, and then make MPI's blocking call.
//! The meeting, and all point-to-point traffic, travels in packets that this crate owns.
//!
//! Without the `mpi` feature this crate is empty.

#![cfg(feature = "mpi")]

mod backend;
mod collectives;
mod messaging;
mod native;
mod stall;

#[doc(hidden)]
pub mod setup;

#[doc(hidden)]
pub use mpi as rsmpi;
