//! The control plane of c10d for Rust. It has no public API; use the `c10d` crate.
//!
//! Each rank runs one thread that accepts connections, watches its neighbours, spreads failures
//! and answers "which call are you in?". It sleeps when idle and moves no payload, so it answers
//! promptly whatever the rank is doing.

#![doc(hidden)]

mod diagnosis;

pub mod handshake;
pub mod node;
pub mod wire;
