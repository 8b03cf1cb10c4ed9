//! The backend-independent half of c10d for Rust. Programs use it through the `c10d` crate.
//!
//! A [`ProcessGroup`] validates a call, numbers it, records it and hands it to a backend as data.
//! This crate knows no backend, opens no socket and runs no async runtime.
//!
//! The hidden modules are plumbing between the crates of this workspace and may change in any
//! release.

mod buffer;
mod context;
mod error;
mod group;
mod order;
mod store;
mod work;

#[doc(hidden)]
pub mod backend;
#[doc(hidden)]
pub mod call;
#[doc(hidden)]
pub mod cause;
#[doc(hidden)]
pub mod checked;
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
pub mod record;
#[doc(hidden)]
pub mod recorder;
#[doc(hidden)]
pub mod signature;
#[doc(hidden)]
pub mod state;
#[doc(hidden)]
pub mod topology;
#[doc(hidden)]
pub mod view;
#[doc(hidden)]
pub mod watch;

pub use buffer::{Buffer, BufferMut, Location, Memory};
pub use c10d_kernels::{Element, ReduceOp, Reducible};
pub use context::{LabelGuard, label};
pub use error::{Error, Field, Result, TransferError};
#[doc(hidden)]
pub use group::Job;
pub use group::{ProcessGroup, Scope, Status, Transfer};
pub use half::{bf16, f16};
pub use num_complex::{Complex32, Complex64};
pub use store::{Route, Store};
pub use topology::{Device, RankInfo, Topology};
pub use work::Work;

/// The largest number of ranks in a job.
#[doc(hidden)]
pub const MAX_WORLD_SIZE: usize = 65_536;

/// Refuses a world size past the limits. `name` is what the user knows it as.
#[doc(hidden)]
pub fn check_world_size(name: &str, size: usize) -> Result<()> {
    if (1..=MAX_WORLD_SIZE).contains(&size) {
        return Ok(());
    }
    Err(Error::config(format!("{name} is {size}, but must be from 1 to {MAX_WORLD_SIZE}")))
}
