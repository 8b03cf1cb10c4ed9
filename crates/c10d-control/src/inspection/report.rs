//! Where one rank stands. `c10d status --json` prints these types, so their fields are kept for good.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::Stats;
use c10d_core::backend::{GroupState, Wait};
use c10d_core::log::pace::Pace;
use c10d_core::log::record::{CallRecord, CallState, FlightRecord};
use serde::{Deserialize, Serialize};

/// The longest list of open calls, of waits, or of the ranks that one wait is for.
const LISTED: usize = 32;

/// What came of asking a rank.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Reply {
    Running(Box<Report>),
    /// Only known of a rank on the visitor's host.
    Stopped {
        pid: u32,
    },
    Silent,
    /// Its port is closed.
    Gone,
}

impl Reply {
    pub fn report(&self) -> Option<&Report> {
        if let Self::Running(report) = self { Some(report) } else { None }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub host: String,
    pub pid: u32,
    /// By the clock of the calls' times.
    pub now_ns: u64,
    /// When its latest call ended.
    pub idle_since_ns: Option<u64>,
    pub pace: Option<Pace>,
    pub groups: Vec<GroupReport>,
}

/// Ranks are those of the job, except within a call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupReport {
    pub name: String,
    pub members: Vec<RangeInclusive<usize>>,
    pub failure: Option<String>,
    /// The last collective that the rank has entered.
    pub last: Option<CallRecord>,
    /// The calls that have not ended. Those that block come first.
    pub open: Vec<CallRecord>,
    /// The longest come first.
    pub waits: Vec<WaitReport>,
    pub calls: u64,
    pub bytes: u64,
    pub waited_s: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitReport {
    pub op: String,
    pub seq: Option<u64>,
    pub ranks: Vec<usize>,
    pub waited_s: f64,
}

impl Report {
    pub(crate) fn new(record: &FlightRecord, groups: &[Arc<GroupState>]) -> Self {
        Self {
            host: record.host.clone(),
            pid: record.pid,
            now_ns: record.written_ns,
            idle_since_ns: record.calls.iter().filter_map(|call| call.end_ns).max(),
            pace: Pace::of(&record.calls),
            groups: groups.iter().map(|group| GroupReport::new(record, group)).collect(),
        }
    }

    /// How long ago one of this rank's times was.
    pub fn age(&self, time_ns: u64) -> Duration {
        Duration::from_nanos(self.now_ns.saturating_sub(time_ns))
    }

    pub fn group(&self, name: &str) -> Option<&GroupReport> {
        self.groups.iter().find(|group| group.name == name)
    }
}

impl GroupReport {
    fn new(record: &FlightRecord, group: &GroupState) -> Self {
        let (name, members) = (&group.identity.name, &group.identity.members);
        let calls = || record.calls.iter().filter(|call| call.group == *name);
        let mut open = Vec::from_iter(calls().filter(|call| call.state == CallState::Started));
        open.sort_by_key(|call| !call.needs_other_ranks());
        let mut waits = group.waits.list();
        waits.sort_by_key(|wait| std::cmp::Reverse(wait.waited));
        let report = |Wait { call_id, ranks, waited, .. }| WaitReport {
            op: call_id.op.to_string(),
            seq: call_id.seq,
            ranks: ranks.iter().take(LISTED).map(|&rank| members[rank]).collect(),
            waited_s: waited.as_secs_f64(),
        };
        let known = record.groups.iter().find(|known| known.name == *name);
        let Stats { calls: count, bytes, waited, .. } = group.stats();
        Self {
            name: name.clone(),
            members: members
                .chunk_by(|a, b| a + 1 == *b)
                .map(|run| run[0]..=run[run.len() - 1])
                .collect(),
            failure: known.and_then(|known| known.failure.clone()),
            last: calls().rfind(|call| call.seq.is_some()).cloned(),
            open: open.into_iter().take(LISTED).cloned().collect(),
            waits: waits.into_iter().take(LISTED).map(report).collect(),
            calls: count,
            bytes,
            waited_s: waited.as_secs_f64(),
        }
    }

    /// The members of a job of `size`, in the group's order.
    pub fn ranks(&self, size: usize) -> impl Iterator<Item = usize> {
        self.members.iter().flat_map(move |run| run.clone().take_while(move |&rank| rank < size))
    }

    /// The number of the last collective that the rank has entered, or 0.
    pub fn entered(&self) -> u64 {
        self.last.as_ref().and_then(|call| call.seq).unwrap_or(0)
    }
}
