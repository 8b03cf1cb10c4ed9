//! Getting failures into the flight record: once however many groups fail together, and never on
//! the control thread.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::{io, iter, mem};

use c10d_sys::process;
use parking_lot::Mutex;

use crate::backend::{Control, GroupState};
use crate::failure::Cause;
use crate::log::Recorder;
use crate::log::record::FlightRecord;

#[doc(hidden)]
#[derive(Debug)]
pub struct Scribe {
    pub(super) recorder: Recorder,
    control: Arc<dyn Control>,
    stack_size: usize,
    /// Held from finding the new failures until they are on disk.
    recording: Mutex<()>,
    /// Whether a thread has been started that has yet to look for failures.
    is_thread_due: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
    seal: Mutex<Seal>,
}

/// Once the job is cancelled, the failures that follow must not replace the record of how it stood.
#[derive(Debug)]
enum Seal {
    Open,
    Unwritten(Box<FlightRecord>),
    Written,
}

fn is_unrecorded(group: &GroupState) -> bool {
    group.failure().is_some_and(|cause| *cause != Cause::Closed)
        && !group.is_recorded.load(Ordering::Acquire)
}

impl Scribe {
    pub(super) fn new(
        recorder: Recorder,
        control: Arc<dyn Control>,
        stack_size: usize,
    ) -> Arc<Self> {
        Arc::new(Self {
            recorder,
            control,
            stack_size,
            recording: Mutex::default(),
            is_thread_due: AtomicBool::new(false),
            threads: Mutex::default(),
            seal: Mutex::new(Seal::Open),
        })
    }

    pub fn has_directory(&self) -> bool {
        self.recorder.directory().is_some()
    }

    /// Has the record written when `group` fails, even if this rank is in no call then.
    pub(super) fn watch(self: &Arc<Self>, group: &Arc<GroupState>) {
        if self.has_directory() {
            let scribe = self.clone();
            let failed = Arc::downgrade(group);
            group.on_failure(move || {
                if failed.upgrade().is_some_and(|group| is_unrecorded(&group)) {
                    scribe.record_in_background();
                }
            });
        }
    }

    fn record_in_background(self: Arc<Self>) {
        if self.is_thread_due.swap(true, Ordering::AcqRel) {
            return;
        }
        let has_started = self.spawn(|scribe| {
            scribe.is_thread_due.swap(false, Ordering::AcqRel);
            scribe.record_all();
        });
        // Otherwise the next call on the group writes the record.
        if !has_started {
            self.is_thread_due.store(false, Ordering::Release);
        }
    }

    /// Runs `work` on a new thread that holds `recording`, and tells whether there was one to be had.
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> bool {
        let scribe = self.clone();
        let spawned = process::spawn("c10d-recorder", self.stack_size, move || {
            let _recording = scribe.recording.lock();
            work(&scribe);
        });
        let mut threads = self.threads.lock();
        threads.retain(|thread| !thread.is_finished());
        spawned.map(|thread| threads.push(thread)).is_ok()
    }

    /// This rank's record as it is now. It waits for no file, so the control thread may call it.
    pub fn snapshot(&self) -> FlightRecord {
        let groups = self.control.groups();
        let unrecorded = groups.iter().filter(|group| is_unrecorded(group));
        self.recorder.snapshot(unrecorded.filter_map(|it| Some((&it.identity, it.failure()?))))
    }

    /// Takes the record as it is now, unless it is sealed already, for the last that is written unasked.
    /// `written` is dropped once it is on disk. This does not block.
    pub fn seal(self: &Arc<Self>, written: impl Send + 'static) {
        if !self.has_directory() {
            return;
        }
        if let seal @ Seal::Open = &mut *self.seal.lock() {
            *seal = Seal::Unwritten(self.snapshot().into());
        }
        self.spawn(|scribe| {
            scribe.record_all();
            drop(written);
        });
    }

    /// Returns once the failure of `group`, if it has one, is on record.
    pub(super) fn record(&self, group: &GroupState) {
        if is_unrecorded(group) {
            let _recording = self.recording.lock();
            self.record_all();
        }
    }

    fn record_all(&self) {
        let mut failed = self.control.groups();
        failed.retain(|group| is_unrecorded(group));
        for (group, cause) in failed.iter().filter_map(|it| Some((&it.identity, it.failure()?))) {
            self.recorder.note_failure(group, cause);
        }
        if let Some(directory) = self.recorder.directory()
            && let Some(record) = self.due(!failed.is_empty())
            && let Err(error) = record.save(directory)
        {
            tracing::warn!("cannot write the flight record to {}: {error}", directory.display());
        }
        for group in failed {
            group.is_recorded.store(true, Ordering::Release);
        }
    }

    /// The record that is to be written now, if any.
    fn due(&self, has_new_failures: bool) -> Option<FlightRecord> {
        let mut seal = self.seal.lock();
        if let Seal::Open = *seal {
            return has_new_failures.then(|| self.recorder.snapshot(iter::empty()));
        }
        match mem::replace(&mut *seal, Seal::Written) {
            Seal::Unwritten(record) => Some(*record),
            _ => None,
        }
    }

    pub(super) fn write(&self, directory: &Path) -> io::Result<PathBuf> {
        let _recording = self.recording.lock();
        self.record_all();
        self.snapshot().save(directory)
    }

    /// Waits for the threads that are writing.
    pub(super) fn finish(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(process::join);
    }
}
