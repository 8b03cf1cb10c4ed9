//! The `c10d` program, run as a user would.

#![cfg(feature = "gloo")]

mod bench;
mod healing;
mod launchers;
mod nodes;
mod run;
mod status;
mod support;
mod tools;
mod trace;
