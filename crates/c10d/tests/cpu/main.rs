//! The CPU backend on real processes.
//!
//! A name such as `d4_` or `f1_` numbers a scenario: a kind of data or of fault that users of other
//! collective libraries have run into. The ignored tests are slow, and `cargo xtask soak` runs them.

#![cfg(feature = "gloo")]

mod conformance;
mod data;
mod departure;
mod groups;
mod init;
mod lateness;
mod messages;
mod mismatch;
mod recorder;
mod sandbox;
mod shrink;
mod soak;
mod startup;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod work;
