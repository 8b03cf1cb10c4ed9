//! The flight recorder: the latest calls of all of a rank's groups, written on failure or request.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use c10d_sys::clock::Stopwatch;
use parking_lot::Mutex;

use super::entry::Entry;
use super::record::{CAPACITY, FlightRecord, GroupRecord};
use super::{CallLog, record};
use crate::failure::Cause;
use crate::ranks::Identity;

/// Calls, each with its group.
type Calls = Vec<(Arc<Identity>, Entry)>;

#[derive(Debug, Default)]
struct Logs {
    /// By the address of the log.
    open: BTreeMap<usize, (Arc<Identity>, Arc<CallLog>)>,
    /// The latest calls of the groups that are gone.
    retired: Calls,
}

#[derive(Debug)]
pub struct Recorder {
    /// The fields that are the same in every record of this rank.
    header: FlightRecord,
    directory: Option<PathBuf>,
    stopwatch: Stopwatch,
    logs: Mutex<Logs>,
    /// The latest groups to fail, with their errors.
    failures: Mutex<VecDeque<(Arc<Identity>, String)>>,
}

impl Logs {
    /// The calls that belong in a record, oldest first.
    fn merge(&self) -> Calls {
        let mut starts: Vec<u64> = self.retired.iter().map(|(_, entry)| entry.started).collect();
        for (_, log) in self.open.values() {
            starts.extend(log.starts());
            keep_latest(&mut starts, |&started| started);
        }
        keep_latest(&mut starts, |&started| started);
        let since = starts.into_iter().min().unwrap_or(0);

        let retired = self.retired.iter().filter(|(_, entry)| entry.started >= since);
        let mut calls: Calls = retired.cloned().collect();
        for (group, log) in self.open.values() {
            calls.extend(log.excerpt(since).into_iter().map(|entry| (group.clone(), entry)));
        }
        calls.sort_by_key(|(_, entry)| entry.started);
        calls
    }
}

/// Drops all but the [`CAPACITY`] items that `started` last.
fn keep_latest<T>(items: &mut Vec<T>, started: impl Fn(&T) -> u64) {
    if items.len() > CAPACITY {
        items.select_nth_unstable_by_key(CAPACITY, |item| Reverse(started(item)));
        items.truncate(CAPACITY);
    }
}

fn describe(group: &Identity, cause: &Cause) -> String {
    cause.to_error(&format!("group {}", group.name), &group.members).to_string()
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
            logs: Mutex::default(),
            failures: Mutex::default(),
        }
    }

    /// Includes a group's log in the records from now on.
    pub(crate) fn open(&self, group: &Arc<Identity>, log: &Arc<CallLog>) {
        self.logs.lock().open.insert(Arc::as_ptr(log).addr(), (group.clone(), log.clone()));
    }

    /// Lets go of the log of a group that is gone. Its calls stay until later ones push them out.
    pub(crate) fn retire(&self, log: &Arc<CallLog>) {
        let Logs { open, retired } = &mut *self.logs.lock();
        if let Some((group, log)) = open.remove(&Arc::as_ptr(log).addr()) {
            retired.extend(log.excerpt(0).into_iter().map(|entry| (group.clone(), entry)));
            keep_latest(retired, |(_, entry)| entry.started);
        }
    }

    pub(crate) fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    /// Keeps a group's failure for the records, which outlast the group.
    pub(crate) fn note_failure(&self, group: &Arc<Identity>, cause: &Cause) {
        let mut failures = self.failures.lock();
        if failures.len() == CAPACITY {
            failures.pop_front();
        }
        failures.push_back((group.clone(), describe(group, cause)));
    }

    /// The record as it is now, with the failures that are not yet noted.
    pub(crate) fn snapshot<'a>(
        &self,
        unnoted: impl Iterator<Item = (&'a Arc<Identity>, &'a Cause)>,
    ) -> FlightRecord {
        let mut failures = self.failures.lock().clone();
        failures.extend(unnoted.map(|(group, cause)| (group.clone(), describe(group, cause))));
        let calls = self.logs.lock().merge();
        let age = self.stopwatch.ages();
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
        let nanos = |reading: u64| wall.saturating_sub(age(reading)).as_nanos() as u64;

        let mut groups: BTreeMap<&str, (&Identity, Option<&String>)> = BTreeMap::new();
        for (group, _) in &calls {
            groups.insert(&group.name, (group, None));
        }
        for (group, error) in &failures {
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
            calls: calls.iter().map(|(group, entry)| entry.to_record(&group.name, nanos)).collect(),
            ..self.header.clone()
        }
    }
}
