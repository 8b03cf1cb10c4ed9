//! The CPU backend of c10d for Rust. It has no public API; use the `c10d` crate.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `setup` | Starting the backend |
//! | `backend`, `formation` | A group's `Backend`, and how its members first meet |
//! | `context` | What a call's algorithm is given: the real network and board |
//! | `messaging` | Tagged messages between pairs of ranks |
//! | `board` | The segment that a group's ranks on one host share |
//! | `rank`, `peers` | What all groups of this rank share, and what it knows of the others |
//! | `links` | Byte streams: TCP, shared-memory rings, and loopback |
//! | `collectives` | The algorithms, written against two small traits |
//! | `select` | The choice among them |
//!
//! Without the `gloo` feature this crate is empty.

#![cfg(feature = "gloo")]
#![doc(hidden)]

mod backend;
#[cfg_attr(not(feature = "shm"), path = "board/absent.rs")]
mod board;
mod collectives;
mod context;
mod formation;
mod links;
mod messaging;
mod peers;
mod rank;
mod select;

pub mod setup;
pub mod testing;
