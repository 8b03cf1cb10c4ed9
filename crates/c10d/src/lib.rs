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
//! methods of [`ProcessGroup`], and [`Builder`] has the settings. An [`Elastic`] job goes on
//! when ranks are lost, and takes in new ones.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `gloo` | yes | The CPU backend, over TCP |
//! | `shm` | yes | Shared memory between the ranks of a host |
//! | `named-segments` | no | Shared memory through `/dev/shm` where `memfd_create` is denied |
//! | `tls` | no | Mutual TLS on TCP connections; see [`Builder::tls`]. It needs a C compiler to build |
//! | `nccl` | no | NVIDIA GPUs, and the module `nccl`. It needs no CUDA to build |
//! | `mpi` | no | The system's MPI, and the module `mpi`. It needs MPI and libclang to build |
//! | `ndarray` | no | The arrays and views of `ndarray` 0.17 as [buffers](Buffer), strided ones too |
//!
//! # Compatibility
//!
//! It needs Linux and Rust 1.95. A program that uses only what is documented here keeps working in
//! every later release. Enums and records marked `non_exhaustive` may grow, and so may the provided
//! methods of traits. The wording of messages may change. All ranks of a job run the same release.

// With no backend that meets through a store, `init` uses little of what it prepares.
#![cfg_attr(not(any(feature = "gloo", feature = "nccl")), allow(dead_code))]

mod backends;
mod builder;
mod driver;
mod elastic;
mod member;
mod settings;
mod start;
mod threads;

pub use backends::{BackendInfo, backends};
pub use builder::Builder;
pub use c10d_core::{
    Buffer, BufferMut, Complex32, Complex64, Device, Element, Error, Field, LabelGuard, Memory,
    ProcessGroup, RankInfo, ReduceOp, Reducible, Result, Scope, SharedBuffer, Source, Stats,
    Status, Tag, Topology, Transfer, TransferError, Transport, Work, bf16, bulk, f16, label,
    with_label,
};
#[cfg(feature = "gloo")]
#[doc(hidden)]
pub use c10d_gloo_like::setup::algorithms;
pub use elastic::Elastic;
pub use threads::{run_on_threads, try_run_on_threads};

/// The key-value stores through which ranks find each other.
pub mod store {
    pub use c10d_store::{
        FileStore, MemoryStore, PrefixStore, Route, Store, TcpStore, TcpStoreOptions,
        TcpStoreServer,
    };
}

/// Device memory for the `nccl` backend.
///
/// ```no_run
/// use c10d::nccl::{cudarc::driver::CudaContext, device};
///
/// let pg = c10d::builder().backend("nccl").init()?;
/// let ordinal = pg.topology().ranks()[pg.rank()].devices[0].ordinal;
/// let stream = CudaContext::new(ordinal)?.default_stream();
/// let mut grads = stream.clone_htod(&[1f32; 1024])?;
/// pg.all_reduce(&mut device(&mut grads), c10d::ReduceOp::Sum)?; // queued on the stream
/// pg.synchronize()?; // now it is certain
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "nccl")]
pub mod nccl {
    pub use c10d_nccl::{
        DeviceMut, DeviceRef, RawDevice, Slice, SliceMut, cudarc, device, device_ref,
    };
}

/// Groups on an application's own MPI communicators.
#[cfg(feature = "mpi")]
pub mod mpi {
    /// The version of the `mpi` crate that [`wrap`] works with.
    pub use c10d_mpi::rsmpi;

    use crate::{Builder, ProcessGroup, Result, backends};

    /// Makes a group of a communicator's ranks, all of which call this. The group has a copy of
    /// the communicator, and the builder's other settings. MPI keeps that copy until it is
    /// finalised, so wrap a communicator once, and not in a loop.
    ///
    /// ```no_run
    /// use c10d::mpi::rsmpi::{self, Threading};
    ///
    /// let (universe, _) = rsmpi::initialize_with_threading(Threading::Multiple).unwrap();
    /// let pg = c10d::mpi::wrap(c10d::builder(), &universe.world())?;
    /// pg.barrier()?;
    /// pg.close()?; // before `universe` finalises MPI
    /// # Ok::<(), c10d::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Builder::init`], and [`InvalidArgument`](crate::Error::InvalidArgument) for an
    /// intercommunicator.
    pub fn wrap(
        builder: Builder,
        communicator: &impl rsmpi::topology::Communicator,
    ) -> Result<ProcessGroup> {
        crate::backends::check_can_init()?;
        let settings = builder.backend("mpi").resolve(false)?;
        backends::mpi::init(settings, Some(communicator))
    }
}

/// Joins the job that the launcher's environment describes. With no launcher, it makes a group of
/// one. It is short for `builder().init()`.
///
/// ```
/// # #[cfg(feature = "gloo")] {
/// let pg = c10d::init()?;
/// assert!(pg.rank() < pg.world_size());
/// # }
/// # Ok::<(), c10d::Error>(())
/// ```
///
/// # Errors
///
/// See [`Builder::init`].
pub fn init() -> Result<ProcessGroup> {
    builder().init()
}

/// Starts to describe a group. What is not set comes from the environment, or else is the default.
///
/// ```
/// # #[cfg(feature = "gloo")] {
/// let pg = c10d::builder()
///     .backend("gloo")
///     .init_method("env://")
///     .job_id("sweep-7")
///     .timeout(std::time::Duration::from_secs(60))
///     .transport(c10d::Transport::Tcp)
///     .socket_ifname("lo")
///     .sockets(4)
///     .threads(2)
///     .host_id("rack-1")
///     .algorithm("all_reduce=direct")
///     .reproducible(true)
///     .checked(true)
///     .trace_dir(std::env::temp_dir())
///     .secret("a long random value")
///     .device(0)
///     .nccl_library("libnccl.so.2")
///     .object_limit(1 << 20)
///     .stack_size(8 << 20)
///     .min_world_size(1)
///     .init()?;
/// assert_eq!(pg.timeout().as_secs(), 60);
/// # }
/// # Ok::<(), c10d::Error>(())
/// ```
pub fn builder() -> Builder {
    Builder::default()
}
