//! Transfers that run while their caller does something else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::Status;
use c10d_core::backend::{Completion, Deadline, GroupState, MAX_SLEEP, Ticket};
use c10d_core::failure::Fault;

use super::endpoint::{Endpoint, State};
use super::request::Transfer;

pub(super) struct Posted {
    /// `None` once it has met a fault, and waits for the control plane to name the cause.
    request: Option<usize>,
    is_send: bool,
    group: Arc<GroupState>,
    deadline: Deadline,
    done: Completion,
}

/// A completion that is due.
pub(super) struct Finished(Completion, Result<Status, Fault>);

impl Finished {
    /// It drops buffers and wakes tasks, and a panic in that code must not end our threads.
    pub(super) fn deliver(self) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (self.0)(self.1)));
    }
}

impl State {
    fn finish(&mut self, ticket: Ticket, result: Result<Status, Fault>) {
        if let Some(posted) = self.posted.remove(&ticket) {
            posted.request.into_iter().for_each(|id| self.engine.remove(id));
            self.finished.push(Finished(posted.done, result));
            self.engine.ledger.changed = true;
        }
    }

    fn report(&mut self, ticket: Ticket, fault: &Fault) {
        let Some(Posted { request, group, deadline, .. }) = self.posted.get_mut(&ticket) else {
            return;
        };
        request.take().into_iter().for_each(|id| self.engine.remove(id));
        if let Some(suspicion) = fault.suspicion(group.rank()) {
            group.control.investigate(group.clone(), deadline.call_id, suspicion);
        }
    }

    pub(super) fn collect_ended(&mut self) {
        if self.engine.ledger.ended.is_empty() {
            return;
        }
        for ticket in std::mem::take(&mut self.engine.ledger.ended) {
            let Some(Posted { request: Some(id), group, deadline, .. }) = self.posted.get(&ticket)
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
        let of_group = self.posted.iter().filter(|(_, posted)| posted.group.identity.id == group);
        for ticket in of_group.map(|(&ticket, _)| ticket).collect::<Vec<_>>() {
            self.finish(ticket, Err(Fault::Poisoned));
        }
    }
}

impl Endpoint {
    pub(crate) fn post(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        transfer: Transfer<'static>,
        deadline: Deadline,
        done: Completion,
    ) -> Ticket {
        let mut visit = self.visit();
        let state = &mut *visit.state;
        // Checked under the lock, which the group's failure takes to end what was posted before.
        if group.failure().is_some() {
            state.finished.push(Finished(done, Err(Fault::Poisoned)));
            return state.engine.ledger.tick();
        }
        let (is_send, due) =
            (transfer.is_send(), Instant::now() + deadline.remaining().min(MAX_SLEEP));
        let id = state.engine.start(transfer, true);
        let ticket = state.engine.ledger.requests[id].time;
        state.posted.insert(
            ticket,
            Posted { request: Some(id), is_send, group: group.clone(), deadline, done },
        );
        state.next_review = Some(state.next_review.map_or(due, |next| next.min(due)));
        state.engine.progress(&self.epoll);
        state.collect_ended();
        ticket
    }

    /// Looks at the posted transfers' deadlines if that is due, and tells when it next is.
    pub(super) fn review(&self, state: &mut State) -> Option<Duration> {
        let now = Instant::now();
        if state.next_review.is_some_and(|due| due <= now) {
            let (mut limit, mut faults) = (MAX_SLEEP, Vec::new());
            for (&ticket, Posted { request, group, deadline, .. }) in
                state.posted.iter_mut().filter(|(_, posted)| posted.request.is_some())
            {
                match self.check(&mut state.engine, group, deadline, request.as_slice()) {
                    Ok(allowed) => limit = limit.min(allowed),
                    Err(fault) => faults.push((ticket, fault)),
                }
            }
            faults.iter().for_each(|(ticket, fault)| state.report(*ticket, fault));
            // Reviewing many transfers at each one's own time would take quadratic work.
            state.next_review = (!state.posted.is_empty()).then(|| now + limit.max(MAX_SLEEP / 10));
        }
        state.next_review.map(|due| due.saturating_duration_since(now))
    }

    pub(crate) fn cancel(self: &Arc<Self>, ticket: Ticket) -> bool {
        self.update(|state| {
            let request = state.posted.get_mut(&ticket).map(|posted| &mut posted.request);
            let is_cancelled = request
                .and_then(|request| request.take_if(|id| state.engine.cancel(*id)))
                .is_some();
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
        let is_sending = |state: &State| {
            state.posted.values().any(|posted| posted.is_send && posted.group.identity.id == group)
        };
        self.drive_while(Instant::now().checked_add(limit), is_sending);
    }

    fn drive_while(self: &Arc<Self>, until: Option<Instant>, is_pending: impl Fn(&State) -> bool) {
        let left =
            || until.map_or(MAX_SLEEP, |until| until.saturating_duration_since(Instant::now()));
        let outcome =
            |state: &mut State| (!is_pending(state) || left().is_zero()).then_some(Ok(()));
        // The progress thread keeps the deadlines, so this wait has no fault of its own.
        let _ = self.wait(&mut self.visit().state, outcome, |_| Ok(left()));
    }
}
