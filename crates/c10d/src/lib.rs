//! Process groups and collectives for multi-process jobs.
//!
//! ```
//! # #[cfg(feature = "gloo")] {
//! use c10d::ReduceOp;
//!
//! let pg = c10d::init()?; // from the launcher's environment; with no launcher, a group of one
//! let mut grads = vec![pg.rank() as f32; 1024];
//! pg.all_reduce(&mut grads, ReduceOp::Avg)?;
//!
//! let work = pg.enqueue(move |pg| {
//!     pg.all_reduce(&mut grads, ReduceOp::Sum)?;
//!     Ok(grads)
//! });
//! // ... compute meanwhile ...
//! let grads = work.wait()?; // or `work.await?` on any executor
//! assert_eq!(grads.len(), 1024);
//! # }
//! # Ok::<(), c10d::Error>(())
//! ```
//!
//! Start it with `c10d run -n 4 PROGRAM`, `torchrun`, `mpirun` or `srun`. The calls are the
//! methods of [`ProcessGroup`], and [`Builder`] has the settings.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `gloo` | yes | The CPU backend, over TCP |
//! | `shm` | yes | Shared memory between the ranks of a host |

// With no backend compiled in, `init` fails before it uses most of what it prepares.
#![cfg_attr(not(feature = "gloo"), allow(dead_code))]

mod backends;
mod bootstrap;
mod builder;
mod host;
mod settings;

pub use backends::{BackendInfo, backends};
pub use builder::{Builder, Transport};
pub use c10d_core::{
    Buffer, BufferMut, Complex32, Complex64, Device, Element, Error, Field, LabelGuard, Location,
    Memory, ProcessGroup, RankInfo, ReduceOp, Reducible, Result, Scope, Status, Topology, Transfer,
    TransferError, Work, bf16, f16, label,
};

/// The key-value stores through which ranks find each other.
pub mod store {
    pub use c10d_store::{
        FileStore, MemoryStore, PrefixStore, Route, Store, TcpStore, TcpStoreOptions,
        TcpStoreServer,
    };
}

/// Joins the job that the launcher's environment describes. With no launcher, it makes a group of
/// one. It is short for `builder().init()`.
///
/// # Errors
///
/// See [`Builder::init`].
pub fn init() -> Result<ProcessGroup> {
    builder().init()
}

/// Starts to describe a group. What is not set comes from the environment, or else is the default.
pub fn builder() -> Builder {
    Builder::default()
}
