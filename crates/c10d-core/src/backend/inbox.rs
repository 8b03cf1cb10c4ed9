//! The messages that have come to a rank and that no receive has taken.

use std::time::Instant;

use c10d_kernels::DType;

use super::{Deadline, Ticket};
use crate::call::{Channel, Message, Status};
use crate::failure::Fault;

/// Which of a program's messages to look for. `None` is any.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub source: Option<usize>,
    pub tag: Option<u32>,
}

impl Pattern {
    /// What a program's receive waits for.
    pub(crate) fn of(message: &Message<'_>) -> Option<Self> {
        let is_receive = message.channel == Channel::User && !message.payload.is_send();
        is_receive.then_some(Self { source: message.peer, tag: Some(message.tag) })
    }

    /// The least and the greatest tag that fit.
    pub fn tags(&self) -> [u32; 2] {
        self.tag.map_or([0, u32::MAX], |tag| [tag; 2])
    }
}

/// A message that has come, if perhaps not all its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub source: usize,
    pub channel: Channel,
    pub tag: u32,
    pub dtype: DType,
    pub count: usize,
    /// Its place among this rank's messages, which no other has.
    pub time: u64,
}

impl Arrival {
    pub(crate) fn status(&self) -> Status {
        Status::new(self.source, self.tag, if self.dtype == DType::Object { 1 } else { self.count })
    }
}

/// How long to wait for a message.
#[derive(Debug)]
pub enum Patience<'a> {
    /// Until this time, if there is one. Nothing but the group's failure is a fault.
    Until(Option<Instant>),
    /// As a receive would.
    Deadline(&'a mut Deadline),
}

/// One group's messages in host memory.
pub trait Inbox {
    /// The oldest message that fits. It stays where it is.
    fn peek(&self, pattern: Pattern, patience: Patience<'_>) -> Result<Option<Arrival>, Fault>;

    /// Runs a receive if it would get the message of this `time`, and tells whether it did.
    fn take(
        &self,
        time: u64,
        receive: &mut Message<'_>,
        deadline: &mut Deadline,
    ) -> Result<bool, Fault>;

    /// Cancels a posted receive, unless it has ended. A message that has matched it goes back to its place.
    fn abandon(&self, ticket: Ticket);

    /// Returns to its place a message that has been received.
    fn put_back(&self, arrival: Arrival, bytes: Vec<u8>);

    /// The tags of the program's messages from `source`, or from anyone.
    fn tags(&self, source: Option<usize>) -> Vec<u32>;
}
