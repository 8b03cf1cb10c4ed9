//! The backend-independent half of c10d for Rust. Programs use it through the `c10d` crate.
//!
//! A [`ProcessGroup`] validates a call, numbers it, records it and hands it to a backend as data.
//! This crate knows no backend, opens no socket and runs no async runtime.
//!
//! Each folder has one job, and uses only those below it:
//!
//! | Folder | Job |
//! |---|---|
//! | `group` | The API: [`ProcessGroup`], [`Work`], and the order in which calls run |
//! | `agreement` | How survivors agree on a new group |
//! | `backend` | What a backend implements, and what it is given |
//! | `log` | The calls that a rank has made, and the flight record |
//! | `failure` | From what a call notices to the cause that all ranks name |
//! | `call` | A call as data, and its stamp |
//! | `buffer` | The memory that a call reads and writes |
//!
//! The hidden modules are plumbing between the crates of this workspace and may change in any
//! release.

#[doc(hidden)]
pub mod agreement;
#[doc(hidden)]
pub mod backend;
mod buffer;
pub mod bulk;
#[doc(hidden)]
pub mod call;
mod encoding;
mod error;
#[doc(hidden)]
pub mod failure;
mod group;
#[doc(hidden)]
pub mod log;
#[doc(hidden)]
pub mod ranks;
#[doc(hidden)]
pub mod size;
mod store;
#[doc(hidden)]
pub mod topology;
mod transport;

pub use buffer::{Buffer, BufferMut, Location, Memory, SharedBuffer};
#[doc(hidden)]
pub use buffer::{View, ViewMut};
pub use c10d_kernels::{Element, ReduceOp, Reducible};
pub use call::{Source, Status, Tag};
#[doc(hidden)]
pub use encoding::{decode_object, encode_object};
pub use error::{Error, Field, Result, TransferError};
#[doc(hidden)]
pub use group::{Charter, Job, Membership, Scribe};
pub use group::{ProcessGroup, Scope, Transfer, Work};
pub use half::{bf16, f16};
pub use log::{LabelGuard, Stats, label, with_label};
pub use num_complex::{Complex32, Complex64};
pub use store::{Route, Store};
pub use topology::{Device, RankInfo, Topology};
pub use transport::Transport;
