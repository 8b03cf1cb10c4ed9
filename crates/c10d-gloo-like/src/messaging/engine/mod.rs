//! All of a rank's links and requests. Nothing here blocks or takes a lock.

mod lifecycle;
mod poll;

use std::collections::HashSet;

use c10d_core::backend::allowance;
use mio::Registry;
use tokio::sync::oneshot;

use super::frame::Frame;
use super::inbound::{Context, Inbound};
use super::outbound::Outbound;
use super::request::{Ending, Ledger, Request, Transfer};
use crate::links::{Link, Loopback};

/// The state of the link to a peer; see the picture in [`messaging`](super).
enum LinkState {
    Absent,
    /// Dropping this calls the dial off.
    Dialing(#[expect(dead_code, reason = "only its drop matters")] oneshot::Receiver<()>),
    Up {
        link: Box<dyn Link>,
        /// Whether the link is registered for room to write, as well as for input.
        polls_output: bool,
    },
    Ended,
}

struct Peer {
    state: LinkState,
    inbound: Inbound,
    outbound: Outbound,
    is_active: bool,
    /// The peer was in a group that closed without a failure, so it may still be reading.
    may_be_reading: bool,
}

pub(super) struct Engine {
    rank: usize,
    allowance: usize,
    /// Where the links are registered, each with its peer's rank as the token.
    registry: Registry,
    peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have an entry in `peers`.
    known: Vec<usize>,
    /// The known ranks that may have work to do.
    active: Vec<usize>,
    pub(super) ledger: Ledger,
    /// For the endpoint to pick up: ranks to dial, each until its channel closes.
    pub(super) to_dial: Vec<(usize, oneshot::Sender<()>)>,
}

impl Engine {
    pub(super) fn new(rank: usize, world_size: usize, registry: Registry) -> Self {
        Self {
            rank,
            allowance: allowance(world_size),
            registry,
            peers: (0..world_size).map(|_| None).collect(),
            known: Vec::new(),
            active: Vec::new(),
            ledger: Ledger::default(),
            to_dial: Vec::new(),
        }
    }

    /// A peer, marked as having work to do.
    fn touch(&mut self, rank: usize) -> (&mut Peer, &mut Ledger) {
        let peer = self.peers[rank].get_or_insert_with(|| {
            self.known.push(rank);
            let state = if rank == self.rank {
                LinkState::Up { link: Box::new(Loopback::default()), polls_output: false }
            } else {
                LinkState::Absent
            };
            Box::new(Peer {
                state,
                inbound: Inbound::new(self.allowance),
                outbound: Outbound::new(self.allowance),
                is_active: false,
                may_be_reading: false,
            })
        });
        if !std::mem::replace(&mut peer.is_active, true) {
            self.active.push(rank);
        }
        self.ledger.changed = true;
        (peer, &mut self.ledger)
    }

    /// Whether nothing more will come from a rank for a group.
    pub(super) fn has_left(&self, rank: usize, group: u64) -> bool {
        self.peers[rank].as_ref().is_some_and(|peer| matches!(peer.state, LinkState::Ended))
            || self.ledger.groups.get(&group).is_some_and(|closed| closed.contains(&rank))
    }

    /// The link to a rank, if it is a ring on which no request or frame is waiting its turn.
    #[inline]
    pub(super) fn idle_ring(
        &mut self,
        rank: usize,
        group: u64,
    ) -> Option<(&mut dyn Link, &mut Inbound, &mut Outbound)> {
        if self.has_left(rank, group) || self.ledger.has_faulted(group) {
            return None;
        }
        let Peer { state: LinkState::Up { link, .. }, inbound, outbound, .. } =
            self.peers[rank].as_deref_mut()?
        else {
            return None;
        };
        (!link.is_socket() && !outbound.has_output() && !outbound.receipts.is_in_doubt())
            .then_some((&mut **link, inbound, outbound))
    }

    pub(super) fn start(&mut self, transfer: Transfer<'static>, is_posted: bool) -> usize {
        let key = transfer.key;
        let is_send = transfer.is_send();
        let named_peer = transfer.peer;
        let time = self.ledger.tick();
        let id = self.ledger.requests.insert(Request { transfer, time, is_posted, ending: None });
        let earliest =
            |&rank: &usize| Some((self.peers[rank].as_ref()?.inbound.earliest(key)?, rank));
        let earliest_sender = || self.known.iter().filter_map(earliest).min().map(|(_, rank)| rank);
        let Some(rank) = named_peer.or_else(earliest_sender) else {
            self.ledger.any.push_back(id);
            // Wake the progress thread. It may be asleep with no time limit, and must now check
            // this request's deadline.
            self.ledger.changed = true;
            return id;
        };
        let has_left = self.has_left(rank, key.group);
        let (peer, ledger) = self.touch(rank);
        let mut context = Context { peer: rank, ledger, outbound: &mut peer.outbound };
        if !is_send && peer.inbound.claim(id, &mut context) {
            return id;
        }
        if has_left {
            ledger.end(id, Ending::Gone(rank));
        } else if is_send {
            peer.outbound.push(id);
        } else {
            peer.inbound.post(id);
        }
        self.connect(rank);
        id
    }

    /// Takes a request out. Its buffer is not touched again. If the request is not complete, its
    /// group is about to fail.
    pub(super) fn remove(&mut self, id: usize) {
        if self.ledger.requests[id].ending.is_none() {
            self.withdraw(id);
            let group = self.ledger.transfer(id).key.group;
            if self.ledger.groups.contains_key(&group) {
                self.ledger.faulted.insert(group);
            }
        }
        self.ledger.requests.remove(id);
    }

    fn withdraw(&mut self, id: usize) {
        self.ledger.any.retain(|&any| any != id);
        if let Some(rank) = self.ledger.transfer(id).peer
            && let Some(peer) = &mut self.peers[rank]
        {
            peer.inbound.withdraw(id);
            peer.outbound.withdraw(id, &self.ledger);
        }
    }

    /// Takes a receive out if no message has matched it, and tells whether it did. The group stays
    /// usable.
    pub(super) fn cancel(&mut self, id: usize) -> bool {
        let peer = self.ledger.transfer(id).peer.and_then(|rank| self.peers[rank].as_ref());
        let is_unmatched =
            self.ledger.any.contains(&id) || peer.is_some_and(|peer| peer.inbound.is_unmatched(id));
        if is_unmatched {
            self.withdraw(id);
            self.ledger.requests.remove(id);
        }
        is_unmatched
    }

    /// Ends the requests that involve a rank, in one group or in all.
    fn fail(&mut self, rank: usize, group: Option<u64>, ending: &Ending) {
        let (peer, ledger) = self.touch(rank);
        peer.inbound.forget_unfinished(group, &mut peer.outbound);
        let concerned =
            |&id: &usize| group.is_none_or(|group| ledger.transfer(id).key.group == group);
        let requests = peer.inbound.requests().chain(peer.outbound.requests());
        let ids: Vec<_> = requests.filter(concerned).collect();
        for id in ids {
            self.withdraw(id);
            self.ledger.end(id, ending.clone());
        }
    }

    /// Asks a rank whether it still has the group open.
    pub(super) fn probe(&mut self, rank: usize, group: u64) {
        self.connect(rank);
        self.touch(rank).0.outbound.push_control(Frame::Probe(group));
    }

    /// Whether a rank's host has all that was sent to it in a group, or the rank wants no more.
    pub(super) fn has_delivered(&self, rank: usize, group: u64) -> bool {
        let Some(Peer { state, outbound, .. }) = self.peers[rank].as_deref() else { return true };
        let unacknowledged = || match state {
            LinkState::Up { link, .. } => link.unacknowledged(),
            _ => 0,
        };
        self.has_left(rank, group) || outbound.receipts.has_delivered(group, unacknowledged)
    }

    /// Makes a rank's host acknowledge without delay, or reset a socket that it has lost.
    pub(super) fn nudge(&mut self, rank: usize) {
        self.connect(rank);
        self.touch(rank).0.outbound.nudge();
    }

    pub(super) fn open_group(&mut self, group: u64) {
        self.ledger.groups.insert(group, HashSet::new());
    }

    /// Forgets a group. The `recipients` may still need what was sent to them in this group.
    pub(super) fn close_group(&mut self, group: u64, recipients: &[usize]) {
        self.ledger.groups.remove(&group);
        self.ledger.faulted.remove(&group);
        for peer in self.peers.iter_mut().flatten() {
            peer.inbound.forget_group(group, &mut peer.outbound);
            peer.outbound.receipts.forget(group);
        }
        for &rank in recipients {
            if let Some(peer) = &mut self.peers[rank] {
                peer.may_be_reading = true;
            }
        }
    }
}
