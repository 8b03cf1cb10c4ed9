//! Which posted transfers have their deadlines checked.
//!
//! Transfers that wait for the same peer with the same timeout expire in the order of their
//! posting, and one probe of that peer serves them all. So they form a line, and only the first of
//! each line is checked, however many stand behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

use c10d_core::backend::{Deadline, Start, Ticket};
use c10d_sys::clock::RunningTime;

use crate::messaging::request::Transfer;

/// Lines sort by group, and then sends before receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    group: u64,
    is_receive: bool,
    peer: Option<usize>,
    /// `None` if the deadline is deferred.
    timeout: Option<Duration>,
}

impl Line {
    pub(super) fn of(transfer: &Transfer<'_>, deadline: &Deadline) -> Self {
        Self {
            group: transfer.key.group,
            is_receive: !transfer.is_send(),
            peer: transfer.peer,
            timeout: deadline.deferred().is_none().then(|| deadline.timeout()),
        }
    }
}

pub(super) struct Watch {
    lines: BTreeSet<(Line, Ticket)>,
    /// The deadlines that count from a later moment, and so expire in no known order.
    deferred: BTreeMap<Ticket, Start>,
    origin: Instant,
    running: RunningTime,
}

impl Watch {
    pub(super) fn new() -> Self {
        Self {
            lines: BTreeSet::new(),
            deferred: BTreeMap::new(),
            origin: Instant::now(),
            running: RunningTime::default(),
        }
    }

    /// A clock that leaves suspensions out, as long as it is read at every check.
    pub(super) fn running_time(&mut self, now: Instant) -> Duration {
        self.running.update(now - self.origin)
    }

    pub(super) fn add(&mut self, line: Line, ticket: Ticket, deadline: &Deadline) {
        self.lines.insert((line, ticket));
        self.deferred.extend(deadline.deferred().map(|start| (ticket, start.clone())));
    }

    pub(super) fn remove(&mut self, line: Line, ticket: Ticket) {
        self.lines.remove(&(line, ticket));
        self.deferred.remove(&ticket);
    }

    /// The first of each line, and those whose deferred deadline has begun.
    pub(super) fn due(&self) -> BTreeSet<Ticket> {
        let next_line = |&&(line, _): &&(Line, Ticket)| {
            self.lines.range((Excluded((line, Ticket::MAX)), Unbounded)).next()
        };
        let firsts = iter::successors(self.lines.first(), next_line).map(|&(_, ticket)| ticket);
        let begun = self.deferred.iter().filter(|(_, start)| start.get().is_some());
        firsts.chain(begun.map(|(&ticket, _)| ticket)).collect()
    }

    pub(super) fn of_group(&self, group: u64) -> impl Iterator<Item = Ticket> {
        self.lines_of(group).map(|&(_, ticket)| ticket)
    }

    pub(super) fn has_sends(&self, group: u64) -> bool {
        self.lines_of(group).next().is_some_and(|(line, _)| !line.is_receive)
    }

    fn lines_of(&self, group: u64) -> impl Iterator<Item = &(Line, Ticket)> {
        let from_group = self.lines.range((Line { group, ..Line::default() }, 0)..);
        from_group.take_while(move |(line, _)| line.group == group)
    }
}
