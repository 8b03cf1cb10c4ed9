//! What the launchers of a healing job know, and what follows from it. No I/O.
//!
//! They share a log of facts, in which a fact that is stated twice counts once, and the latest roll
//! that any rank has reported.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use c10d_bootstrap::launch::{Roll, Ticket};
use serde::{Deserialize, Serialize};

use crate::run::outcome::{Failure, Verdict};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(in crate::run) struct Node {
    /// The launcher's part of its tickets.
    pub(in crate::run) id: u64,
    pub(in crate::run) host: String,
    pub(in crate::run) desk: SocketAddr,
    pub(in crate::run) ranks: usize,
    pub(in crate::run) serves_store: bool,
    pub(in crate::run) is_founder: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Fact {
    Came(Node),
    Lost(u64, Failure),
    /// A rank has begun to wait for all others to start.
    Starting,
    Ended(Ticket, Option<Failure>),
    Replaced(Ticket),
    /// A launcher's processes that are stopped, as of its check with this number.
    Stopped {
        launcher: u64,
        check: u64,
        tickets: Vec<Ticket>,
    },
    /// The first verdict is the job's.
    Verdict(Verdict),
}

/// A node's place in the job.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) number: usize,
    pub(super) first_rank: usize,
}

pub(super) struct Entry {
    pub(super) node: Node,
    /// `None` while it waits for room.
    pub(super) seat: Option<Seat>,
    pub(super) loss: Option<Failure>,
}

/// Whether the job is over.
pub(super) enum Prospect {
    Running,
    /// It is, unless that changes within a few seconds.
    Stalled(Verdict),
    Over(Verdict),
}

pub(super) struct Ledger {
    most_nodes: usize,
    /// In the order of the log.
    pub(super) facts: Vec<Fact>,
    known: BTreeSet<Fact>,
    pub(super) roll: Option<Roll>,
    /// In the order of their coming.
    pub(super) nodes: Vec<Entry>,
    /// How many ranks all nodes have had that were ever seated.
    pub(super) ranks: usize,
    /// Each with the place of its fact in the log.
    ends: BTreeMap<Ticket, (usize, Option<Failure>)>,
    stopped: BTreeMap<u64, (u64, Vec<Ticket>)>,
    pub(super) replaced: BTreeSet<Ticket>,
    pub(super) verdict: Option<Verdict>,
}

impl Ledger {
    pub(super) fn new(most_nodes: usize) -> Self {
        Self {
            most_nodes,
            facts: Vec::new(),
            known: BTreeSet::new(),
            roll: None,
            nodes: Vec::new(),
            ranks: 0,
            ends: BTreeMap::new(),
            stopped: BTreeMap::new(),
            replaced: BTreeSet::new(),
            verdict: None,
        }
    }

    pub(super) fn knows(&self, fact: &Fact) -> bool {
        self.known.contains(fact)
    }

    pub(super) fn enter(&mut self, fact: Fact) {
        if !self.known.insert(fact.clone()) {
            return;
        }
        self.facts.push(fact.clone());
        match fact {
            Fact::Came(node) => {
                self.nodes.push(Entry { node, seat: None, loss: None });
                self.fill_seats();
            }
            Fact::Lost(id, failure) => {
                if let Some(entry) = self.nodes.iter_mut().find(|entry| entry.node.id == id) {
                    entry.loss.get_or_insert(failure);
                }
                self.fill_seats();
            }
            Fact::Starting => {}
            Fact::Ended(ticket, failure) => {
                self.ends.insert(ticket, (self.facts.len(), failure));
            }
            Fact::Replaced(ticket) => {
                self.replaced.insert(ticket);
            }
            Fact::Stopped { launcher, check, tickets } => {
                let latest = self.stopped.entry(launcher).or_default();
                *latest = (check, tickets).max(latest.clone());
            }
            Fact::Verdict(verdict) => {
                self.verdict.get_or_insert(verdict);
            }
        }
    }

    fn fill_seats(&mut self) {
        let seated = self.nodes.iter().filter(|entry| entry.seat.is_some()).count();
        let room = self.most_nodes.saturating_sub(self.active().count());
        let waiting = self.nodes.iter_mut().filter(|it| it.seat.is_none() && it.loss.is_none());
        for (number, entry) in (seated..).zip(waiting.take(room)) {
            entry.seat = Some(Seat { number, first_rank: self.ranks });
            self.ranks += entry.node.ranks;
        }
    }

    /// Keeps a roll if it is later than the one that is known.
    pub(super) fn offer_roll(&mut self, roll: Roll) {
        if self.roll.as_ref().is_none_or(|known| is_later(&roll, known)) {
            self.roll = Some(roll);
        }
    }

    /// The nodes that are not lost. The first is the hub.
    pub(super) fn living(&self) -> impl Iterator<Item = &Entry> {
        self.nodes.iter().filter(|entry| entry.loss.is_none())
    }

    pub(super) fn active(&self) -> impl Iterator<Item = &Entry> {
        self.living().filter(|entry| entry.seat.is_some())
    }

    pub(super) fn entry(&self, id: u64) -> Option<&Entry> {
        self.nodes.iter().find(|entry| entry.node.id == id)
    }

    /// The processes whose outcome is the job's. Until a rank says otherwise, those that started it.
    pub(super) fn members(&self) -> Vec<Ticket> {
        let tickets = |Entry { node, .. }: &Entry| {
            let launcher = node.id;
            (0..node.ranks as u32).map(move |serial| Ticket { launcher, serial })
        };
        match &self.roll {
            Some(roll) => roll.members.clone(),
            None => {
                self.nodes.iter().filter(|entry| entry.node.is_founder).flat_map(tickets).collect()
            }
        }
    }

    /// The first failure among the members, and the members that are still there.
    pub(super) fn survey(&self) -> (Option<&Failure>, Vec<Ticket>) {
        let loss = |entry: &'_ Entry| entry.loss.is_some().then_some(entry.node.id);
        let lost: BTreeSet<u64> = self.nodes.iter().filter_map(loss).collect();
        let (mut failures, mut left) = (Vec::new(), Vec::new());
        for ticket in self.members() {
            match self.ends.get(&ticket) {
                Some((place, failure)) => failures.extend(failure.as_ref().map(|it| (*place, it))),
                None if lost.contains(&ticket.launcher) => {
                    failures.extend(
                        self.entry(ticket.launcher).and_then(|it| Some((0, it.loss.as_ref()?))),
                    );
                }
                None => left.push(ticket),
            }
        }
        (failures.into_iter().min_by_key(|&(place, _)| place).map(|(_, first)| first), left)
    }

    pub(super) fn prospect(&self) -> Prospect {
        let (first, left) = self.survey();
        let failed = |first: &Failure| match self.nodes.iter().any(|entry| entry.loss.is_some()) {
            true => Verdict::Broken(first.clone()),
            false => Verdict::Failed(first.clone()),
        };
        let is_stopped = |ticket: &Ticket| {
            self.stopped.get(&ticket.launcher).is_some_and(|(_, tickets)| tickets.contains(ticket))
        };
        // The others would wait for the failed rank until their deadline.
        let cannot_start = self.roll.is_none() && self.knows(&Fact::Starting);
        match first {
            None if !left.is_empty() || self.nodes.is_empty() => Prospect::Running,
            None => Prospect::Over(Verdict::Succeeded),
            Some(first) if left.is_empty() => Prospect::Over(failed(first)),
            Some(first) if cannot_start || left.iter().all(is_stopped) => {
                Prospect::Stalled(failed(first))
            }
            Some(_) => Prospect::Running,
        }
    }
}

pub(super) fn is_later(roll: &Roll, other: &Roll) -> bool {
    (roll.epoch, roll.is_final) > (other.epoch, other.is_final)
}
