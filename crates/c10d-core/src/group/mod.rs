//! `ProcessGroup`: the handle, and what all handles on a group share.

mod blocking;
mod checks;
mod claim;
mod collectives;
mod courier;
mod growth;
mod lifecycle;
mod objects;
mod pickup;
mod pieces;
mod point_to_point;
mod posted;
mod posted_objects;
mod probing;
mod queue;
mod scribe;
mod sequencer;
mod shrink;
mod spans;
mod subgroups;
mod succession;
mod work;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use c10d_sys::process::ForkEpoch;
use parking_lot::Mutex;

pub use self::growth::{Charter, Membership};
pub use self::lifecycle::Job;
pub use self::point_to_point::Transfer;
pub use self::queue::Scope;
pub use self::scribe::Scribe;
use self::sequencer::Sequencer;
use self::subgroups::Origin;
use self::succession::Succession;
pub use self::work::Work;
#[cfg(doc)]
use crate::Error;
use crate::backend::{Backend, Capabilities, GroupState};
use crate::call::{Op, digest};
use crate::{Result, Stats, Topology};

/// A set of ranks that make collective calls together and send each other messages.
///
/// `c10d::init()` gives the group of all ranks, and each learns its place from [`rank`](Self::rank) and
/// [`world_size`](Self::world_size).
///
/// | To | Call |
/// |---|---|
/// | Combine numbers | [`all_reduce`](Self::all_reduce), [`all_reduce_value`](Self::all_reduce_value), [`reduce`](Self::reduce), [`reduce_scatter`](Self::reduce_scatter), [`scan`](Self::scan), [`all_reduce_with`](Self::all_reduce_with) |
/// | Share buffers | [`broadcast`](Self::broadcast), [`all_gather`](Self::all_gather), [`all_gather_vec`](Self::all_gather_vec), [`gather`](Self::gather), [`scatter`](Self::scatter), [`all_to_all`](Self::all_to_all) |
/// | Share serde values | [`broadcast_object`](Self::broadcast_object), [`all_gather_object`](Self::all_gather_object), [`send_object`](Self::send_object) |
/// | Talk to one rank | [`send`](Self::send), [`recv`](Self::recv), [`recv_vec`](Self::recv_vec), [`send_recv`](Self::send_recv), [`probe`](Self::probe) |
/// | Compute or `.await` meanwhile | [`enqueue`](Self::enqueue), [`isend`](Self::isend), [`irecv`](Self::irecv), [`irecv_object`](Self::irecv_object) |
/// | Make other groups | [`split`](Self::split), [`new_group`](Self::new_group), [`shrink`](Self::shrink) |
/// | Wait, and end | [`barrier`](Self::barrier), [`close`](Self::close), [`abort`](Self::abort) |
///
/// The handle is cheap to clone and can be shared between threads. Every rank must make the same
/// collective calls in the same order; calls on one group run in the order of their submission.
/// Point-to-point calls stand outside that order. Counts are in elements.
///
/// In the examples, `pg` is each of the three ranks of `c10d::run_on_threads(3, |pg| ...)`.
///
/// # Errors
///
/// Any call that communicates may fail with [`Error::Mismatch`], [`Error::PeerLost`],
/// [`Error::Timeout`] or [`Error::Aborted`]. These poison the group on every rank: later calls fail
/// at once with the same cause, and what the call's `&mut` buffers hold is unspecified.
/// [`shrink`](Self::shrink) forms a new group of the survivors. A rank to which the operating
/// system refuses something gets [`Error::Io`], and aborts the group.
///
/// [`Error::InvalidArgument`] and [`Error::Unsupported`], for what the backend lacks, come before
/// anything is sent, and leave the group usable. It also stays usable after [`Error::InvalidData`],
/// for received bytes that are no value of a type such as `char`. After [`close`](Self::close), and
/// in a forked child, every call fails with [`Error::Closed`].
#[derive(Clone)]
pub struct ProcessGroup {
    handle: Arc<lifecycle::Handle>,
    timeout: Duration,
    call_name: Option<CallName>,
}

/// What [`ProcessGroup::named`] was given, and its digest.
#[derive(Clone)]
struct CallName(Arc<str>, u64);

/// What all handles on a group share.
struct Group {
    state: Arc<GroupState>,
    backend: Box<dyn Backend>,
    capabilities: Capabilities,
    topology: Topology,
    sequencer: Arc<Sequencer>,
    scribe: Arc<Scribe>,
    /// The deadline of the handle that the group was formed with.
    timeout: Duration,
    min_world_size: usize,
    object_limit: usize,
    stack_size: usize,
    fork_epoch: ForkEpoch,
    /// `None` once closed. The job ends with the last of its groups.
    job: Mutex<Option<Arc<Job>>>,
    /// Held for the length of a shutdown, so that a second one waits for the first.
    closing: Mutex<()>,
    /// Whether a call has returned the group's failure.
    reported: AtomicBool,
    /// How often `new_group` was called with each list of ranks, by the list's digest.
    formed: Mutex<HashMap<u64, u64>>,
    objects_sent: AtomicU32,
    /// Each member's number in the job.
    numbers: Vec<usize>,
    succession: Succession,
    origin: Option<Origin>,
}

impl ProcessGroup {
    /// This process's rank in the group, from 0.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.all_gather_object(&pg.rank())?, [0, 1, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn rank(&self) -> usize {
        self.group().state.rank()
    }

    /// The number of ranks in the group.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.world_size(), 3);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn world_size(&self) -> usize {
        self.group().state.size()
    }

    /// This rank's index among the group's ranks on its host.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.local_rank(), pg.rank()); // on one host
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn local_rank(&self) -> usize {
        self.topology().ranks()[self.rank()].local_rank
    }

    /// The hosts and devices of the group's ranks.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let host = pg.topology().ranks()[pg.rank()].host;
    /// let neighbours = pg.split(Some(host as u32), 0)?.unwrap();
    /// assert_eq!(neighbours.topology().host_count(), 1);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn topology(&self) -> &Topology {
        &self.group().topology
    }

    /// The name under which the group appears in errors and flight records.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.name(), "world");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn name(&self) -> &str {
        &self.group().state.identity.name
    }

    /// The name of the backend that runs the group.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.backend(), "gloo");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn backend(&self) -> &'static str {
        self.group().capabilities.name
    }

    /// What carries the bytes to `rank`, for people to read.
    #[doc(hidden)]
    pub fn transport_to(&self, rank: usize) -> &'static str {
        self.group().backend.transport_to(rank)
    }

    /// The number of the last collective that succeeded on this rank, or 0.
    ///
    /// Collectives are numbered from 1, alike on every rank. An object collective takes two
    /// numbers.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// pg.barrier()?;
    /// pg.all_gather_object(&())?;
    /// assert_eq!(pg.last_completed_call(), 3);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn last_completed_call(&self) -> u64 {
        self.group().state.log.completed()
    }

    /// This rank's calls on the group so far, their bytes, and the time that it has waited in them.
    ///
    /// The rank that waits least is the one that the others wait for. In a forked child all are zero.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// pg.all_reduce(&mut [1f32; 256], c10d::ReduceOp::Sum)?;
    /// let stats = pg.stats();
    /// assert_eq!((stats.calls, stats.bytes), (1, 1024));
    /// println!("rank {} has waited {:?}", pg.rank(), stats.waited);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn stats(&self) -> Stats {
        // In a forked child, a thread that is gone may hold the log's lock.
        let group = self.group();
        if group.fork_epoch.is_inherited() { Stats::default() } else { group.state.stats() }
    }

    /// The deadline of each call on this handle.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.split(Some(0), 0)?.unwrap().timeout(), pg.timeout());
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A handle on the same group with another deadline, counted from when each call starts to
    /// run. With [`Duration::MAX`] there is none, and deaths are still noticed.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// // While rank 0 writes a checkpoint, say.
    /// let patient = pg.with_timeout(std::time::Duration::from_secs(3600));
    /// patient.barrier()?;
    /// assert_eq!(patient.timeout().as_secs(), 3600);
    /// # Ok(()) }).unwrap();
    /// ```
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// A handle on the same group whose collectives carry a name, on which the ranks must agree.
    ///
    /// Calls of the same shape look alike. So if two tasks submit theirs in another order on another
    /// rank, their data is mixed. With names that is an [`Error::Mismatch`] instead, wherever any other
    /// difference would be. To let tasks run in any order, give each a [group](Self::split) of its own.
    ///
    /// ```
    /// # use c10d::{Error, Field, ReduceOp};
    /// # c10d::run_on_threads(3, |pg| {
    /// let name = if pg.rank() == 2 { "loss" } else { "accuracy" };
    /// let outcome = pg.named(name).all_reduce(&mut [0.5], ReduceOp::Avg);
    /// assert!(matches!(outcome, Err(Error::Mismatch { rank: 2, field: Field::Name, .. })));
    /// # Ok(()) }).unwrap();
    /// ```
    #[must_use]
    pub fn named(&self, name: &str) -> Self {
        let named = || CallName(name.into(), digest(name.bytes().map(u64::from)));
        Self { call_name: (!name.is_empty()).then(named), ..self.clone() }
    }

    #[inline]
    fn group(&self) -> &Group {
        &self.handle.0
    }

    /// The backend, unless this is a forked child.
    pub(crate) fn live_backend(&self) -> Option<&dyn Backend> {
        (!self.group().fork_epoch.is_inherited()).then_some(&*self.group().backend)
    }

    /// Notes that the caller has been given an error. If the group has failed, its failure then
    /// counts as reported.
    pub(crate) fn note_reported(&self) {
        self.group().reported.fetch_or(self.group().state.failure().is_some(), Ordering::Relaxed);
    }

    /// Fails in a forked child, where a wait could never end.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.group().check_process(Op::Wait)
    }

    /// Fails if the calling thread could wait forever for queued work.
    pub(crate) fn check_can_wait(&self) -> Result<()> {
        let group = self.group();
        let op = Op::Wait;
        group.check_process(op)?;
        if group.sequencer.is_inside() {
            return Err(
                group.invalid(op, "a queued closure cannot wait for work that is queued behind it")
            );
        }
        Ok(())
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessGroup")
            .field("name", &self.name())
            .field("backend", &self.backend())
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .finish_non_exhaustive()
    }
}
