//! Transfers that run while their caller does something else, and the thread that moves them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::{Deadline, GroupState, MAX_SLEEP, Posted, Ticket};
use c10d_core::call::Message;
use c10d_core::failure::Fault;
use c10d_core::{Error, Status};
use c10d_sys::process;

use super::wait::{Backoff, DepartureCheck, awaited};
use super::{Engine, EngineState, Transfer};

/// How long the thread stays when it has nothing to do.
const IDLE_LIMIT: Duration = Duration::from_secs(1);

struct Entry {
    group: Arc<GroupState>,
    /// `None` after a fault, while the entry waits for the control plane to name the cause.
    transfer: Option<Transfer>,
    posted: Posted,
    deadline: Deadline,
    departures: DepartureCheck,
}

#[derive(Default)]
pub(super) struct Background {
    entries: BTreeMap<Ticket, Entry>,
    last_ticket: Ticket,
    has_thread: bool,
}

impl Entry {
    /// Does what the transfer can do without waiting, and checks its deadline if it has not ended.
    fn step(&mut self, state: &mut EngineState, polled: &Result<(), Error>) -> Result<(), Fault> {
        let Self { group, transfer: Some(transfer), posted, deadline, departures } = self else {
            return Ok(());
        };
        polled.clone()?;
        let message = &mut posted.message();
        transfer.step(state, group, deadline.call_id, message)?;
        if transfer.status().is_none() {
            deadline.check(group, || {
                let ranks = awaited(group, message.peer).collect();
                departures.note(group, ranks, message.peer.is_none())
            })?;
            departures.check(group, state.mailbox(transfer.mailbox))?;
        }
        Ok(())
    }

    fn report(&mut self, fault: &Fault) {
        self.transfer = None;
        if let Some(suspicion) = fault.suspicion(self.group.rank()) {
            self.group.control.investigate(self.group.clone(), self.deadline.call_id, suspicion);
        }
    }

    fn outcome(&self) -> Option<Result<Status, Fault>> {
        let status = self.transfer.as_ref().and_then(Transfer::status);
        status.map(Ok).or(self.group.failure().map(|_| Err(Fault::Poisoned)))
    }
}

impl Engine {
    pub(crate) fn post(
        self: &Arc<Self>,
        mailbox: u64,
        group: &Arc<GroupState>,
        mut posted: Posted,
        deadline: Deadline,
        stack_size: usize,
    ) -> Ticket {
        let mut background = self.background.lock();
        background.last_ticket += 1;
        let ticket = background.last_ticket;
        let started = self.start_thread(&mut background, stack_size).and_then(|()| {
            Transfer::start(&mut self.state.lock(), mailbox, group, &posted.message())
        });
        match started {
            Ok(transfer) => {
                let entry = Entry {
                    group: group.clone(),
                    transfer: Some(transfer),
                    posted,
                    deadline,
                    departures: DepartureCheck::default(),
                };
                background.entries.insert(ticket, entry);
                self.work.notify_one();
            }
            Err(error) => {
                drop(background);
                group.diagnose(deadline.call_id, &error.into());
                posted.complete(Err(Fault::Poisoned));
            }
        }
        ticket
    }

    fn start_thread(
        self: &Arc<Self>,
        background: &mut Background,
        stack_size: usize,
    ) -> Result<(), Error> {
        if !background.has_thread {
            let engine = self.clone();
            process::spawn("c10d-progress", stack_size, move || engine.run_progress_thread())?;
            background.has_thread = true;
        }
        Ok(())
    }

    fn run_progress_thread(&self) {
        let mut backoff = Backoff::new();
        loop {
            let mut background = self.background.lock();
            if background.entries.is_empty() {
                self.work.wait_while_for(
                    &mut background,
                    |background| background.entries.is_empty(),
                    IDLE_LIMIT,
                );
                background.has_thread = !background.entries.is_empty();
                if !background.has_thread {
                    return;
                }
                backoff = Backoff::new();
            }
            drop(background);
            let progress = self.advance_posted();
            backoff.pause(progress, MAX_SLEEP);
        }
    }

    /// Steps every posted transfer once, and returns the count of progress.
    fn advance_posted(&self) -> u64 {
        let mut background = self.background.lock();
        let mut state = self.state.lock();
        let polled = if background.entries.is_empty() { Ok(()) } else { state.poll() };
        for entry in background.entries.values_mut() {
            if entry.group.failure().is_none()
                && let Err(fault) = entry.step(&mut state, &polled)
            {
                entry.report(&fault);
            }
        }
        let progress = state.progress;
        let ended: Vec<_> =
            background.entries.extract_if(.., |_, entry| entry.outcome().is_some()).collect();
        drop(state);
        drop(background);
        for (_, mut entry) in ended {
            entry.posted.arrival = entry.transfer.as_ref().map_or(0, |transfer| transfer.arrival);
            let outcome = entry.outcome().unwrap_or(Err(Fault::Poisoned));
            entry.posted.complete(outcome);
        }
        progress
    }

    /// Advances the posted transfers on the calling thread, for as long as `is_awaited` holds.
    fn progress_while(&self, until: Option<Instant>, is_awaited: impl Fn(&Background) -> bool) {
        let mut backoff = Backoff::new();
        while is_awaited(&self.background.lock()) {
            let progress = self.advance_posted();
            let left =
                until.map_or(MAX_SLEEP, |until| until.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return;
            }
            backoff.pause(progress, left);
        }
    }

    pub(crate) fn drive(&self, ticket: Ticket, until: Option<Instant>) {
        self.progress_while(until, |background| background.entries.contains_key(&ticket));
    }

    /// Waits for a group's posted sends; and once it has failed, for its receives too.
    pub(crate) fn flush(&self, group: &Arc<GroupState>, limit: Duration) {
        let is_due = |entry: &Entry| entry.posted.is_send() || group.failure().is_some();
        self.progress_while(Instant::now().checked_add(limit), |background| {
            background
                .entries
                .values()
                .any(|entry| Arc::ptr_eq(&entry.group, group) && is_due(entry))
        });
    }

    pub(crate) fn cancel(&self, ticket: Ticket) -> bool {
        self.withdraw(ticket, |transfer, state, _, _| transfer.withdraw(state))
    }

    pub(crate) fn abandon(&self, ticket: Ticket) {
        self.withdraw(ticket, Transfer::abandon);
    }

    /// Ends a receive as cancelled, if `take_out` takes it out of its mailbox.
    fn withdraw(
        &self,
        ticket: Ticket,
        take_out: fn(&Transfer, &mut EngineState, &GroupState, &Message<'_>) -> bool,
    ) -> bool {
        let mut background = self.background.lock();
        let Some(Entry { transfer: Some(transfer), group, posted, .. }) =
            background.entries.get_mut(&ticket)
        else {
            return false;
        };
        let is_withdrawn = take_out(transfer, &mut self.state.lock(), group, &posted.message());
        if is_withdrawn && let Some(entry) = background.entries.remove(&ticket) {
            drop(background);
            entry.posted.complete(Err(Fault::Cancelled));
            return true;
        }
        false
    }
}
