//! A group's latest collectives, which the control plane compares to explain a mismatch.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::call::{Signature, Stamp};

/// How many calls a group remembers in order to explain a mismatch.
const HISTORY: usize = 256;
/// For how many calls a group keeps the per-rank counts, whose size grows with the group's.
const COUNTS_HISTORY: usize = 8;

/// A collective that a rank has entered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedCall {
    pub seq: u64,
    pub signature: Signature,
    pub stamp: Stamp,
    pub counts: Option<Vec<usize>>,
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

#[derive(Debug)]
pub(crate) struct History {
    entered: u64,
    calls: VecDeque<(Signature, Stamp)>,
    /// Per-rank counts, each with the number of its call.
    counts: VecDeque<(u64, Vec<usize>)>,
    /// The ranks that a blocking call has been waiting a while for.
    pub(crate) waiting_on: Vec<usize>,
    /// Members that a probe has found to have closed the group.
    pub(crate) left: BTreeSet<usize>,
}

impl History {
    pub(crate) fn new() -> Self {
        Self {
            entered: 0,
            calls: VecDeque::with_capacity(HISTORY),
            counts: VecDeque::new(),
            waiting_on: Vec::new(),
            left: BTreeSet::new(),
        }
    }

    /// Numbers and stamps the next collective.
    #[inline]
    pub(crate) fn enter(&mut self, signature: Signature, counts: Option<&[usize]>) -> (u64, Stamp) {
        self.entered += 1;
        let seq = self.entered;
        let previous = self.calls.back().map(|&(_, stamp)| stamp).unwrap_or_default();
        let stamp = previous.next(&signature, seq);
        if self.calls.len() == HISTORY {
            self.calls.pop_front();
        }
        self.calls.push_back((signature, stamp));
        if let Some(counts) = counts {
            // Reusing the oldest list keeps a call from allocating.
            let is_full = self.counts.len() == COUNTS_HISTORY;
            let (_, mut kept) = self.counts.pop_front_if(|_| is_full).unwrap_or_default();
            counts.clone_into(&mut kept);
            self.counts.push_back((seq, kept));
        }
        (seq, stamp)
    }

    /// This rank's status, with its logged calls up to number `upto`.
    pub(crate) fn status(&self, upto: u64) -> RankStatus {
        let first = self.entered + 1 - self.calls.len() as u64;
        let logged = |(seq, &(signature, stamp))| {
            let counts = self.counts.iter().find(|(kept, _)| *kept == seq);
            LoggedCall { seq, signature, stamp, counts: counts.map(|(_, counts)| counts.clone()) }
        };
        let calls = (first..=upto).zip(&self.calls).map(logged).collect();
        RankStatus { entered: self.entered, waiting_on: self.waiting_on.clone(), calls }
    }
}
