//! The CPU backend on real processes. Names such as `d4_` and `f1_` number the scenarios.

#![cfg(feature = "gloo")]

mod conformance;
mod support;
