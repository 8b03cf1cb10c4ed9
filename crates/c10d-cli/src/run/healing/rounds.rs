//! The steward's thread, which acts on the ledger. It never waits for another node.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use c10d::store::Store;
use c10d_bootstrap::launch::{Desk, Report, Ticket};

use super::ledger::{Fact, Ledger, Prospect};
use super::{Entrance, Shared, Site, name_of};
use crate::run::args::{Args, OnFailure};
use crate::run::children;
use crate::run::outcome::{Failure, News, Placement, Verdict};
use crate::run::supervisor::{self, Event};
use crate::run::timed::say_with_timeout;

/// How often the steward looks at the desk.
const POLL: Duration = Duration::from_millis(50);
/// How long a job must look [stalled](Prospect::Stalled) before it is ended.
const STALL_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct Rounds {
    shared: Arc<Shared>,
    events: Sender<Event>,
    /// How many processes the whole job may replace.
    /// How many there may be, if ranks are to be replaced at all.
    replacements: Option<usize>,
    /// Set if nodes may join.
    site: Option<Site>,
    has_successor: bool,
    is_seated: bool,
    next_serial: u32,
    /// This launcher's part of the ledger's, which may not have come back yet.
    replaced: BTreeSet<Ticket>,
    left_behind: BTreeSet<u32>,
    /// The nodes whose coming has been told, each with whether its loss has.
    announced: BTreeMap<u64, bool>,
    /// The latest [`Fact::Stopped`].
    stopped: (u64, Vec<Ticket>),
    stalled_since: Option<Instant>,
}

impl Rounds {
    pub(super) fn new(
        shared: Arc<Shared>,
        entrance: &Entrance,
        args: &Args,
        events: Sender<Event>,
    ) -> Self {
        let node = &entrance.office.node;
        Self {
            shared,
            events,
            replacements: (args.on_failure == OnFailure::Replace).then_some(args.max_restarts),
            site: entrance.site.clone(),
            has_successor: false,
            is_seated: node.is_founder,
            next_serial: if node.is_founder { node.ranks as u32 } else { 0 },
            replaced: BTreeSet::new(),
            left_behind: BTreeSet::new(),
            announced: entrance.founders.iter().map(|founder| (founder.id, false)).collect(),
            stopped: (0, Vec::new()),
            stalled_since: None,
        }
    }

    pub(super) fn run(mut self) {
        let shared = self.shared.clone();
        let verdict = loop {
            // A process reports before it ends, so its reports are read before its end is stated.
            let ended = std::mem::take(&mut shared.state.lock().ended);
            self.read_desk();
            self.find_left_behind();
            ended.into_iter().for_each(|(placement, failure)| self.note_end(placement, failure));
            self.take_seat();
            self.announce_nodes();
            let _ = self.redirect_newcomers();
            self.find_stopped();
            if let Some(verdict) = self.judge() {
                break verdict;
            }
            let mut state = shared.state.lock();
            if state.is_closed {
                return;
            } else if state.ended.is_empty() {
                shared.changed.wait_for(&mut state, POLL);
            }
        };
        self.send(News::Verdict(verdict));
    }

    fn send(&self, event: News) {
        let _ = self.events.send(Event::News(event));
    }

    fn ticket(&self, serial: u32) -> Ticket {
        Ticket { launcher: self.shared.own.id, serial }
    }

    fn read_desk(&self) {
        while let Ok(Some(report)) = Desk::next_report(&*self.shared.desk) {
            match report {
                Report::Starting => self.shared.state(Fact::Starting),
                Report::Roll(roll) => self.shared.state.lock().ledger.offer_roll(roll),
            }
        }
    }

    fn find_left_behind(&mut self) {
        let state = self.shared.state.lock();
        let Some(roll) = &state.ledger.roll else { return };
        let own = roll.former.iter().filter(|ticket| ticket.launcher == self.shared.own.id);
        for ticket in own {
            if self.left_behind.insert(ticket.serial) && state.running.contains_key(&ticket.serial)
            {
                self.send(News::LeftBehind(ticket.serial));
            }
        }
    }

    fn note_end(&mut self, ended: Placement, failure: Option<Failure>) {
        let ticket = self.ticket(ended.serial);
        let is_lost = failure.is_some() || self.left_behind.contains(&ended.serial);
        self.shared.state(Fact::Ended(ticket, failure.clone()));
        let state = self.shared.state.lock();
        let Ledger { roll, replaced, ranks, .. } = &state.ledger;
        let restarts = replaced.union(&self.replaced).count() + 1;
        let has_others = state.ledger.survey().1.iter().any(|member| *member != ticket);
        let is_open = has_others && !roll.as_ref().is_some_and(|roll| roll.is_final);
        let world_size = *ranks;
        drop(state);
        if !is_lost {
            return;
        }
        let what = failure.map_or(format!("rank {} has ended", ended.rank), |failure| failure.text);
        say_with_timeout(match self.replacements.filter(|_| is_open) {
            None => what,
            Some(0) => format!("{what}, and is not replaced, since --max-restarts is 0"),
            Some(most) if restarts > most => format!("{what}, and no restart is left"),
            Some(most) => {
                self.replaced.insert(ticket);
                self.shared.state(Fact::Replaced(ticket));
                self.start(Placement { restarts, world_size, ..ended });
                format!("{what}; starting it again, as restart {restarts} of {most}")
            }
        });
    }

    fn start(&mut self, placement: Placement) {
        self.send(News::Start(Placement {
            serial: self.next_serial,
            is_newcomer: true,
            ..placement
        }));
        self.next_serial += 1;
    }

    /// Starts the ranks of a node that has joined, once there is room for it.
    fn take_seat(&mut self) {
        let state = self.shared.state.lock();
        let seat = state.ledger.entry(self.shared.own.id).and_then(|own| own.seat);
        let Some(seat) = seat.filter(|_| !self.is_seated && state.ledger.verdict.is_none()) else {
            return;
        };
        let (world_size, restarts) = (state.ledger.ranks, state.ledger.replaced.len());
        self.announced.extend(
            state
                .ledger
                .nodes
                .iter()
                .filter(|it| it.seat.is_some())
                .map(|it| (it.node.id, it.loss.is_some())),
        );
        drop(state);
        self.is_seated = true;
        let nodes = seat.number + 1;
        for local_rank in 0..self.shared.own.ranks {
            let rank = seat.first_rank + local_rank;
            self.start(Placement {
                node: seat.number,
                nodes,
                rank,
                local_rank,
                world_size,
                restarts,
                ..Placement::default()
            });
        }
        say_with_timeout(format!("this node joins the running job as node {}", seat.number));
    }

    fn announce_nodes(&mut self) {
        let mut news = Vec::new();
        let state = self.shared.state.lock();
        let seated =
            state.ledger.nodes.iter().filter(|entry| entry.seat.is_some() && self.is_seated);
        for entry in seated.filter(|entry| entry.node.id != self.shared.own.id) {
            let name = || name_of(&state.ledger, &entry.node);
            let earlier = self.announced.insert(entry.node.id, entry.loss.is_some());
            news.extend(earlier.is_none().then(|| format!("{} joins the job", name())));
            let loss = entry.loss.as_ref().filter(|_| earlier != Some(true));
            news.extend(loss.map(|loss| format!("{} is lost: {}", name(), loss.text)));
        }
        drop(state);
        news.into_iter().for_each(say_with_timeout);
    }

    /// Once the job's store is lost, sends newcomers to a host that has a member.
    fn redirect_newcomers(&mut self) -> io::Result<()> {
        let Some(site) = &self.site else { return Ok(()) };
        let state = self.shared.state.lock();
        let is_host_lost =
            state.ledger.nodes.iter().any(|it| it.node.serves_store && it.loss.is_some());
        if !state.has_lost_store && !is_host_lost {
            return Ok(());
        }
        let member = state.ledger.survey().1.first().and_then(|it| state.ledger.entry(it.launcher));
        let host = member.map(|entry| entry.node.desk.ip().to_string());
        drop(state);
        host.inspect(|host| drop(self.shared.desk.set(Desk::SUCCESSOR, host.as_bytes())));
        if !std::mem::replace(&mut self.has_successor, true) {
            let (shared, site) = (self.shared.clone(), site.clone());
            supervisor::spawn("signpost", move || shared.keep_successor(&site))?;
        }
        Ok(())
    }

    /// While a member has failed and the job has not gone on without it, tells which ranks cannot.
    fn find_stopped(&mut self) {
        let state = self.shared.state.lock();
        let is_of_interest = state.ledger.survey().0.is_some() && !state.is_suspended;
        let stopped = state
            .running
            .iter()
            .filter(|(_, (pid, _))| is_of_interest && children::is_stopped(*pid));
        let tickets = Vec::from_iter(stopped.map(|(&serial, _)| self.ticket(serial)));
        drop(state);
        if tickets != self.stopped.1 {
            self.stopped = (self.stopped.0 + 1, tickets.clone());
            self.shared.state(Fact::Stopped {
                launcher: self.shared.own.id,
                check: self.stopped.0,
                tickets,
            });
        }
    }

    /// Proposes a verdict if one is due, and returns the one that stands.
    fn judge(&mut self) -> Option<Verdict> {
        let state = self.shared.state.lock();
        let loss = state.ledger.entry(self.shared.own.id).and_then(|own| own.loss.clone());
        let dismissal = loss.or(state.dismissal.clone()).map(Verdict::Broken);
        let (verdict, prospect) =
            (state.ledger.verdict.clone().or(dismissal), state.ledger.prospect());
        drop(state);
        let stalled_since = self.stalled_since.take().unwrap_or_else(Instant::now);
        match prospect {
            Prospect::Running => {}
            Prospect::Stalled(_) if stalled_since.elapsed() < STALL_LIMIT => {
                self.stalled_since = Some(stalled_since)
            }
            Prospect::Stalled(verdict) | Prospect::Over(verdict) => {
                self.shared.state(Fact::Verdict(verdict))
            }
        }
        verdict
    }
}
