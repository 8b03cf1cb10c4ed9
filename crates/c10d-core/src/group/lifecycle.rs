//! How a group begins and ends.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use c10d_sys::process;
use c10d_sys::process::{Exit, ForkEpoch};
use parking_lot::Mutex;

use super::sequencer::Sequencer;
use super::{Group, Origin, ProcessGroup};
use crate::backend::{Backend, Control, DIAGNOSIS_LIMIT, Deadline, GroupState};
use crate::call::Op;
use crate::failure::{Cause, Departure, Suspicion};
use crate::log::Recorder;
use crate::{Error, Result, Store, Topology};

/// How long a drop or an exit waits for work that nobody else is waiting for.
const LINGER: Duration = Duration::from_secs(5);
/// The longest reason for an abort that is sent to the other ranks, in characters.
const REASON_LIMIT: usize = 4096;

/// What a group shares with the groups formed from it.
#[doc(hidden)]
#[derive(Debug)]
pub struct Job {
    pub control: Arc<dyn Control>,
    /// A part of the store that only this job uses.
    pub store: Arc<dyn Store>,
    pub recorder: Arc<Recorder>,
    pub object_limit: usize,
    pub stack_size: usize,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.control.shutdown();
    }
}

/// Closes the group when the last `ProcessGroup` or `Work` is gone.
pub(super) struct Handle(pub(super) Arc<Group>);

impl Drop for Handle {
    fn drop(&mut self) {
        let group = &self.0;
        if group.fork_epoch.is_inherited() {
            // The sockets and shared memory still belong to the parent. Leak the group, because
            // freeing it would tell the peers that the parent has left.
            mem::forget(group.clone());
            return;
        }
        if thread::panicking() {
            group.declare_failure(Cause::Lost {
                rank: group.state.rank(),
                how: Departure::Panicked,
            });
        }
        group.shut_down(LINGER);
    }
}

impl Exit for Group {
    fn drain(&self, since: Instant) {
        self.sequencer.drain(LINGER.saturating_sub(since.elapsed()));
    }

    fn exit(&self) {
        self.shut_down(LINGER);
    }
}

impl Group {
    /// Fails the group on every rank, unless it has failed already.
    pub(super) fn declare_failure(&self, cause: Cause) {
        if self.state.failure().is_none() {
            self.state.control.investigate(
                self.state.clone(),
                Op::Abort.into(),
                Suspicion::Certain(cause.clone()),
            );
            self.state.await_failure(DIAGNOSIS_LIMIT);
            self.state.poison(cause);
        }
        self.recorder.note_failure(&self.state.identity, self.state.failure());
    }

    pub(super) fn abort(&self, reason: impl fmt::Display) {
        let reason = reason.to_string().chars().take(REASON_LIMIT).collect();
        self.declare_failure(Cause::Aborted { rank: self.state.rank(), reason });
    }

    pub(super) fn job(&self, op: Op) -> Result<Arc<Job>> {
        self.job.lock().clone().ok_or_else(|| Cause::Closed.to_error(&self.site(op), &[]))
    }

    fn shut_down(&self, linger: Duration) {
        let closing = self.closing.lock();
        let Some(job) = self.job.lock().take() else { return };
        self.backend.flush(linger);
        self.state.poison(Cause::Closed);
        job.control.unregister(&self.state);
        self.backend.close();
        drop(job);
        process::forget_at_exit(self);
        // Unlock before joining the worker. It may be dropping the last handle, and so be waiting
        // for this lock.
        drop(closing);
        self.sequencer.close();
    }
}

impl ProcessGroup {
    /// Makes the first group of a job, and connects to the other ranks.
    #[doc(hidden)]
    pub fn start(
        job: Job,
        state: Arc<GroupState>,
        backend: Box<dyn Backend>,
        topology: Topology,
        timeout: Duration,
    ) -> Result<Self> {
        let world = Self::assemble(Arc::new(job), state, backend, topology, timeout, None);
        world.connect(Op::Init, None)?;
        Ok(world)
    }

    pub(super) fn assemble(
        job: Arc<Job>,
        state: Arc<GroupState>,
        backend: Box<dyn Backend>,
        topology: Topology,
        timeout: Duration,
        origin: Option<Origin>,
    ) -> Self {
        let sequencer = Arc::<Sequencer>::default();
        state.on_failure({
            let sequencer = sequencer.clone();
            move || sequencer.interrupt()
        });
        // This writes the flight record even if the rank is in no call when the group fails.
        let recorder = job.recorder.clone();
        let weak = Arc::downgrade(&state);
        state.on_failure(move || {
            if let Some(state) = weak.upgrade() {
                recorder.note_failure(&state.identity, state.failure());
            }
        });
        let group = Arc::new(Group {
            state,
            capabilities: backend.capabilities(),
            backend,
            topology,
            sequencer,
            recorder: job.recorder.clone(),
            object_limit: job.object_limit,
            stack_size: job.stack_size,
            fork_epoch: ForkEpoch::now(),
            job: Mutex::new(Some(job)),
            closing: Mutex::default(),
            reported: false.into(),
            formed: Mutex::default(),
            objects_sent: 0.into(),
            shrunk: false.into(),
            origin,
        });
        process::run_at_exit(group.clone());
        Self { handle: Arc::new(Handle(group)), timeout }
    }

    /// Connects to the other members. If `parent` fails meanwhile, this returns the parent's error.
    pub(super) fn connect(&self, op: Op, parent: Option<&Group>) -> Result<()> {
        let group = self.group();
        let mut deadline = Deadline::new(op.into(), self.timeout)
            .forming_from(parent.map(|parent| parent.state.clone()));
        let Err(fault) = group.backend.connect(&mut deadline) else {
            deadline.end(&group.state);
            return Ok(());
        };
        if let Some(parent) = parent {
            parent.check_usable(op)?;
        }
        Err(group.fail(op.into(), fault))
    }

    /// Fails every pending and later call on this group, on every rank, with [`Error::Aborted`].
    ///
    /// Other groups of the job go on. If the group has failed already, its first cause stays.
    ///
    /// ```
    /// # use c10d::Error;
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() == 1 {
    ///     pg.abort("the loss is NaN");
    /// }
    /// assert!(matches!(pg.barrier(), Err(Error::Aborted { rank: 1, .. })));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn abort(&self, reason: impl fmt::Display) {
        if !self.group().fork_epoch.is_inherited() {
            self.group().abort(reason);
        }
    }

    /// Waits for everything that was queued so far, device work included.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let work = pg.enqueue(|pg| pg.barrier());
    /// pg.synchronize()?;
    /// assert!(work.is_completed());
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The group's failure, if it has failed.
    pub fn synchronize(&self) -> Result<()> {
        let group = self.group();
        let op = Op::Synchronize;
        group.check_process(op)?;
        let _turn = group.sequencer.turn();
        // Wait even if the group has failed, so that the device has let go of all buffers when this
        // returns.
        let waited = group.backend.synchronize(&mut Deadline::new(op.into(), self.timeout));
        waited.map_err(|fault| group.fail(op.into(), fault))?;
        group.check_usable(op)
    }

    /// Waits for queued work and posted sends, then frees the group, for all its handles.
    ///
    /// It does not wait for the other ranks to close. Receives that are still posted fail with
    /// [`Error::Closed`]. Dropping the last handle, or exiting, does the same quietly. A queued
    /// closure holds a handle until it has run. Sends and device work then get five seconds, and at
    /// an exit so do the closures.
    ///
    /// ```
    /// let pg = c10d::init()?;
    /// let other = pg.clone();
    /// pg.close()?;
    /// assert!(matches!(other.barrier(), Err(c10d::Error::Closed { .. })));
    /// # Ok::<(), c10d::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// A failure of the group that no call has returned yet.
    pub fn close(self) -> Result<()> {
        let group = self.group();
        group.check_process(Op::Close)?;
        let was_reported = group.reported.load(Ordering::Relaxed);
        let outcome = self.synchronize().and_then(|()| {
            group.backend.flush(Duration::MAX);
            // A rank that only sent in its last calls has not seen its peers' stamps.
            group.state.control.audit(group.state.clone());
            group.check_usable(Op::Close)
        });
        group.shut_down(LINGER);
        if was_reported || matches!(outcome, Err(Error::Closed { .. })) { Ok(()) } else { outcome }
    }

    /// Writes this rank's flight record, and returns the file's path.
    ///
    /// The record holds the last 2,000 calls on this group and its relatives. It goes into
    /// `directory`, or with `None` into the one set by `C10D_TRACE_DIR`.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let path = pg.write_trace(Some(&std::env::temp_dir()))?;
    /// assert!(path.is_file());
    /// # std::fs::remove_file(path).unwrap();
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if there is no directory, and [`Error::Io`] if it cannot be written to.
    pub fn write_trace(&self, directory: Option<&Path>) -> Result<PathBuf> {
        let group = self.group();
        group.check_process(Op::WriteTrace)?;
        let directory = directory.or(group.recorder.directory());
        let directory = directory.ok_or_else(|| {
            Error::config("write_trace needs a directory: pass one, or set C10D_TRACE_DIR")
        })?;
        let context = format!("cannot write the flight record to {}", directory.display());
        group.recorder.write(directory).map_err(|error| Error::io(context, error))
    }
}
