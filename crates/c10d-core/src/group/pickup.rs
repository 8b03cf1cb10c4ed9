//! Posted receives that can be taken back without losing a message.
//!
//! A task may stop awaiting a receive at any moment, as on a timeout. By then the receive may have no
//! message, part of one, or all of it. An object takes several receives, one after another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Group;
use super::claim::{Abandon, Claim};
use super::work::Slot;
use crate::backend::{Arrival, Ticket};

/// How long a drop waits for a receive that is just ending on another thread, so that the next receive
/// finds the message in its place. It has a limit because that thread may be this one.
const PATIENCE: Duration = Duration::from_secs(5);

/// One call's receives.
pub(super) struct Pickup<T, E> {
    pub(super) group: Arc<Group>,
    pub(super) slot: Arc<Slot<T, E>>,
    bytes_of: fn(T) -> Option<Vec<u8>>,
    is_abandoned: AtomicBool,
    tickets: Mutex<SmallVec<[Ticket; 2]>>,
    pub(super) received: Arc<Mutex<Received>>,
}

#[derive(Default)]
pub(super) struct Received {
    /// An object's header and pieces.
    pub(super) object: Vec<(Arrival, Vec<u8>)>,
    /// The message whose bytes are in the slot.
    pub(super) buffer: Option<Arrival>,
}

impl<T: Send + 'static, E: Send + 'static> Pickup<T, E> {
    pub(super) fn new(group: &Arc<Group>, bytes_of: fn(T) -> Option<Vec<u8>>) -> Arc<Self> {
        Arc::new(Self {
            group: group.clone(),
            slot: Slot::new(),
            bytes_of,
            is_abandoned: false.into(),
            tickets: Mutex::default(),
            received: Arc::default(),
        })
    }

    pub(super) fn claim(self: Arc<Self>, is_armed: bool) -> Claim {
        Claim { pickup: Some(self), is_armed }
    }

    pub(super) fn note_posted(&self, ticket: Ticket) {
        self.tickets.lock().push(ticket);
        if self.is_abandoned.load(Ordering::SeqCst) {
            self.group.backend.inbox().abandon(ticket);
        }
    }

    /// If the work has been dropped and its slot filled, puts back what it has received. Whoever does
    /// either of those calls this.
    pub(super) fn settle(&self) {
        if !self.is_abandoned.load(Ordering::SeqCst) {
            return;
        }
        // The lock makes a drop wait for a completion that has come here first.
        let mut received = self.received.lock();
        let Poll::Ready(bytes) = self.slot.withdraw(self.bytes_of) else { return };
        let Received { object, buffer } = std::mem::take(&mut *received);
        if self.group.state.failure().is_none() {
            // The header goes last, so that whoever takes it finds the pieces in their order.
            for (arrival, bytes) in buffer.zip(bytes).into_iter().chain(object.into_iter().rev()) {
                self.group.backend.inbox().put_back(arrival, bytes);
            }
        }
    }
}

impl<T: Send + 'static, E: Send + 'static> Abandon for Pickup<T, E> {
    fn abandon(&self) {
        if self.group.fork_epoch.is_inherited() {
            return;
        }
        self.is_abandoned.store(true, Ordering::SeqCst);
        let tickets = self.tickets.lock().clone();
        tickets.into_iter().for_each(|ticket| self.group.backend.inbox().abandon(ticket));
        self.slot.wait_for(PATIENCE);
        self.settle();
    }

    fn latest(&self) -> Option<Ticket> {
        self.tickets.lock().iter().copied().max()
    }
}
