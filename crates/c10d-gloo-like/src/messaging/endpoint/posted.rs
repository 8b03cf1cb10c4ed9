//! Transfers that run while their caller does something else.

#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::Status;
use c10d_core::backend::{Deadline, GroupState, MAX_SLEEP, Posted, Ticket};
use c10d_core::failure::Fault;

use super::watch::Line;
use super::{Endpoint, State};
use crate::messaging::engine::Engine;
use crate::messaging::request::Transfer;

/// A posted transfer that has not ended.
pub(super) struct Pending {
    /// The engine's request, which points into `posted`. It is `None` once the transfer has met a
    /// fault, and is waiting for the control plane to name the cause.
    request: Option<usize>,
    posted: Posted,
    group: Arc<GroupState>,
    deadline: Deadline,
    line: Line,
    /// When it was posted, in the watch's running time.
    since: Duration,
}

impl State {
    /// Ends a posted transfer, and queues its completion. Nothing else may remove an entry from
    /// `posted`, because the engine's request must be removed before the buffer goes back.
    fn finish(&mut self, ticket: Ticket, outcome: Result<Status, Fault>) {
        let Some(pending) = self.posted.get_mut(&ticket) else { return };
        if let Some(id) = pending.request.take() {
            pending.posted.arrival = self.engine.ledger.requests[id].arrival;
            self.engine.remove(id);
        }
        // Only now, so that a panic in the engine cannot free the buffer under its request.
        if let Some(pending) = self.posted.remove(&ticket) {
            self.watch.remove(pending.line, ticket);
            self.finished.push((pending.posted, outcome));
        }
        self.engine.ledger.changed = true;
    }

    /// Removes a transfer's request and reports its fault. The transfer ends when its group fails.
    fn report(&mut self, ticket: Ticket, fault: &Fault) {
        let Some(Pending { request, group, deadline, .. }) = self.posted.get_mut(&ticket) else {
            return;
        };
        if let Some(id) = request.take() {
            self.engine.remove(id);
        }
        if let Some(suspicion) = fault.suspicion(group.rank()) {
            group.control.investigate(group.clone(), deadline.call_id, suspicion);
        }
    }

    pub(super) fn collect_ended(&mut self) {
        if self.engine.ledger.ended.is_empty() {
            return;
        }
        for ticket in mem::take(&mut self.engine.ledger.ended) {
            let Some(Pending { request: Some(id), group, deadline, .. }) = self.posted.get(&ticket)
            else {
                continue;
            };
            let request = &self.engine.ledger.requests[*id];
            match request.result(group, deadline.call_id) {
                Some(Ok((peer, len))) => {
                    self.finish(ticket, Ok(Status::new(peer, request.transfer.key.tag, len)))
                }
                Some(Err(fault)) => self.report(ticket, &fault),
                None => {}
            }
        }
    }

    pub(super) fn fail_posted(&mut self, group: u64) {
        let tickets: Vec<_> = self.watch.of_group(group).collect();
        for ticket in tickets {
            self.finish(ticket, Err(Fault::Poisoned));
        }
    }
}

impl Endpoint {
    pub(crate) fn post(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        posted: Posted,
        mut deadline: Deadline,
    ) -> Ticket {
        let mut guard = self.enter();
        let state = &mut *guard.state;
        // A group's posted transfers are ended after it has failed, and under the lock. So
        // either this check sees the failure or the failure finds this transfer.
        if group.failure().is_some() {
            state.finished.push((posted, Err(Fault::Poisoned)));
            return state.engine.ledger.tick();
        }
        let now = Instant::now();
        let due = now + deadline.remaining().min(MAX_SLEEP);
        // A panic in the engine must leak the buffer, and not free it under the request.
        let mut posted = ManuallyDrop::new(posted);
        let transfer = Transfer::of(group, posted.message());
        // SAFETY: only the lifetime changes. The buffer stays in place when `posted` moves, and
        // `posted.message()` is not called again, so the request has the only borrow of the buffer.
        // `State::finish` removes the request before it gives `posted` up.
        let transfer = unsafe { mem::transmute::<Transfer<'_>, Transfer<'static>>(transfer) };
        let line = Line::of(&transfer, &deadline);
        let id = state.engine.start(transfer, true);
        let ticket = state.engine.ledger.requests[id].time;
        let posted = ManuallyDrop::into_inner(posted);
        state.watch.add(line, ticket, &deadline);
        let since = state.watch.running_time(now);
        let pending =
            Pending { request: Some(id), posted, group: group.clone(), deadline, line, since };
        state.posted.insert(ticket, pending);
        state.next_deadline_check =
            Some(state.next_deadline_check.map_or(due, |next| next.min(due)));
        state.engine.progress();
        state.collect_ended();
        ticket
    }

    /// Checks the posted transfers' deadlines if a check is due, and returns the time until the
    /// next.
    pub(super) fn check_deadlines(&self, state: &mut State) -> Option<Duration> {
        let now = Instant::now();
        if state.next_deadline_check.is_some_and(|due| due <= now) {
            let mut limit = MAX_SLEEP;
            let mut faults = Vec::new();
            let running_time = state.watch.running_time(now);
            for ticket in state.watch.due() {
                let Some(pending) = state.posted.get_mut(&ticket) else { continue };
                let Some(id) = pending.request else { continue };
                pending.deadline.catch_up(running_time - pending.since);
                match self.check(&mut state.engine, &pending.group, &mut pending.deadline, &[id]) {
                    Ok(allowed) => limit = limit.min(allowed),
                    Err(fault) => faults.push((ticket, fault)),
                }
            }
            for (ticket, fault) in faults {
                state.report(ticket, &fault);
            }
            // Every check visits all lines, so one at each line's own deadline would take
            // quadratic work. So checks are at least a tenth of `MAX_SLEEP` apart.
            state.next_deadline_check =
                (!state.posted.is_empty()).then(|| now + limit.max(MAX_SLEEP / 10));
        }
        state.next_deadline_check.map(|due| due.saturating_duration_since(now))
    }

    pub(crate) fn cancel(self: &Arc<Self>, ticket: Ticket) -> bool {
        self.withdraw(ticket, Engine::cancel)
    }

    pub(crate) fn abandon(self: &Arc<Self>, ticket: Ticket) {
        self.withdraw(ticket, Engine::abandon);
    }

    /// Ends a receive as cancelled, if `take_out` takes its request out of the engine.
    fn withdraw(
        self: &Arc<Self>,
        ticket: Ticket,
        take_out: fn(&mut Engine, usize) -> bool,
    ) -> bool {
        self.update(|state| {
            let Some(pending) = state.posted.get_mut(&ticket) else { return false };
            let is_cancelled =
                pending.request.take_if(|id| take_out(&mut state.engine, *id)).is_some();
            if is_cancelled {
                state.finish(ticket, Err(Fault::Cancelled));
            }
            is_cancelled
        })
    }

    pub(crate) fn drive(self: &Arc<Self>, ticket: Ticket, until: Option<Instant>) {
        self.drive_while(until, |state| state.posted.contains_key(&ticket));
    }

    pub(crate) fn flush(self: &Arc<Self>, group: u64, limit: Duration) {
        let is_sending = |state: &State| state.watch.has_sends(group);
        self.drive_while(Instant::now().checked_add(limit), is_sending);
    }

    fn drive_while(self: &Arc<Self>, until: Option<Instant>, is_pending: impl Fn(&State) -> bool) {
        let left =
            || until.map_or(MAX_SLEEP, |until| until.saturating_duration_since(Instant::now()));
        let outcome =
            |state: &mut State| (!is_pending(state) || left().is_zero()).then_some(Ok(()));
        // The progress thread checks the deadlines, so this wait has no fault of its own.
        let _ = self.wait(&mut self.enter().state, outcome, |_| Ok(left()));
    }
}
