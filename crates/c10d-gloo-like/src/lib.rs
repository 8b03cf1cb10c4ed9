//! The CPU backend of c10d for Rust. It has no public API; use the `c10d` crate.
//!
//! `collectives` holds the collectives, written against two small traits. `messaging` carries tagged
//! messages between pairs of ranks, and `shm` gives the ranks of a host a shared segment.
//!
//! Without the `gloo` feature this crate is empty.

#![cfg(feature = "gloo")]

mod backend;
mod collectives;
mod context;
mod formation;
mod links;
mod messaging;
mod select;
#[cfg_attr(not(feature = "shm"), path = "shm/absent.rs")]
mod shm;

#[doc(hidden)]
pub mod setup;
#[doc(hidden)]
pub mod testing;
