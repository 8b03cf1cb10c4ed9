//! Transfers that run while their caller does something else, and the thread that moves them.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::{Completion, Deadline, GroupState, MAX_SLEEP, Ticket};
use c10d_core::call::{Message, Payload};
use c10d_core::failure::Fault;
use c10d_core::{Error, Status};
use c10d_sys::process;

use super::{Engine, Transfer};
use crate::wait::{Absences, Pace, awaited};

/// How long the thread stays when it has nothing to do.
const IDLE_LIMIT: Duration = Duration::from_secs(1);

struct Entry {
    group: Arc<GroupState>,
    /// `None` once it has met a fault, and waits for the control plane to name the cause.
    transfer: Option<Transfer>,
    message: Message<'static>,
    deadline: Deadline,
    absences: Absences,
    done: Completion,
}

#[derive(Default)]
pub(super) struct Posted {
    entries: BTreeMap<Ticket, Entry>,
    issued: Ticket,
    has_thread: bool,
}

impl Entry {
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

    /// It drops buffers and wakes tasks, and a panic in that code must not end our thread.
    fn finish(self, outcome: Result<Status, Fault>) {
        let done = self.done;
        let _ = panic::catch_unwind(AssertUnwindSafe(|| done(outcome)));
    }
}

impl Engine {
    pub(crate) fn post(
        self: &Arc<Self>,
        mailbox: u64,
        group: &Arc<GroupState>,
        message: Message<'static>,
        deadline: Deadline,
        done: Completion,
        stack_size: usize,
    ) -> Ticket {
        let mut posted = self.posted.lock();
        let started = (!posted.has_thread).then(|| {
            let engine = self.clone();
            process::spawn("c10d-progress", stack_size, move || engine.attend())
                .map_err(Error::from)
        });
        posted.has_thread |= matches!(started, Some(Ok(_)));
        let transfer = started
            .transpose()
            .and_then(|_| Transfer::start(&mut self.state.lock(), mailbox, group, &message));
        let mut entry = Entry {
            group: group.clone(),
            transfer: None,
            message,
            deadline,
            absences: Absences::default(),
            done,
        };
        posted.issued += 1;
        let ticket = posted.issued;
        match transfer {
            Ok(transfer) => {
                entry.transfer = Some(transfer);
                posted.entries.insert(ticket, entry);
                self.work.notify_one();
            }
            Err(error) => {
                drop(posted);
                group.diagnose(entry.deadline.call_id, &error.into());
                entry.finish(Err(Fault::Poisoned));
            }
        }
        ticket
    }

    fn attend(&self) {
        let mut pace = Pace::new();
        loop {
            let mut posted = self.posted.lock();
            if posted.entries.is_empty() {
                self.work.wait_while_for(
                    &mut posted,
                    |posted| posted.entries.is_empty(),
                    IDLE_LIMIT,
                );
                posted.has_thread = !posted.entries.is_empty();
                if !posted.has_thread {
                    return;
                }
                pace = Pace::new();
            }
            drop(posted);
            pace.pause(self.advance_posted(), MAX_SLEEP);
        }
    }

    /// Steps every posted transfer once, and returns the count of progress.
    fn advance_posted(&self) -> u64 {
        let mut posted = self.posted.lock();
        let mut state = self.state.lock();
        let polled = if posted.entries.is_empty() { Ok(()) } else { state.poll() };
        for entry in posted.entries.values_mut().filter(|entry| entry.group.failure().is_none()) {
            let Entry { group, transfer: Some(transfer), message, deadline, absences, .. } = entry
            else {
                continue;
            };
            let outcome = polled.clone().map_err(Fault::from).and_then(|()| {
                transfer.step(&mut state, group, deadline.call_id, message)?;
                if transfer.status().is_none() {
                    deadline.check(group, || {
                        absences.note(
                            group,
                            awaited(group, message.peer).collect(),
                            message.peer.is_none(),
                        )
                    })?;
                    absences.check(group, state.mailbox(transfer.mailbox))?;
                }
                Ok(())
            });
            outcome.unwrap_or_else(|fault| entry.report(&fault));
        }
        let progress = state.progress;
        let ended: Vec<_> =
            posted.entries.extract_if(.., |_, entry| entry.outcome().is_some()).collect();
        drop((state, posted));
        for (_, entry) in ended {
            let outcome = entry.outcome().unwrap_or(Err(Fault::Poisoned));
            entry.finish(outcome);
        }
        progress
    }

    /// Lends the calling thread to the posted transfers, while one of them is `awaited`.
    fn help(&self, until: Option<Instant>, is_awaited: impl Fn(&Posted) -> bool) {
        let mut pace = Pace::new();
        while is_awaited(&self.posted.lock()) {
            let progress = self.advance_posted();
            let left =
                until.map_or(MAX_SLEEP, |until| until.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return;
            }
            pace.pause(progress, left);
        }
    }

    pub(crate) fn drive(&self, ticket: Ticket, until: Option<Instant>) {
        self.help(until, |posted| posted.entries.contains_key(&ticket));
    }

    /// Waits for a group's posted sends; and once it has failed, for its receives too.
    pub(crate) fn flush(&self, group: &Arc<GroupState>, limit: Duration) {
        let is_due = |entry: &Entry| {
            matches!(entry.message.payload, Payload::Send(_)) || group.failure().is_some()
        };
        self.help(Instant::now().checked_add(limit), |posted| {
            posted.entries.values().any(|entry| Arc::ptr_eq(&entry.group, group) && is_due(entry))
        });
    }

    pub(crate) fn cancel(&self, ticket: Ticket) -> bool {
        let mut posted = self.posted.lock();
        let transfer = posted.entries.get(&ticket).and_then(|entry| entry.transfer.as_ref());
        let is_withdrawn =
            transfer.is_some_and(|transfer| transfer.withdraw(&mut self.state.lock()));
        let entry = is_withdrawn.then(|| posted.entries.remove(&ticket)).flatten();
        drop(posted);
        entry.map(|entry| entry.finish(Err(Fault::Cancelled))).is_some()
    }
}
