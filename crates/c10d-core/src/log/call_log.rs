//! A group's latest calls. The control plane compares them to explain a mismatch, and the flight
//! record lists them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use c10d_sys::clock::Stopwatch;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Stats;
use super::entry::{Entry, Summary};
use super::record::{CAPACITY, CallState};
use super::ring::Ring;
use crate::call::{Signature, Stamp};

/// How many calls a rank shows to another, in order to explain a mismatch.
const SHOWN: u64 = 256;
/// For how many calls a group keeps the per-rank counts, whose size grows with the group's.
const COUNTS_KEPT: usize = 8;
/// How many of an open group's collectives are in the flight record, however busy the others are.
const ALWAYS_RECORDED: u64 = 8;

/// A collective that a rank has entered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedCall {
    pub seq: u64,
    pub signature: Signature,
    pub stamp: Stamp,
    pub counts: Option<Vec<usize>>,
    /// Empty if the call has none, and `None` if that is not known.
    pub name: Option<String>,
}

/// A rank's answer to "which call are you in?".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStatus {
    /// The last collective that the rank entered, or 0.
    pub entered: u64,
    /// The ranks that a blocking call has been waiting a while for.
    pub waiting_on: Vec<usize>,
    /// The rank's latest collectives up to the one asked about, oldest first.
    pub calls: Vec<LoggedCall>,
}

/// Where a call's entry is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EntryId {
    is_collective: bool,
    number: u64,
    started: u64,
}

/// How a call has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ending {
    /// `None` if it has failed. A collective's bytes count when it is [complete](CallLog::complete).
    pub(crate) bytes: Option<usize>,
    /// Whether its time counts as waited.
    pub(crate) has_blocked: bool,
}

#[derive(Debug)]
pub(crate) struct CallLog {
    stopwatch: Stopwatch,
    // What the next collective's stamp is made of. Only the thread that has the group's turn uses
    // these, so a stamp takes no lock.
    entered: AtomicU64,
    history: AtomicU64,
    /// The last collective that succeeded. One that took no time has no other mark of its end.
    completed: AtomicU64,
    collective_bytes: AtomicU64,
    entries: Mutex<Entries>,
}

/// The two kinds of call are kept apart, so that neither can push the other out.
#[derive(Debug, Default)]
struct Entries {
    collectives: Ring<Entry>,
    messages: Ring<Entry>,
    /// By their numbers, messages that were still under way when later ones took their place.
    overtaken: BTreeMap<u64, Entry>,
    /// Per-rank counts, each with the number of its call.
    counts: VecDeque<(u64, Vec<usize>)>,
    /// The names of the latest calls that have one, each with the number of its call.
    names: VecDeque<(u64, Arc<str>)>,
    message_bytes: u64,
    /// In the units of the stopwatch.
    waited: u64,
}

/// Keeps the open `entry` that message `number` replaces, if it replaces any.
#[cold]
fn keep_overtaken(overtaken: &mut BTreeMap<u64, Entry>, number: u64, entry: &Entry) {
    if let Some(replaced) =
        Ring::<Entry>::replaced_by(number).filter(|_| overtaken.len() < CAPACITY)
    {
        overtaken.insert(replaced, entry.clone());
    }
}

#[cold]
fn forget_overtaken(overtaken: &mut BTreeMap<u64, Entry>, number: u64) {
    overtaken.remove(&number);
}

impl CallLog {
    pub(crate) fn new() -> Self {
        Self {
            stopwatch: Stopwatch::start(),
            entered: AtomicU64::new(0),
            history: AtomicU64::new(Stamp::default().digest()),
            completed: AtomicU64::new(0),
            collective_bytes: AtomicU64::new(0),
            entries: Mutex::default(),
        }
    }

    /// The number and stamp of the next collective. It must [begin](Self::begin) before the one
    /// after it is stamped.
    #[inline]
    pub(crate) fn stamp(&self, signature: &Signature) -> (u64, Stamp) {
        let seq = self.entered.load(Ordering::Relaxed) + 1;
        (seq, Stamp::new(self.history.load(Ordering::Relaxed), signature, seq))
    }

    /// Keeps the per-rank counts of call number `seq`.
    pub(crate) fn keep_counts(&self, seq: u64, counts: &[usize]) {
        let lists = &mut self.entries.lock().counts;
        // Reusing the oldest list keeps a call from allocating.
        let is_full = lists.len() == COUNTS_KEPT;
        let (_, mut kept) = lists.pop_front_if(|_| is_full).unwrap_or_default();
        counts.clone_into(&mut kept);
        lists.push_back((seq, kept));
    }

    pub(crate) fn keep_name(&self, seq: u64, name: &Arc<str>) {
        let names = &mut self.entries.lock().names;
        while names.pop_front_if(|(kept, _)| *kept + SHOWN <= seq).is_some() {}
        names.push_back((seq, name.clone()));
    }

    /// Notes that the calling thread has started a call: the collective with number `seq`, or else a
    /// message.
    #[inline(always)]
    pub(crate) fn begin(&self, seq: Option<u64>, summary: &Summary) -> EntryId {
        self.add(seq, summary, CallState::Started, 0)
    }

    /// [`begin`](Self::begin) for a call that may have ended already.
    #[inline(always)]
    pub(crate) fn add(
        &self,
        seq: Option<u64>,
        summary: &Summary,
        state: CallState,
        bytes: usize,
    ) -> EntryId {
        let now = self.stopwatch.read();
        let mut entries = self.entries.lock();
        if let Some(seq) = seq {
            self.entered.store(seq, Ordering::Relaxed);
            self.history.store(summary.stamp.digest(), Ordering::Relaxed);
        }
        let is_collective = seq.is_some();
        entries.message_bytes += bytes as u64;
        let Entries { collectives, messages, overtaken, .. } = &mut *entries;
        let (number, entry) = if is_collective { collectives } else { messages }.advance();
        if entry.state == CallState::Started && !is_collective {
            keep_overtaken(overtaken, number, entry);
        }
        entry.start(summary, seq.unwrap_or(0), state, now);
        EntryId { is_collective, number, started: now }
    }

    #[inline(always)]
    pub(crate) fn end(&self, id: EntryId, Ending { bytes, has_blocked }: Ending) {
        let now = self.stopwatch.read();
        let Entries { collectives, messages, overtaken, message_bytes, waited, .. } =
            &mut *self.entries.lock();
        *message_bytes += bytes.unwrap_or(0) as u64;
        if has_blocked {
            *waited += now.saturating_sub(id.started);
        }
        match if id.is_collective { collectives } else { messages }.get_mut(id.number) {
            Some(entry) => {
                entry.state = CallState::ended(bytes.is_some());
                entry.ended = now;
            }
            None => forget_overtaken(overtaken, id.number),
        }
    }

    /// Notes that a collective has succeeded. The caller has the group's turn.
    #[inline]
    pub(crate) fn complete(&self, seq: u64, bytes: usize) {
        self.completed.store(seq, Ordering::Relaxed);
        let total = self.collective_bytes.load(Ordering::Relaxed) + bytes as u64;
        self.collective_bytes.store(total, Ordering::Relaxed);
    }

    pub(crate) fn stats(&self) -> Stats {
        let entries = self.entries.lock();
        Stats {
            calls: entries.collectives.count() + entries.messages.count(),
            bytes: entries.message_bytes + self.collective_bytes.load(Ordering::Relaxed),
            waited: self.stopwatch.length(entries.waited),
        }
    }

    pub(crate) fn completed(&self) -> u64 {
        self.completed.load(Ordering::Relaxed)
    }

    /// The number of the last collective that was entered, and the latest ones up to number `upto`.
    pub(crate) fn collectives(&self, upto: u64) -> (u64, Vec<LoggedCall>) {
        let Entries { collectives, counts, names, .. } = &*self.entries.lock();
        let entered = collectives.count();
        let logged = |&Entry { seq, summary, .. }: &Entry| {
            let counts = counts.iter().find(|(kept, _)| *kept == seq).map(|(_, list)| list.clone());
            let name = names.iter().find(|(kept, _)| *kept == seq).map_or("", |(_, name)| name);
            LoggedCall {
                seq,
                signature: summary.signature(),
                stamp: summary.stamp,
                counts,
                name: Some(name.into()),
            }
        };
        let is_shown = |entry: &&Entry| entry.seq + SHOWN > entered && entry.seq <= upto;
        (entered, collectives.iter().filter(is_shown).map(logged).collect())
    }

    /// When each call started.
    pub(super) fn starts(&self) -> Vec<u64> {
        let Entries { collectives, messages, .. } = &*self.entries.lock();
        collectives.iter().chain(messages.iter()).map(|entry| entry.started).collect()
    }

    /// The calls that started at `since` or later, and those that tell where the group stands: its
    /// last collectives, and all that have not ended.
    pub(super) fn excerpt(&self, since: u64) -> Vec<Entry> {
        let Entries { collectives, messages, overtaken, .. } = &*self.entries.lock();
        let completed = self.completed();
        let state = |entry: &Entry| match entry.seq {
            1.. if entry.seq <= completed => CallState::Completed,
            _ => entry.state,
        };
        let is_wanted =
            |entry: &Entry| entry.started >= since || state(entry) == CallState::Started;
        let is_last = |entry: &Entry| entry.seq + ALWAYS_RECORDED > collectives.count();
        let collectives = collectives.iter().filter(|entry| is_last(entry) || is_wanted(entry));
        let messages = overtaken.values().chain(messages.iter().filter(|entry| is_wanted(entry)));
        collectives
            .chain(messages)
            .map(|entry| Entry { state: state(entry), ..entry.clone() })
            .collect()
    }
}
