//! What a backend must do for a `ProcessGroup`.

mod arbiter;
mod checked;
mod credit;
mod deadline;
mod inbox;
mod matching;
mod posted;
mod state;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::arbiter::{Arbiter, Request, Table};
pub use self::checked::Checked;
pub use self::credit::allowance;
pub use self::deadline::{Deadline, MAX_SLEEP, Start};
pub use self::inbox::{Arrival, Inbox, Patience, Pattern};
pub use self::matching::Matcher;
pub use self::posted::Posted;
pub use self::state::{Control, GroupState, LINKS_AT_ONCE, Wait, Waits};
use crate::buffer::View;
use crate::call::{Call, Collective, Message};
use crate::failure::Fault;

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub name: &'static str,
    pub device_buffers: bool,
    pub shrink: bool,
    /// Whether [`Backend::vet`] ever refuses anything. If not, the group does not call it.
    pub vets: bool,
    /// Whether the backend calls [`Deadline::begin`] itself, before it waits for anything. If not,
    /// the group does so before it hands a call over.
    pub publishes_first: bool,
}

/// What a caller is about to ask of a backend.
#[derive(Clone, Copy, Debug)]
pub enum Intent<'a> {
    Collective { collective: Collective<'a>, input: Option<View<'a>>, output: View<'a> },
    Transfer(&'a [Message<'a>]),
    Post(&'a Message<'a>),
    Closure,
    Subgroup,
}

/// Why a backend refuses an [`Intent`]. The text says what to do instead.
#[derive(Debug)]
pub enum Refusal {
    Unsupported(String),
    Invalid(String),
}

/// Carries a device's order of work from the thread that queues a closure to the worker.
pub trait Handoff: Send {
    /// Runs on the worker before the closure, and puts the device's earlier work ahead of it.
    fn begin(&mut self) -> Result<(), Fault>;

    /// Runs on the worker after the closure, and waits for what that left running on the device.
    fn end(&mut self, deadline: &mut Deadline) -> Result<(), Fault>;
}

/// Identifies a posted transfer. A later one is greater.
pub type Ticket = u64;

/// One group's data plane.
///
/// Collectives arrive one at a time and in order; transfers come from any thread at any time. A
/// method that returns has let go of the buffers it borrowed. A backend learns of an abort through
/// [`GroupState::on_failure`].
pub trait Backend: fmt::Debug + Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// May refuse a call. It runs on the caller's thread, before the call is numbered or anything
    /// is sent.
    fn vet(&self, _: Intent<'_>) -> Result<(), Refusal> {
        Ok(())
    }

    /// Captures the device's order of work, if there is a device. It runs on the thread that queues
    /// a closure.
    fn hand_off(&self) -> Option<Box<dyn Handoff>> {
        None
    }

    /// What carries the bytes to a member, for people to read.
    fn transport_to(&self, rank: usize) -> &'static str;

    /// Connects to the other members. It comes before any call, and succeeds only once every member
    /// has entered it.
    fn connect(&self, deadline: &mut Deadline) -> Result<(), Fault>;

    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault>;

    /// Runs the messages concurrently until all are complete.
    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault>;

    /// Starts a transfer that progresses by itself, and that the backend must
    /// [complete](Posted::complete).
    fn post(&self, transfer: Posted, deadline: Deadline) -> Ticket;

    /// Makes progress on the calling thread until a posted transfer ends or `until` passes.
    fn drive(&self, ticket: Ticket, until: Option<Instant>);

    /// Withdraws a posted receive, unless a message has matched it.
    fn cancel(&self, ticket: Ticket) -> bool;

    fn inbox(&self) -> &dyn Inbox;

    /// The backend of a group within this one, not yet connected.
    fn subgroup(&self, state: Arc<GroupState>) -> Box<dyn Backend>;

    /// [`subgroup`](Self::subgroup) for a part of a split. Every other member of this group is
    /// about to connect a part too, or to [skip](Self::skip_split) the split.
    fn split(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        self.subgroup(state)
    }

    /// Does what a split needs of a rank that is in none of its parts.
    fn skip_split(&self, _: &mut Deadline) -> Result<(), Fault> {
        Ok(())
    }

    /// Waits for work that `execute` left running on a device.
    fn synchronize(&self, deadline: &mut Deadline) -> Result<(), Fault>;

    /// Waits until the posted sends have ended, for at most `limit`.
    fn flush(&self, limit: Duration);

    /// Waits until the peers' hosts have the messages whose sends have ended. A backend whose
    /// library does not tell leaves that to the library's own shutdown.
    fn deliver(&self, _: &mut Deadline) -> Result<(), Fault> {
        Ok(())
    }

    /// Frees the resources of a group that is poisoned or marked as closed. Bounded in time.
    fn close(&self);

    /// Waits after [`close`](Self::close), for at most `limit`, for a library that sends the last
    /// of its data while it frees a group.
    fn linger(&self, _limit: Duration) -> crate::Result<()> {
        Ok(())
    }
}
