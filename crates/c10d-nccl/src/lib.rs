//! The NCCL backend of c10d for Rust. Use it through the `c10d` crate.
//!
//! NCCL runs the collectives, and the messages between devices. It has no tags, and lacks some
//! operators, so each group also has a CPU backend beside it for host buffers that need those. All
//! that touches CUDA or NCCL is behind one trait, `gpu::Gpu`.
//!
//! Without the `nccl` feature this crate is empty.

#![cfg(feature = "nccl")]

mod backend;
mod buffer;
mod communicator;
mod cuda;
mod job;
mod order;
mod placement;
mod plan;
mod queue;
mod resources;
mod vetting;

#[doc(hidden)]
pub mod gpu;
#[doc(hidden)]
pub mod setup;

pub use buffer::{DeviceMut, DeviceRef, RawDevice, Slice, SliceMut, device, device_ref};
#[doc(hidden)]
pub use cuda::Bare;
pub use cudarc;
