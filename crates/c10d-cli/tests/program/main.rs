//! The `c10d` program, run as a user would. A name such as `s6_` numbers a start-up scenario.

#![cfg(feature = "gloo")]

mod bench;
mod launchers;
mod nodes;
mod run;
mod support;
mod tools;
mod trace;
