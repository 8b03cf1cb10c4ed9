//! The CPU backend on real processes.
//!
//! The ignored tests are slow, and `cargo xtask soak` runs them.

#![cfg(feature = "gloo")]

mod conformance;
mod control_thread;
mod data;
mod departure;
mod groups;
mod healing;
mod init;
mod large_hosts;
mod large_jobs;
mod lateness;
mod links;
mod messages;
mod mismatch;
mod network;
mod objects;
mod observing;
mod probes;
mod recorder;
mod sandbox;
mod shared_buffers;
mod shrink;
mod soak;
mod startup;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod tasks;
#[cfg(feature = "tls")]
mod tls;
mod work;
