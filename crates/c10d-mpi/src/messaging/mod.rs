//! Tagged messages, over the wire.
//!
//! MPI's own matching will not do: its tags are shorter than ours, it compares no types, and it
//! cannot withdraw a send. So one communicator carries the packets of all groups, and they are
//! matched here. It is never freed, which keeps a late packet out of any later communicator.

mod background;
mod mailbox;
mod packet;
mod transfer;
pub(crate) mod wait;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use c10d_core::Result;
use parking_lot::{Condvar, Mutex};

use self::background::Background;
pub(crate) use self::mailbox::Mailbox;
use self::packet::Header;
pub(crate) use self::transfer::Transfer;
use crate::native::{Comm, Wire};

pub(crate) const ON_HOST: &str = "the group lets no device buffer through to this backend";

/// Carries the messages of all groups that descend from one communicator. Peers are named by their
/// ranks in that communicator.
pub(crate) struct Engine {
    pub(crate) comm: Arc<Comm>,
    pub(crate) state: Mutex<EngineState>,
    background: Mutex<Background>,
    /// Wakes the thread that moves posted transfers.
    work: Condvar,
}

pub(crate) struct EngineState {
    wire: Wire,
    /// A packet may come before this rank has joined its group.
    mailboxes: HashMap<u64, Mailbox>,
    closed: HashSet<u64>,
    /// The number that the latest transfer was given.
    last_transfer: u64,
    /// Grows whenever anything moves.
    pub(crate) progress: u64,
}

impl Engine {
    pub(crate) fn new(comm: Comm) -> Arc<Self> {
        let comm = Arc::new(comm);
        let state = EngineState {
            wire: Wire::new(comm.clone()),
            mailboxes: HashMap::new(),
            closed: HashSet::new(),
            last_transfer: 0,
            progress: 0,
        };
        Arc::new(Self {
            comm,
            state: Mutex::new(state),
            background: Mutex::default(),
            work: Condvar::new(),
        })
    }
}

impl EngineState {
    pub(crate) fn mailbox(&mut self, id: u64) -> &mut Mailbox {
        self.mailboxes.entry(id).or_default()
    }

    /// Discards what has come for a mailbox, and what still will.
    pub(crate) fn close(&mut self, id: u64) {
        self.mailboxes.remove(&id);
        self.closed.insert(id);
    }

    fn send(&mut self, peer: usize, header: Header, payload: &[u8]) -> Result<u64> {
        self.progress += 1;
        self.wire.send(peer, header.pack(payload))
    }

    fn is_sent(&mut self, packet: u64) -> Result<bool> {
        self.wire.is_sent(packet)
    }

    /// Delivers arrived packets to their mailboxes. It stops after 64.
    pub(crate) fn poll(&mut self) -> Result<()> {
        for _ in 0..64 {
            let Some((sender, bytes)) = self.wire.poll()? else { break };
            self.progress += 1;
            if let Some(packet) = packet::Packet::unpack(sender, bytes)
                && !self.closed.contains(&packet.header.mailbox)
            {
                self.mailbox(packet.header.mailbox).deliver(packet);
            }
        }
        Ok(())
    }
}
