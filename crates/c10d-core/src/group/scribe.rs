//! Getting failures into the flight record: once however many groups fail together, and never on
//! the control thread.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use c10d_sys::process;
use parking_lot::Mutex;

use crate::backend::{Control, GroupState};
use crate::failure::Cause;
use crate::log::Recorder;

#[derive(Debug)]
pub(super) struct Scribe {
    pub(super) recorder: Recorder,
    control: Arc<dyn Control>,
    stack_size: usize,
    /// Held from finding the new failures until they are on disk.
    recording: Mutex<()>,
    /// Whether a thread has been started that has yet to look for failures.
    is_thread_due: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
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
        })
    }

    /// Has the record written when `group` fails, even if this rank is in no call then.
    pub(super) fn watch(self: &Arc<Self>, group: &Arc<GroupState>) {
        if self.recorder.directory().is_some() {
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
        let scribe = self.clone();
        let spawned = process::spawn("c10d-recorder", self.stack_size, move || {
            let _recording = scribe.recording.lock();
            scribe.is_thread_due.swap(false, Ordering::AcqRel);
            scribe.record_all();
        });
        match spawned {
            Ok(thread) => {
                let mut threads = self.threads.lock();
                threads.retain(|thread| !thread.is_finished());
                threads.push(thread);
            }
            // The next call on the group writes the record.
            Err(_) => self.is_thread_due.store(false, Ordering::Release),
        }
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
        if !failed.is_empty() {
            let failures =
                failed.iter().filter_map(|group| Some((&group.identity, group.failure()?)));
            self.recorder.note_failures(failures);
        }
        for group in failed {
            group.is_recorded.store(true, Ordering::Release);
        }
    }

    pub(super) fn write(&self, directory: &Path) -> io::Result<PathBuf> {
        let _recording = self.recording.lock();
        self.record_all();
        self.recorder.write(directory)
    }

    /// Waits for the threads that are writing.
    pub(super) fn finish(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(process::join);
    }
}
