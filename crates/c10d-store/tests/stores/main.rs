//! The stores, alone and beside PyTorch's.

mod conformance;
mod faults;
mod file;
mod proxy;
mod pytorch;
mod wire;
