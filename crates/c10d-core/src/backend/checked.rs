//! The checked wrapper, which gives any backend the CPU backend's diagnosis of mismatches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{
    Backend, Capabilities, Deadline, GroupState, Handoff, Inbox, Intent, Posted, Refusal, Ticket,
};
use crate::buffer::{View, ViewMut};
use crate::call::{Call, Collective, Counts, Message, Stamp};
use crate::failure::{Fault, Suspicion};

/// Before each collective, waits for all ranks and compares their stamps.
///
/// Both happen in one all-gather whose shape is the same whatever the call, so ranks that disagree
/// still complete it. If it times out, every rank is asked and all that are missing are named.
#[derive(Debug)]
pub struct Checked {
    inner: Box<dyn Backend>,
    state: Arc<GroupState>,
}

impl Checked {
    pub fn wrap(inner: Box<dyn Backend>, state: Arc<GroupState>) -> Box<dyn Backend> {
        Box::new(Self { inner, state })
    }
}

impl Backend for Checked {
    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        let Stamp(ours) = call.stamp;
        let mut stamps = vec![[0; 3]; self.state.size()];
        let gather_stamps = Call {
            collective: Collective::AllGather { counts: Counts::Equal(ours.len()) },
            input: Some(View::of(&ours)),
            output: ViewMut::plain(stamps.as_flattened_mut()),
            stamp: Stamp::default(),
        };
        deadline.roll_call = true;
        self.inner.execute(gather_stamps, deadline)?;
        // The call itself is still to come.
        deadline.is_instant = false;
        match stamps.iter().position(|&theirs| theirs != ours) {
            Some(rank) => Err(Suspicion::Disagrees { rank, stamp: Stamp(stamps[rank]) }.into()),
            None => self.inner.execute(call, deadline),
        }
    }

    fn subgroup(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        Self::wrap(self.inner.subgroup(state.clone()), state)
    }

    fn split(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        Self::wrap(self.inner.split(state.clone()), state)
    }

    fn skip_split(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.inner.skip_split(deadline)
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn vet(&self, intent: Intent<'_>) -> Result<(), Refusal> {
        self.inner.vet(intent)
    }

    fn hand_off(&self) -> Option<Box<dyn Handoff>> {
        self.inner.hand_off()
    }

    fn transport_to(&self, rank: usize) -> &'static str {
        self.inner.transport_to(rank)
    }

    fn connect(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.inner.connect(deadline)
    }

    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault> {
        self.inner.transfer(messages, deadline)
    }

    fn post(&self, transfer: Posted, deadline: Deadline) -> Ticket {
        self.inner.post(transfer, deadline)
    }

    fn drive(&self, ticket: Ticket, until: Option<Instant>) {
        self.inner.drive(ticket, until);
    }

    fn cancel(&self, ticket: Ticket) -> bool {
        self.inner.cancel(ticket)
    }

    fn inbox(&self) -> &dyn Inbox {
        self.inner.inbox()
    }

    fn synchronize(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.inner.synchronize(deadline)
    }

    fn flush(&self, limit: Duration) {
        self.inner.flush(limit);
    }

    fn deliver(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.inner.deliver(deadline)
    }

    fn close(&self) {
        self.inner.close();
    }

    fn linger(&self, limit: Duration) -> crate::Result<()> {
        self.inner.linger(limit)
    }
}
