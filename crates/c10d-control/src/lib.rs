//! The control plane of c10d for Rust. It has no public API; use the `c10d` crate.
//!
//! Each rank runs one thread that accepts connections, watches its neighbours, spreads failures
//! and answers "which call are you in?". It moves no payload, writes no file, takes no lock of the
//! data plane's and runs none of the user's code, so it answers promptly whatever the rank is doing.
//!
//! [`plane`] is the logic, and knows no socket. [`node`] runs it on a thread and over TCP, and
//! `tests/simulation` runs it on a simulated network. [`inspection`] is how a job is looked at from outside.

#![doc(hidden)]

mod diagnosis;

pub mod handshake;
pub mod inspection;
pub mod node;
pub mod plane;
pub mod wire;
