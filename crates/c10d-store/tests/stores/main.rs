//! The stores, alone and beside PyTorch's.

mod conformance;
mod file;
mod pytorch;
mod wire;
