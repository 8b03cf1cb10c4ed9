//! Describing a group in code.

mod resolve;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::{Error, ProcessGroup, Result, Store, Transport};
use c10d_sys::tls;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "mpi")]
use crate::backends;
use crate::elastic::Elastic;
use crate::member;
use crate::settings::{Redacted, Settings};

/// The settings of a group. Each wins over the environment variable named beside it. A bad
/// one is reported by [`init`](Self::init), and [`builder`](crate::builder()) shows them all in use.
///
/// There is no global group: a process may hold many, and its threads may be the ranks of one.
///
/// ```
/// # #[cfg(feature = "gloo")] {
/// use c10d::{ReduceOp, store::MemoryStore};
///
/// let store = MemoryStore::new();
/// std::thread::scope(|scope| {
///     for rank in 0..3 {
///         let builder = c10d::builder().store(store.clone()).rank(rank).world_size(3);
///         scope.spawn(move || {
///             let mut sum = [rank as u64];
///             builder.init().unwrap().all_reduce(&mut sum, ReduceOp::Sum).unwrap();
///             assert_eq!(sum, [3]);
///         });
///     }
/// });
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    backend: Option<String>,
    init_method: Option<String>,
    store: Option<Arc<dyn Store>>,
    rank: Option<usize>,
    world_size: Option<usize>,
    job_id: Option<String>,
    timeout: Option<Duration>,
    transport: Option<Transport>,
    socket_ifname: Option<String>,
    sockets: Option<usize>,
    threads: Option<usize>,
    host_id: Option<String>,
    algorithm: Option<String>,
    reproducible: Option<bool>,
    checked: Option<bool>,
    trace_dir: Option<PathBuf>,
    warn_after: Option<Duration>,
    secret: Option<Redacted>,
    tls: Option<tls::Files>,
    device: Option<usize>,
    nccl_library: Option<PathBuf>,
    #[cfg(feature = "nccl")]
    gpu: Option<Arc<dyn c10d_nccl::gpu::Gpu>>,
    object_limit: Option<usize>,
    stack_size: Option<usize>,
    min_world_size: Option<usize>,
}

impl Builder {
    /// The backend's name (`C10D_BACKEND`). It is `gloo`, the CPU backend, by default; or `nccl` or
    /// `mpi`, which need their cargo features.
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    /// Where the ranks meet (`C10D_INIT_METHOD`): `tcp://host:port`, `file://path`, or the default
    /// `env://`, which follows the launcher. Rank 0 serves a TCP store unless the launcher does.
    pub fn init_method(self, url: impl Into<String>) -> Self {
        Self { init_method: Some(url.into()), ..self }
    }

    /// A store to meet through, instead of an init method. Jobs that start at the same time need
    /// separate stores, or separate [prefixes](crate::store::PrefixStore).
    pub fn store(self, store: impl Store + 'static) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// This process's rank (`RANK`, or the variable of `mpirun` or `srun`).
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of ranks (`WORLD_SIZE`), at most 65,536.
    pub fn world_size(self, world_size: usize) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// A name that all ranks of this job have, and no other job (`C10D_JOB_ID`). The default is the
    /// launcher's. It keeps jobs apart that are given the same init method.
    pub fn job_id(self, id: impl Into<String>) -> Self {
        Self { job_id: Some(id.into()), ..self }
    }

    /// The deadline of `init` and of each call (`C10D_TIMEOUT`). The default is 10 minutes, and
    /// [`Duration::MAX`] is none.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How the CPU backend moves bytes (`C10D_TRANSPORT`).
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// The network interface on which other hosts reach this rank (`C10D_SOCKET_IFNAME`, or
    /// `GLOO_SOCKET_IFNAME`). The default is the one that leads to the store. Of a comma-separated
    /// list, the rank uses the first that has an address, and one more for each further
    /// [socket](Self::sockets).
    pub fn socket_ifname(self, name: impl Into<String>) -> Self {
        Self { socket_ifname: Some(name.into()), ..self }
    }

    /// How many TCP connections the CPU backend opens to each peer, from 1 to 64 (`C10D_SOCKETS`).
    /// More than the default of one help where the network caps each flow, as clouds do.
    pub fn sockets(self, count: usize) -> Self {
        Self { sockets: Some(count), ..self }
    }

    /// How many threads of each rank copy and reduce in a large call over shared memory, from 1 to 64
    /// (`C10D_THREADS`). It must be the same on all ranks, and changes no bit of a result.
    ///
    /// More than the default of one help where each rank has several CPUs to itself. The threads
    /// start in [`init`](Self::init), and may use the CPUs of the thread that calls it.
    pub fn threads(self, count: usize) -> Self {
        Self { threads: Some(count), ..self }
    }

    /// Makes the ranks with this id, and no others, count as one host (`C10D_HOST_ID`).
    pub fn host_id(self, id: impl Into<String>) -> Self {
        Self { host_id: Some(id.into()), ..self }
    }

    /// Forces algorithms by name, as in `all_reduce=ring,broadcast=tree` (`C10D_ALGORITHM`).
    pub fn algorithm(self, list: impl Into<String>) -> Self {
        Self { algorithm: Some(list.into()), ..self }
    }

    /// Makes every reduction equal the fold in rank order, whatever the length, transport or
    /// layout (`C10D_REPRODUCIBLE`).
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible: Some(reproducible), ..self }
    }

    /// Makes all ranks meet and compare their arguments before each collective
    /// (`C10D_DEBUG=detail`, or `TORCH_DISTRIBUTED_DEBUG=DETAIL`).
    pub fn checked(self, checked: bool) -> Self {
        Self { checked: Some(checked), ..self }
    }

    /// How long a call waits before one rank says on standard error whom the job is waiting for
    /// (`C10D_WARN_AFTER`). The default is a minute, and [`Duration::MAX`] is never.
    pub fn warn_after(self, time: Duration) -> Self {
        Self { warn_after: Some(time), ..self }
    }

    /// Where the rank writes its flight record when a group fails, or when `c10d run` ends the job
    /// (`C10D_TRACE_DIR`).
    pub fn trace_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { trace_dir: Some(directory.into()), ..self }
    }

    /// A key that every connection must prove it knows (`C10D_SECRET`). It encrypts nothing;
    /// [`tls`](Self::tls) does.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Some(Redacted(secret.as_ref().to_vec())), ..self }
    }

    /// Mutual TLS on the store's, the control plane's and the CPU backend's TCP connections, with the
    /// PEM files of the authority, and of this rank's certificate and key (`C10D_TLS_CA`,
    /// `C10D_TLS_CERT` and `C10D_TLS_KEY`). It needs the cargo feature `tls`.
    ///
    /// Any certificate of the authority is accepted, whatever its names, so use a dedicated one.
    ///
    /// ```no_run
    /// let pg = c10d::builder().tls("ca.pem", "rank.pem", "rank.key").init()?;
    /// # Ok::<(), c10d::Error>(())
    /// ```
    pub fn tls(
        self,
        authority: impl Into<PathBuf>,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        let files = tls::Files {
            authority: authority.into(),
            certificate: certificate.into(),
            key: key.into(),
        };
        Self { tls: Some(files), ..self }
    }

    /// The ordinal of the GPU that the `nccl` backend drives. The default is the local rank, or 0
    /// for a rank that sees only one. Other backends ignore it.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: Some(ordinal), ..self }
    }

    /// The NCCL library to load (`C10D_NCCL_LIBRARY`). The default is `libnccl.so.2`, wherever the
    /// system's loader finds it.
    pub fn nccl_library(self, path: impl Into<PathBuf>) -> Self {
        Self { nccl_library: Some(path.into()), ..self }
    }

    /// Takes the place of CUDA and NCCL. No release has an implementation to pass here.
    #[cfg(feature = "nccl")]
    #[doc(hidden)]
    pub fn gpu(self, gpu: Arc<dyn c10d_nccl::gpu::Gpu>) -> Self {
        Self { gpu: Some(gpu), ..self }
    }

    /// The largest serialised object that this rank sends or accepts. The default is 1 GiB.
    pub fn object_limit(self, bytes: usize) -> Self {
        Self { object_limit: Some(bytes), ..self }
    }

    /// The stack size of the library's threads, on one of which queued closures run. The default
    /// is 2 MiB, and the least 256 KiB.
    pub fn stack_size(self, bytes: usize) -> Self {
        Self { stack_size: Some(bytes), ..self }
    }

    /// The fewest ranks with which an [`elastic`](Self::elastic) job takes a step. The default is 1,
    /// and it must be the same on all ranks.
    ///
    /// While it is above half of the group, only a majority of the members goes on without any that
    /// may be alive, in [`shrink`](ProcessGroup::shrink) too. Such a majority needs no store, so the
    /// job then outlives the silence of any one host.
    pub fn min_world_size(self, ranks: usize) -> Self {
        Self { min_world_size: Some(ranks), ..self }
    }

    /// Meets the other ranks, and returns the group of all of them.
    ///
    /// # Errors
    ///
    /// [`Config`](Error::Config) for a bad setting, or one on which ranks disagree.
    /// [`Unavailable`](Error::Unavailable) if the backend is not compiled in or lacks its
    /// library or device, or the store cannot be reached.
    /// [`Timeout`](Error::Timeout), naming the ranks that did not come.
    pub fn init(self) -> Result<ProcessGroup> {
        if self.is_newcomer()? {
            return Err(Error::config(
                "init: C10D_JOIN is set, so the job is running already; call `elastic` or `join` instead",
            ));
        }
        let settings = self.resolve(false)?;
        #[cfg(feature = "mpi")]
        if settings.backend == "mpi" {
            backends::check_can_init()?;
            return backends::mpi::init(settings, None);
        }
        member::found(settings)
    }

    /// Waits until the members of a running job [`admit`](ProcessGroup::admit) this process, and returns
    /// their new group. It needs the job's store and settings, but no rank and no world size.
    ///
    /// If the job's TCP store is lost, give it the same port on any member's host.
    ///
    /// ```no_run
    /// let pg = c10d::builder().init_method("tcp://node-3:29500").join()?;
    /// let step: u64 = pg.broadcast_object(None, 0)?;
    /// # Ok::<(), c10d::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Config`] with the reason if the job turns it away, as for another release, secret or
    /// setting. [`Error::Excluded`] if the job has finished. [`Error::Timeout`] if it is not in by the
    /// deadline. [`Error::Unsupported`] on MPI; and those of [`init`](Self::init).
    pub fn join(self) -> Result<ProcessGroup> {
        member::join(self.resolve(true)?, |_, _| Ok(()))
    }

    /// Starts a job that heals, with a `state` that is the same on all ranks. [`Elastic`] has an example.
    ///
    /// With `C10D_JOIN=1` it joins such a job instead, and the job's state takes the place of this one.
    /// The state travels like [any object](ProcessGroup::broadcast_object).
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the state cannot be serialised, or is over the
    /// [`object_limit`](Self::object_limit). [`Error::InvalidData`] if the job's state is not an `S`;
    /// and those of [`init`](Self::init) or [`join`](Self::join).
    pub fn elastic<S: Serialize + DeserializeOwned>(self, state: S) -> Result<Elastic<S>> {
        let is_newcomer = self.is_newcomer()?;
        let settings = Settings { is_elastic: true, ..self.resolve(is_newcomer)? };
        Elastic::start(settings, is_newcomer, state)
    }
}
