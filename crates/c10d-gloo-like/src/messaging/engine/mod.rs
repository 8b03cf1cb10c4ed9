//! All of a rank's links and requests. Nothing here blocks or takes a lock.

mod inbox;
mod lifecycle;
mod poll;

use std::collections::{BTreeSet, HashSet};
use std::mem;

use c10d_core::backend::allowance;
use mio::Registry;
use tokio::sync::oneshot;

use super::frame::{Frame, MatchKey};
use super::inbound::{Context, Inbound};
use super::ledger::{Body, Early, Ledger};
use super::outbound::Outbound;
use super::request::{Ending, Request, Stage, Transfer};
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
        if !mem::replace(&mut peer.is_active, true) {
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

    /// The link for a transfer, if it is a ring with nothing to send, and no early message or earlier
    /// receive has the transfer's key.
    #[inline(always)]
    pub(super) fn idle_ring(
        &mut self,
        rank: usize,
        key: MatchKey,
    ) -> Option<(&mut dyn Link, &mut Inbound, &mut Outbound)> {
        if (self.ledger.has_heard_of_closing && self.has_left(rank, key.group))
            || self.ledger.has_faulted(key.group)
            || self.ledger.unmatched.holds(key, rank)
            || self.ledger.unmatched.would_match(key, rank)
        {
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
        let request =
            Request { transfer, time, arrival: 0, is_posted, stage: Stage::Idle, ending: None };
        let id = self.ledger.requests.insert(request);
        if !is_send && let Some((rank, early)) = self.ledger.unmatched.take_message(key, named_peer)
        {
            self.claim(id, rank, early);
            return id;
        }
        match named_peer {
            Some(rank) if self.has_left(rank, key.group) => self.ledger.end(id, Ending::Gone(rank)),
            Some(rank) if is_send => {
                let (peer, ledger) = self.touch(rank);
                peer.outbound.push(id, ledger);
            }
            _ => {
                self.ledger.requests[id].stage = Stage::Unmatched;
                self.ledger.unmatched.post(key, named_peer, time, id);
            }
        }
        match named_peer {
            Some(rank) => self.connect(rank),
            // Wake the progress thread. It may be asleep with no time limit, and must now check
            // this request's deadline.
            None => self.ledger.changed = true,
        }
        id
    }

    fn claim(&mut self, id: usize, rank: usize, early: Early) {
        let (Peer { inbound, outbound, .. }, ledger) = self.touch(rank);
        inbound.claim(id, early, &mut Context { peer: rank, ledger, outbound });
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
        let request = &mut self.ledger.requests[id];
        let (rank, key, time) = (request.transfer.peer, request.transfer.key, request.time);
        let peer = rank.and_then(|rank| self.peers[rank].as_mut());
        match (mem::replace(&mut request.stage, Stage::Idle), peer) {
            (Stage::Unmatched, _) => drop(self.ledger.unmatched.withdraw(key, rank, time)),
            (Stage::Receiving(message), Some(peer)) => peer.inbound.withdraw(id, message),
            (Stage::Idle, _) | (_, None) => {}
            (_, Some(peer)) => peer.outbound.withdraw(id, &self.ledger),
        }
    }

    /// Takes a receive out if no message has matched it, and tells whether it did. The group stays
    /// usable.
    pub(super) fn cancel(&mut self, id: usize) -> bool {
        let is_unmatched = self.ledger.requests[id].stage == Stage::Unmatched;
        if is_unmatched {
            self.withdraw(id);
            self.ledger.requests.remove(id);
        }
        is_unmatched
    }

    /// Ends the requests with a rank that are `concerned`, and returns their groups.
    fn end_requests(
        &mut self,
        rank: usize,
        ending: &Ending,
        concerned: impl Fn(&Request) -> bool,
    ) -> BTreeSet<u64> {
        let is_open = |it: &Request| it.transfer.peer == Some(rank) && it.stage != Stage::Idle;
        let requests = self.ledger.requests.iter().filter(|(_, it)| is_open(it) && concerned(it));
        let ids: Vec<usize> = requests.map(|(id, _)| id).collect();
        for &id in &ids {
            self.withdraw(id);
            self.ledger.end(id, ending.clone());
        }
        ids.into_iter().map(|id| self.ledger.transfer(id).key.group).collect()
    }

    /// Gives up on the early messages that a rank has yet to finish, in one group or in all.
    fn lose_unfinished(&mut self, rank: usize, group: Option<u64>) {
        let (peer, ledger) = self.touch(rank);
        peer.inbound.forget_unfinished(group, &mut peer.outbound);
        ledger.unmatched.retain_messages(|sender, early| {
            let is_concerned =
                sender == rank && group.is_none_or(|it| it == early.envelope.key.group);
            if is_concerned && !matches!(early.body, Body::Held(_)) {
                early.body = Body::Lost;
            }
            true
        });
    }

    /// Ends all that involves a rank, in one group or in all.
    fn fail(&mut self, rank: usize, group: Option<u64>, ending: &Ending) {
        self.lose_unfinished(rank, group);
        self.end_requests(rank, ending, |it| {
            group.is_none_or(|group| it.transfer.key.group == group)
        });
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

    /// Puts the socket to a rank to the test, if there is one.
    pub(super) fn test_socket(&mut self, rank: usize) {
        if self.peers[rank].as_deref().is_some_and(Peer::has_socket) {
            self.touch(rank).0.outbound.receipts.begin_test();
            self.nudge(rank);
        }
    }

    /// Whether a link is still being tested, or mended.
    pub(super) fn is_unproven(&self, rank: usize) -> bool {
        self.peers[rank].as_deref().is_some_and(|Peer { state, outbound, .. }| match state {
            LinkState::Up { link, .. } => !outbound.receipts.is_sound(|| link.unacknowledged()),
            LinkState::Dialing(_) => true,
            LinkState::Absent | LinkState::Ended => false,
        })
    }

    pub(super) fn open_group(&mut self, group: u64) {
        self.ledger.groups.insert(group, HashSet::new());
    }

    /// Forgets a group. The `recipients` may still need what was sent to them in this group.
    pub(super) fn close_group(&mut self, group: u64, recipients: &[usize]) {
        self.ledger.groups.remove(&group);
        self.ledger.faulted.remove(&group);
        self.ledger.unmatched.retain_messages(|sender, early| {
            let is_kept = early.envelope.key.group != group;
            if let (false, Body::Held(_), Some(peer)) =
                (is_kept, &early.body, &mut self.peers[sender])
                && early.is_charged
            {
                peer.inbound.free(early.envelope.len, &mut peer.outbound);
            }
            is_kept
        });
        for peer in self.peers.iter_mut().flatten() {
            peer.inbound.forget_unfinished(Some(group), &mut peer.outbound);
            peer.outbound.receipts.forget(group);
        }
        for &rank in recipients {
            if let Some(peer) = &mut self.peers[rank] {
                peer.may_be_reading = true;
            }
        }
    }
}
