//! The flight recorder: a rank's latest calls, kept in memory and written on failure or request.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};
use std::{fs, process, thread};

use c10d_sys::clock::Stopwatch;
use parking_lot::Mutex;

use super::record::{CAPACITY, CallRecord, CallState, FlightRecord, GroupRecord};
use super::{Labels, record};
use crate::call::Signature;
use crate::failure::Cause;
use crate::ranks::Identity;

/// What tells a call from the others of its group.
#[derive(Clone, Copy, Debug)]
pub(crate) enum CallKey {
    Collective { seq: u64 },
    Message { peer: Option<usize>, tag: u32 },
}

#[derive(Clone, Debug)]
struct Entry {
    group: Arc<Identity>,
    key: CallKey,
    signature: Signature,
    started: u64,
    thread: Option<Arc<str>>,
    labels: Labels,
}

#[derive(Debug)]
struct Ring {
    /// Entry number `n` is at `n % CAPACITY`.
    entries: Vec<Entry>,
    next: usize,
}

#[derive(Debug)]
pub struct Recorder {
    /// The fields that are the same in every record of this rank.
    header: FlightRecord,
    directory: Option<PathBuf>,
    stopwatch: Stopwatch,
    ring: Mutex<Ring>,
    /// For each entry, 0 while its call runs. Afterwards the low bit tells whether the call
    /// succeeded, and the other bits when it ended. Written without the lock.
    endings: Box<[AtomicU64]>,
    /// The number of the oldest entry that is still in the ring.
    oldest: AtomicUsize,
    /// The latest groups to fail, with their errors. Held while a file is written.
    failures: Mutex<VecDeque<(Arc<Identity>, String)>>,
}

thread_local! {
    static THREAD_NAME: Arc<str> = {
        let thread = thread::current();
        thread.name().map_or_else(|| format!("{:?}", thread.id()).into(), Into::into)
    };
}

impl Recorder {
    /// A recorder that writes to `directory`, if there is one, whenever a group fails.
    pub fn new(
        job: u128,
        rank: usize,
        world_size: usize,
        host: String,
        directory: Option<PathBuf>,
    ) -> Self {
        let format = record::FORMAT.to_owned();
        let version = record::VERSION;
        let job = format!("{job:032x}");
        Self {
            header: FlightRecord {
                format,
                version,
                job,
                rank,
                world_size,
                host,
                pid: process::id(),
                ..FlightRecord::default()
            },
            directory,
            stopwatch: Stopwatch::start(),
            ring: Mutex::new(Ring { entries: Vec::with_capacity(CAPACITY), next: 0 }),
            endings: (0..CAPACITY).map(|_| AtomicU64::new(0)).collect(),
            oldest: AtomicUsize::new(0),
            failures: Mutex::default(),
        }
    }

    /// Notes the start of a call, and returns its number for [`end`](Self::end).
    #[inline(always)]
    pub(crate) fn begin(&self, group: &Arc<Identity>, key: CallKey, signature: Signature) -> usize {
        let started = self.stopwatch.read();
        let mut ring = self.ring.lock();
        let number = ring.next;
        ring.next += 1;
        self.endings[number % CAPACITY].store(0, Ordering::Relaxed);
        if ring.entries.len() < CAPACITY {
            ring.entries.push(Entry {
                group: group.clone(),
                key,
                signature,
                started,
                thread: None,
                labels: Labels::default(),
            });
        }
        // Most calls have the same group, thread and labels as the entry that they replace.
        // Comparing first saves updating the reference counts.
        let entry = &mut ring.entries[number % CAPACITY];
        entry.key = key;
        entry.signature = signature;
        entry.started = started;
        if !Arc::ptr_eq(&entry.group, group) {
            entry.group = group.clone();
        }
        let keep_name =
            |name: &Arc<str>| entry.thread.as_ref().is_some_and(|known| Arc::ptr_eq(known, name));
        if THREAD_NAME.try_with(keep_name) != Ok(true) {
            entry.thread = THREAD_NAME.try_with(Arc::clone).ok();
        }
        entry.labels.update();
        self.oldest.store(ring.next.saturating_sub(CAPACITY), Ordering::Relaxed);
        number
    }

    #[inline]
    pub(crate) fn end(&self, number: usize, succeeded: bool) {
        // This races with `begin` reusing the slot. At worst, the newer call looks finished too
        // early.
        if number >= self.oldest.load(Ordering::Relaxed) {
            let ending = self.stopwatch.read() << 1 | u64::from(succeeded);
            self.endings[number % CAPACITY].store(ending, Ordering::Relaxed);
        }
    }

    pub(crate) fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    /// Logs the failures of groups, and writes the record. Returns when the file is complete.
    pub(crate) fn note_failures<'a>(
        &self,
        failed: impl Iterator<Item = (&'a Arc<Identity>, &'a Cause)>,
    ) {
        let mut failures = self.failures.lock();
        for (identity, cause) in failed {
            if failures.len() == CAPACITY {
                failures.pop_front();
            }
            let error = cause.to_error(&format!("group {}", identity.name), &identity.members);
            failures.push_back((identity.clone(), error.to_string()));
        }
        if let Some(directory) = &self.directory
            && let Err(error) = self.write_with(directory, &failures)
        {
            tracing::warn!("cannot write the flight record to {}: {error}", directory.display());
        }
    }

    pub(crate) fn write(&self, directory: &Path) -> io::Result<PathBuf> {
        self.write_with(directory, &self.failures.lock())
    }

    /// Replaces the rank's file in one step, so that a crash leaves the previous record whole.
    fn write_with(
        &self,
        directory: &Path,
        failures: &VecDeque<(Arc<Identity>, String)>,
    ) -> io::Result<PathBuf> {
        let record = self.snapshot(failures);
        let path = directory.join(format!("c10d-{}-rank{}.json", &record.job[..12], record.rank));
        let partial = path.with_extension("partial");
        fs::create_dir_all(directory)?;
        let mut file = io::BufWriter::new(fs::File::create(&partial)?);
        serde_json::to_writer(&mut file, &record)?;
        file.flush()?;
        fs::rename(partial, &path)?;
        Ok(path)
    }

    fn snapshot(&self, failures: &VecDeque<(Arc<Identity>, String)>) -> FlightRecord {
        let entries: Vec<(Entry, u64)> = {
            let ring = self.ring.lock();
            let slots =
                (ring.next.saturating_sub(CAPACITY)..ring.next).map(|number| number % CAPACITY);
            slots
                .map(|slot| {
                    (ring.entries[slot].clone(), self.endings[slot].load(Ordering::Relaxed))
                })
                .collect()
        };
        let age = self.stopwatch.ages();
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
        let nanos = |reading: u64| wall.saturating_sub(age(reading)).as_nanos() as u64;

        let mut groups: BTreeMap<&str, (&Identity, Option<&String>)> = BTreeMap::new();
        for (entry, _) in &entries {
            groups.insert(&entry.group.name, (&entry.group, None));
        }
        for (group, error) in failures {
            groups.insert(&group.name, (group, Some(error)));
        }
        let group = |(group, failure): (&Identity, Option<&String>)| GroupRecord {
            name: group.name.clone(),
            members: group.members.clone(),
            failure: failure.cloned(),
        };
        FlightRecord {
            written_ns: wall.as_nanos() as u64,
            groups: groups.into_values().map(group).collect(),
            calls: entries.iter().map(|(entry, ending)| entry.to_record(*ending, nanos)).collect(),
            ..self.header.clone()
        }
    }
}

impl Entry {
    fn to_record(&self, ending: u64, nanos: impl Fn(u64) -> u64) -> CallRecord {
        let Signature { op, dtype, reduce_op, root, count, counts } = self.signature;
        let (seq, peer, tag) = match self.key {
            CallKey::Collective { seq } => (Some(seq), None, None),
            CallKey::Message { peer, tag } => (None, peer, Some(tag)),
        };
        CallRecord {
            group: self.group.name.clone(),
            seq,
            op: op.to_string(),
            dtype: dtype.to_string(),
            count,
            counts_digest: (counts != 0).then(|| format!("{counts:016x}")),
            reduce_op: reduce_op.map(|op| op.to_string()),
            root: root.map(usize::from),
            peer,
            tag,
            state: match ending {
                0 => CallState::Started,
                _ if ending & 1 == 1 => CallState::Completed,
                _ => CallState::Failed,
            },
            start_ns: nanos(self.started),
            end_ns: (ending != 0).then(|| nanos(ending >> 1)),
            thread: self.thread.as_deref().unwrap_or("(exiting)").to_owned(),
            labels: self
                .labels
                .pairs()
                .into_iter()
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .collect(),
        }
    }
}
