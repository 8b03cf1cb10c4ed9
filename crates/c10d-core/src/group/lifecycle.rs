//! How a group begins and ends.

use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{convert, fmt, mem, thread};

use c10d_sys::process::{Exit, ForkEpoch};
use c10d_sys::{process, wait_notice};
use parking_lot::Mutex;

use super::scribe::Scribe;
use super::sequencer::Sequencer;
use super::work::{Kind, Slot};
use super::{Charter, Group, Origin, ProcessGroup, Succession, Work};
use crate::backend::{Backend, Control, Deadline, GroupState, Intent};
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
    pub(super) control: Arc<dyn Control>,
    pub(super) store: Arc<dyn Store>,
    pub(super) charter: Charter,
    scribe: Arc<Scribe>,
    object_limit: usize,
    stack_size: usize,
    /// Whether a drop has waited in vain for its data to arrive. Later ones then wait only briefly.
    has_given_up: AtomicBool,
}

impl Job {
    /// `store` is a part of the store that only this job uses.
    pub fn new(
        control: Arc<dyn Control>,
        store: Arc<dyn Store>,
        charter: Charter,
        recorder: Recorder,
        object_limit: usize,
        stack_size: usize,
    ) -> Self {
        let scribe = Scribe::new(recorder, control.clone(), stack_size);
        Self {
            control,
            store,
            charter,
            scribe,
            object_limit,
            stack_size,
            has_given_up: false.into(),
        }
    }

    pub fn scribe(&self) -> &Arc<Scribe> {
        &self.scribe
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.control.shutdown();
        self.scribe.finish();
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
        group.shut_down_or_warn();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.scribe.recorder.retire(&self.state.log);
    }
}

impl Exit for Group {
    fn drain(&self, since: Instant) {
        self.sequencer.drain(LINGER.saturating_sub(since.elapsed()));
    }

    fn exit(&self) {
        self.shut_down_or_warn();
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
            self.state.await_verdict();
            self.state.poison(cause);
        }
        self.scribe.record(&self.state);
    }

    pub(super) fn abort(&self, reason: impl fmt::Display) {
        let reason = reason.to_string().chars().take(REASON_LIMIT).collect();
        self.declare_failure(Cause::Aborted { rank: self.state.rank(), reason });
    }

    pub(super) fn job(&self, op: Op) -> Result<Arc<Job>> {
        self.job.lock().clone().ok_or_else(|| Cause::Closed.to_error(&self.site(op), &[]))
    }

    /// Waits until the peers' hosts have what this rank's calls have sent.
    fn deliver(&self, timeout: Duration) -> Result<()> {
        let mut deadline = Deadline::new(Op::Close.into(), timeout);
        let delivered = self.backend.deliver(&mut deadline);
        delivered.map_err(|fault| self.fail(Op::Close.into(), fault))?;
        deadline.end(&self.state, true);
        Ok(())
    }

    fn shut_down_or_warn(&self) {
        if let Err(error) = self.shut_down(self.timeout) {
            wait_notice::warn(&format!(
                "other ranks may not have received all that was sent: {error}"
            ));
        }
    }

    /// Frees the group. It fails if what was sent may not have arrived within `timeout`.
    fn shut_down(&self, timeout: Duration) -> Result<()> {
        let closing = self.closing.lock();
        let Some(job) = self.job.lock().take() else { return Ok(()) };
        drop(self.succession.end());
        self.backend.flush(LINGER);
        let has_given_up = job.has_given_up.load(Ordering::Relaxed);
        let timeout = if has_given_up { timeout.min(LINGER) } else { timeout };
        let delivered = self.state.failure().is_none().then(|| self.deliver(timeout));
        self.state.poison(Cause::Closed);
        self.scribe.record(&self.state);
        job.control.unregister(&self.state);
        self.backend.close();
        let outcome = delivered.map_or(Ok(()), |it| it.and_then(|()| self.backend.linger(timeout)));
        job.has_given_up.fetch_or(matches!(outcome, Err(Error::Timeout { .. })), Ordering::Relaxed);
        drop(job);
        process::forget_at_exit(self);
        // Unlock before joining the worker. It may be dropping the last handle, and so be waiting
        // for this lock.
        drop(closing);
        self.sequencer.close();
        outcome
    }
}

impl ProcessGroup {
    /// Makes the first group of a job, and connects to the other ranks within `connect_limit`. A
    /// group that has failed to connect can still be shrunk.
    #[doc(hidden)]
    pub fn start(
        job: Job,
        state: Arc<GroupState>,
        backend: Box<dyn Backend>,
        topology: Topology,
        timeout: Duration,
        connect_limit: Duration,
    ) -> (Self, Result<()>) {
        let succession = Succession::new(job.charter.arbiter, Some(job.charter.epoch));
        let world =
            Self::assemble(Arc::new(job), state, backend, topology, timeout, None, succession);
        let connected = world.with_timeout(connect_limit).connect(Op::Init, None);
        (world, connected)
    }

    pub(super) fn assemble(
        job: Arc<Job>,
        state: Arc<GroupState>,
        backend: Box<dyn Backend>,
        topology: Topology,
        timeout: Duration,
        origin: Option<Origin>,
        succession: Succession,
    ) -> Self {
        let sequencer = Arc::<Sequencer>::default();
        state.on_failure({
            let sequencer = sequencer.clone();
            move || sequencer.interrupt()
        });
        job.scribe.recorder.open(&state.identity, &state.log);
        job.scribe.watch(&state);
        let numbers =
            state.identity.members.iter().map(|&rank| job.charter.numbers[rank]).collect();
        let group = Arc::new(Group {
            state,
            capabilities: backend.capabilities(),
            backend,
            topology,
            sequencer,
            scribe: job.scribe.clone(),
            timeout,
            min_world_size: job.charter.min_world_size,
            object_limit: job.object_limit,
            stack_size: job.stack_size,
            fork_epoch: ForkEpoch::now(),
            job: Mutex::new(Some(job)),
            closing: Mutex::default(),
            reported: false.into(),
            formed: Mutex::default(),
            objects_sent: 0.into(),
            numbers,
            succession,
            origin,
        });
        process::run_at_exit(group.clone());
        Self { handle: Arc::new(Handle(group)), timeout, call_name: None }
    }

    /// Connects to the other members. If `parent` fails meanwhile, this returns the parent's error.
    pub(super) fn connect(&self, op: Op, parent: Option<&Group>) -> Result<()> {
        let group = self.group();
        let mut deadline = Deadline::new(op.into(), self.timeout)
            .forming_from(parent.map(|parent| parent.state.clone()));
        let Err(fault) = group.backend.connect(&mut deadline) else {
            deadline.end(&group.state, true);
            return Ok(());
        };
        if let Some(Err(error)) = parent.map(|parent| parent.check_usable(op)) {
            // Nobody will use the group, so its drop need not wait for what it has sent.
            group.state.poison(Cause::Closed);
            return Err(error);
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

    /// Waits for queued work and posted sends, and until the peers' hosts have all that was sent.
    /// Then it frees the group, for all its handles.
    ///
    /// It does not wait for the other ranks to close, except that on NCCL a process's last group
    /// waits for the ranks of its host. Receives that are still posted fail with [`Error::Closed`].
    /// Dropping the last handle, or exiting, does the same under the deadline that the group was
    /// formed with, and prints a warning if it gives up. A queued closure holds a handle until it has
    /// run. Unfinished sends and device work then get five seconds, and at an exit so do the closures.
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
    /// [`Error::Timeout`] if the data has not arrived by the deadline, and any other failure of the
    /// group that no call has returned yet.
    pub fn close(self) -> Result<()> {
        let group = self.group();
        group.check_process(Op::Close)?;
        let was_reported = group.reported.load(Ordering::Relaxed);
        let outcome = self.synchronize().and_then(|()| {
            group.backend.flush(Duration::MAX);
            group.deliver(self.timeout)?;
            // A rank that only sent in its last calls has not seen its peers' stamps.
            group.state.control.audit(group.state.clone());
            group.check_usable(Op::Close)
        });
        let outcome = outcome.and(group.shut_down(self.timeout));
        if was_reported || matches!(outcome, Err(Error::Closed { .. })) { Ok(()) } else { outcome }
    }

    /// [`close`](Self::close) on a thread of its own, so that a task can await it.
    ///
    /// ```
    /// # futures_executor::block_on(async {
    /// let pg = c10d::init()?;
    /// pg.close_async().await
    /// # }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails as [`close`](Self::close) does, or with [`Error::Io`] if there is no thread for it.
    pub fn close_async(self) -> Work<()> {
        let (group, slot) = (self.group(), Slot::new());
        let (closing, result) = (self.clone(), slot.clone());
        let close = move || result.fill(panic::catch_unwind(AssertUnwindSafe(|| closing.close())));
        let started = group
            .check_process(Op::Close)
            .and_then(|()| group.vet(Op::Close, || Intent::Closure))
            .and_then(|()| Ok(process::spawn("c10d-close", group.stack_size, close)?));
        if let Err(error) = started {
            slot.fill(Ok(Err(error)));
        }
        Work::new(slot, self, Kind::Queued(convert::identity))
    }

    /// Writes this rank's flight record, and returns the file's path.
    ///
    /// The record holds the last 2,000 calls on this group and its relatives. However old they are,
    /// it also has each open group's last 8 collectives, and up to 2,000 messages under way. It goes
    /// into `directory`, or with `None` into the one set by `C10D_TRACE_DIR`.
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
        let directory = directory.or(group.scribe.recorder.directory());
        let directory = directory.ok_or_else(|| {
            Error::config("write_trace needs a directory: pass one, or set C10D_TRACE_DIR")
        })?;
        let context = format!("cannot write the flight record to {}", directory.display());
        group.scribe.write(directory).map_err(|error| Error::io(context, error))
    }
}
