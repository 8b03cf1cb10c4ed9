//! The `c10d` program, run as a user would.

#![cfg(feature = "gloo")]

mod bench;
mod clusters;
mod healing;
mod launchers;
mod nodes;
mod run;
mod schedulers;
mod status;
mod support;
mod tools;
mod trace;
