//! Probes, and the other calls on a group's unmatched messages.

use std::slice;
use std::time::Instant;

use c10d_core::backend::{Arrival, Deadline, Inbox, MAX_SLEEP, Patience, Pattern, Ticket};
use c10d_core::call::Message;
use c10d_core::failure::Fault;

use super::MpiBackend;
use crate::messaging::wait::Backoff;
use crate::messaging::{EngineState, Transfer};

impl MpiBackend {
    fn oldest(&self, state: &mut EngineState, pattern: Pattern) -> Option<Arrival> {
        state.mailbox(self.mailbox).heads(&self.group, pattern).min_by_key(|arrival| arrival.time)
    }

    fn peek_until(
        &self,
        pattern: Pattern,
        until: Option<Instant>,
    ) -> Result<Option<Arrival>, Fault> {
        let mut backoff = Backoff::new();
        while self.group.failure().is_none() {
            let mut state = self.job.engine.state.lock();
            state.poll()?;
            let (found, progress) = (self.oldest(&mut state, pattern), state.progress);
            drop(state);
            let left =
                until.map_or(MAX_SLEEP, |until| until.saturating_duration_since(Instant::now()));
            if found.is_some() || left.is_zero() {
                return Ok(found);
            }
            backoff.pause(progress, left.min(MAX_SLEEP));
        }
        Err(Fault::Poisoned)
    }
}

impl Inbox for MpiBackend {
    fn peek(&self, pattern: Pattern, patience: Patience<'_>) -> Result<Option<Arrival>, Fault> {
        match patience {
            Patience::Until(until) => self.peek_until(pattern, until),
            Patience::Deadline(deadline) => self.wait(deadline, None, |state, waiting_on| {
                waiting_on.push(pattern.source);
                Ok(self.oldest(state, pattern).map(Some))
            }),
        }
    }

    fn take(
        &self,
        time: u64,
        receive: &mut Message<'_>,
        deadline: &mut Deadline,
    ) -> Result<bool, Fault> {
        let mut state = self.job.engine.state.lock();
        let next =
            self.oldest(&mut state, Pattern { source: receive.peer, tag: Some(receive.tag) });
        if next.is_none_or(|next| next.time != time) {
            return Ok(false);
        }
        let transfer = Transfer::start(&mut state, self.mailbox, &self.group, receive)?;
        drop(state);
        self.complete(&mut [transfer], slice::from_mut(receive), deadline).map(|()| true)
    }

    fn abandon(&self, ticket: Ticket) {
        self.job.engine.abandon(ticket);
    }

    fn put_back(&self, arrival: Arrival, bytes: Vec<u8>) {
        self.job.engine.state.lock().mailbox(self.mailbox).put_back(
            &self.group,
            arrival,
            None,
            &bytes,
        );
    }

    fn tags(&self, source: Option<usize>) -> Vec<u32> {
        let mut state = self.job.engine.state.lock();
        let heads = state.mailbox(self.mailbox).heads(&self.group, Pattern { source, tag: None });
        heads.map(|arrival| arrival.tag).collect()
    }
}
