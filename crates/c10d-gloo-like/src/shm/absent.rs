//! What stands in for `shm/mod.rs` when the `shm` feature is off.
//!
//! No listener can be made, so no rank has neighbours and the other types have no values.

use std::io;
use std::sync::Arc;

use c10d_control::handshake::Failure;
use c10d_core::backend::{Control, Deadline, GroupState};
use c10d_core::call::Stamp;
use c10d_core::failure::Fault;

use crate::collectives::Inboxes;
use crate::links::Link;
use crate::messaging::Endpoint;

pub(crate) const AVAILABLE: bool = false;

fn switched_off() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "the `shm` feature is off")
}

#[derive(Debug)]
pub(crate) enum Listener {}

impl Listener {
    pub(crate) fn bind() -> io::Result<Self> {
        Err(switched_off())
    }

    pub(crate) fn address(&self) -> String {
        match *self {}
    }
}

pub(crate) fn serve(_: &Arc<Endpoint>, listener: Listener) {
    match listener {}
}

pub(crate) async fn dial(_: &Endpoint, _: usize) -> Result<Option<Box<dyn Link>>, Failure> {
    Err(Failure::Fatal(switched_off()))
}

#[derive(Debug, Default)]
pub(crate) struct Neighbourhood {}

impl Neighbourhood {
    pub(crate) fn check_lifelines(&self, _: &dyn Control) {}
}

pub(crate) enum Lifeline {}

impl Lifeline {
    pub(crate) fn hold_during(&self, _: impl FnOnce()) {
        match *self {}
    }
}

pub(crate) fn capacity(_: usize) -> usize {
    0
}

pub(crate) enum Attachment {}

impl Attachment {
    pub(crate) fn offer(_: &Arc<Endpoint>, _: &GroupState, _: usize) -> io::Result<Self> {
        Err(switched_off())
    }

    pub(crate) fn fetch(
        _: &Arc<Endpoint>,
        _: &Arc<GroupState>,
        _: usize,
        _: usize,
        _: &mut Deadline,
    ) -> Result<io::Result<Self>, Fault> {
        Ok(Err(switched_off()))
    }
}

#[derive(Debug)]
pub(crate) enum Seat {}

impl Seat {
    pub(crate) fn new(attachment: Attachment, _: &GroupState, _: &[usize]) -> Result<Self, Fault> {
        match attachment {}
    }

    pub(crate) fn share_lifelines(&self, _: &Endpoint) -> Lifeline {
        match *self {}
    }

    pub(crate) fn seat(&self) -> usize {
        match *self {}
    }

    pub(crate) fn ranks(&self) -> &[usize] {
        match *self {}
    }

    pub(crate) fn outbox(&mut self, _: usize) -> Result<&mut [u8], Fault> {
        match *self {}
    }

    pub(crate) fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
        match *self {}
    }

    pub(crate) fn step(
        &mut self,
        _: Stamp,
        _: &Endpoint,
        _: &Arc<GroupState>,
        _: &mut Deadline,
    ) -> Result<(), Fault> {
        match *self {}
    }
}

/// With sockets alone, a waiter polls for about one round trip and then sleeps. Crowded ranks sleep
/// at once, because a yield may cost them a whole time slice.
pub(crate) struct WaitPolicy(u32);

impl WaitPolicy {
    pub(crate) fn new(crowded: bool) -> Self {
        Self(if crowded { 0 } else { 64 })
    }

    pub(crate) fn backoff(&self) -> Self {
        Self(self.0)
    }

    pub(crate) fn snooze(&mut self) -> bool {
        self.0.checked_sub(1).map(|left| self.0 = left).is_some()
    }
}
