//! All of a rank's links and requests. Nothing here blocks or takes a lock.

use std::collections::HashSet;
use std::io;

use c10d_core::Error;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::frame::Frame;
use super::inbound::{Context, Inbound};
use super::link::{Link, Loopback};
use super::outbound::Outbound;
use super::request::{Ledger, Order, Outcome, Request};

/// How many bytes of early messages a rank holds for one peer, and for all together.
const PEER_ALLOWANCE: usize = 64 << 20;
const TOTAL_ALLOWANCE: usize = 1 << 30;

enum Wire {
    Absent,
    Dialing,
    Up { link: Box<dyn Link>, polls_output: bool },
    Ended,
}

struct Peer {
    wire: Wire,
    inbound: Inbound,
    outbound: Outbound,
    is_active: bool,
    /// It was in a group that closed without a failure, so all that was sent must reach it.
    is_owed: bool,
}

pub(super) struct Engine {
    rank: usize,
    allowance: usize,
    peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have an entry in `peers`.
    known: Vec<usize>,
    /// Those of them that may have work to do.
    active: Vec<usize>,
    pub(super) ledger: Ledger,
    /// Ranks to call, for the endpoint to pick up.
    pub(super) to_dial: Vec<usize>,
}

impl Engine {
    pub(super) fn new(rank: usize, world_size: usize) -> Self {
        Self {
            rank,
            allowance: PEER_ALLOWANCE.min(TOTAL_ALLOWANCE / world_size),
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
            let wire = if rank == self.rank {
                Wire::Up { link: Box::new(Loopback::default()), polls_output: false }
            } else {
                Wire::Absent
            };
            Box::new(Peer {
                wire,
                inbound: Inbound::new(self.allowance),
                outbound: Outbound::new(self.allowance),
                is_active: false,
                is_owed: false,
            })
        });
        if !std::mem::replace(&mut peer.is_active, true) {
            self.active.push(rank);
        }
        self.ledger.changed = true;
        (peer, &mut self.ledger)
    }

    /// Has the peer called unless that is done or under way. A receiver calls too, so that it
    /// notices if the sender is gone.
    fn connect(&mut self, rank: usize) {
        let (peer, _) = self.touch(rank);
        if matches!(peer.wire, Wire::Absent) {
            peer.wire = Wire::Dialing;
            self.to_dial.push(rank);
        }
    }

    /// Whether nothing more will come from a rank for a group.
    pub(super) fn has_left(&self, rank: usize, group: u64) -> bool {
        self.peers[rank].as_ref().is_some_and(|peer| matches!(peer.wire, Wire::Ended))
            || self.ledger.groups.get(&group).is_some_and(|closed| closed.contains(&rank))
    }

    /// The link to a rank, if it is a ring on which no request or frame is waiting its turn.
    #[inline]
    pub(super) fn idle_ring(
        &mut self,
        rank: usize,
        group: u64,
    ) -> Option<(&mut dyn Link, &mut Inbound, &mut Outbound)> {
        if self.has_left(rank, group) || !self.ledger.faulted.is_empty() {
            return None;
        }
        let Peer { wire: Wire::Up { link, .. }, inbound, outbound, .. } =
            self.peers[rank].as_deref_mut()?
        else {
            return None;
        };
        (!link.is_socket() && !outbound.has_output()).then_some((&mut **link, inbound, outbound))
    }

    pub(super) fn start(&mut self, order: Order<'static>, is_posted: bool) -> usize {
        let (address, is_send, named) = (order.address, order.is_send(), order.peer);
        let time = self.ledger.tick();
        let id = self.ledger.requests.insert(Request { order, time, is_posted, outcome: None });
        let earliest =
            |&rank: &usize| Some((self.peers[rank].as_ref()?.inbound.earliest(address)?, rank));
        let Some(rank) =
            named.or_else(|| self.known.iter().filter_map(earliest).min().map(|(_, rank)| rank))
        else {
            self.ledger.any.push_back(id);
            return id;
        };
        let has_left = self.has_left(rank, address.group);
        let (peer, ledger) = self.touch(rank);
        if is_send
            || !peer
                .inbound
                .claim(id, &mut Context { peer: rank, ledger, outbound: &mut peer.outbound })
        {
            match is_send {
                _ if has_left => ledger.end(id, Outcome::Gone(rank)),
                true => peer.outbound.push(id),
                false => peer.inbound.post(id),
            }
            self.connect(rank);
        }
        id
    }

    /// Takes a request out. Its buffer is not touched again. If it is not complete, its group is
    /// about to fail.
    pub(super) fn remove(&mut self, id: usize) {
        if self.ledger.requests[id].outcome.is_none() {
            self.withdraw(id);
            let group = self.ledger.order(id).address.group;
            self.ledger.faulted.extend(self.ledger.groups.contains_key(&group).then_some(group));
        }
        self.ledger.requests.remove(id);
    }

    fn withdraw(&mut self, id: usize) {
        self.ledger.any.retain(|&any| any != id);
        if let Some(peer) = self.ledger.order(id).peer.and_then(|rank| self.peers[rank].as_mut()) {
            peer.inbound.withdraw(id);
            peer.outbound.withdraw(id, &self.ledger);
        }
    }

    /// Takes a receive out if no message has matched it, which harms nothing else.
    pub(super) fn cancel(&mut self, id: usize) -> bool {
        let peer = self.ledger.order(id).peer.and_then(|rank| self.peers[rank].as_ref());
        let is_unmatched =
            self.ledger.any.contains(&id) || peer.is_some_and(|peer| peer.inbound.is_unmatched(id));
        if is_unmatched {
            self.withdraw(id);
            self.ledger.requests.remove(id);
        }
        is_unmatched
    }

    /// Ends the requests that involve a rank, in one group or in all.
    fn fail(&mut self, rank: usize, group: Option<u64>, outcome: &Outcome) {
        let (peer, ledger) = self.touch(rank);
        peer.inbound.forget_unfinished(group, &mut peer.outbound);
        let concerned =
            |&id: &usize| group.is_none_or(|group| ledger.order(id).address.group == group);
        for id in peer
            .inbound
            .requests()
            .chain(peer.outbound.requests())
            .filter(concerned)
            .collect::<Vec<_>>()
        {
            self.withdraw(id);
            self.ledger.end(id, outcome.clone());
        }
    }

    /// Asks a rank whether it still has the group open.
    pub(super) fn probe(&mut self, rank: usize, group: u64) {
        self.connect(rank);
        self.touch(rank).0.outbound.note(Frame::Probe(group));
    }

    pub(super) fn open_group(&mut self, group: u64) {
        self.ledger.groups.insert(group, HashSet::new());
    }

    /// The `creditors` may still need what was sent to them in this group.
    pub(super) fn close_group(&mut self, group: u64, creditors: &[usize]) {
        self.ledger.groups.remove(&group);
        self.ledger.faulted.remove(&group);
        for peer in self.peers.iter_mut().flatten() {
            peer.inbound.forget_group(group, &mut peer.outbound);
        }
        for &rank in creditors {
            self.peers[rank].iter_mut().for_each(|peer| peer.is_owed = true);
        }
    }

    pub(super) fn is_dialing(&self, rank: usize) -> bool {
        self.peers[rank].as_ref().is_some_and(|peer| matches!(peer.wire, Wire::Dialing))
    }

    /// Whether to take a rank's call. If both call at once, the lower rank's call stands.
    pub(super) fn admits(&self, rank: usize) -> bool {
        rank != self.rank
            && self.peers[rank].as_ref().is_none_or(|peer| {
                matches!(peer.wire, Wire::Absent)
                    || (matches!(peer.wire, Wire::Dialing) && rank < self.rank)
            })
    }

    pub(super) fn install(&mut self, rank: usize, link: Box<dyn Link>, epoll: &Epoll) {
        match link.descriptor().map_or(Ok(()), |descriptor| {
            epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, rank as u64))
        }) {
            Ok(()) => self.touch(rank).0.wire = Wire::Up { link, polls_output: false },
            Err(errno) => self.end_link(
                rank,
                Some(Error::io(format!("cannot poll the link to rank {rank}"), errno.into())),
                epoll,
            ),
        }
    }

    /// A call failed: because the peer is gone, or for a reason of ours that may pass.
    pub(super) fn dial_failed(&mut self, rank: usize, error: Option<Error>, epoll: &Epoll) {
        if self.is_dialing(rank) {
            let may_pass = error.is_some();
            self.end_link(rank, error, epoll);
            if may_pass {
                self.touch(rank).0.wire = Wire::Absent;
            }
        }
    }

    fn end_link(&mut self, rank: usize, error: Option<Error>, epoll: &Epoll) {
        if let Wire::Up { link, .. } = std::mem::replace(&mut self.touch(rank).0.wire, Wire::Ended)
        {
            // Closing alone would not do while a process that is about to `exec` shares the socket.
            let _ = link.descriptor().map(|descriptor| epoll.delete(descriptor));
        }
        self.fail(rank, None, &error.map_or(Outcome::Gone(rank), Outcome::Broken));
    }

    /// Moves what can be moved on one link, and tells whether anything was.
    fn serve(&mut self, rank: usize, drain: bool, epoll: &Epoll) -> bool {
        let Some(Peer { wire: Wire::Up { link, .. }, inbound, outbound, .. }) =
            self.peers[rank].as_deref_mut()
        else {
            return false;
        };
        let (ledger, mut closed) = (&mut self.ledger, Vec::new());
        // Usually writing comes first, since the peer is waiting for it.
        let listens = outbound.needs_input(ledger);
        let mut moved = !listens && outbound.pump(rank, &mut **link, ledger);
        let drain = drain || listens || rank == self.rank;
        let read = inbound.pump(
            &mut **link,
            &mut Context { peer: rank, ledger, outbound },
            drain,
            &mut closed,
        );
        if read.is_ok() && (listens || matches!(read, Ok(true))) {
            moved |= outbound.pump(rank, &mut **link, ledger);
        }

        for group in closed {
            self.ledger.groups.entry(group).and_modify(|closed| closed.extend([rank]));
            self.fail(rank, Some(group), &Outcome::Gone(rank));
        }
        moved |= read.unwrap_or_else(|error| {
            let is_violation = error.kind() == io::ErrorKind::InvalidData;
            self.end_link(
                rank,
                is_violation.then(|| {
                    Error::io(format!("rank {rank} of the job broke the protocol"), error)
                }),
                epoll,
            );
            true
        });
        self.ledger.changed |= moved;
        moved
    }

    /// Serves the links that a request is waiting for.
    pub(super) fn progress(&mut self, epoll: &Epoll) -> bool {
        if !self.ledger.any.is_empty() {
            (0..self.known.len()).for_each(|index| self.activate(self.known[index]));
        }
        let (mut moved, mut index) = (false, 0);
        while let Some(&rank) = self.active.get(index) {
            moved |= self.serve(rank, false, epoll);
            match self.peers[rank].as_deref_mut() {
                Some(peer) if !peer.has_work(&self.ledger) => {
                    peer.is_active = false;
                    self.active.swap_remove(index);
                }
                _ => index += 1,
            }
        }
        moved
    }

    fn activate(&mut self, rank: usize) {
        if self.peers[rank]
            .as_mut()
            .is_some_and(|peer| !std::mem::replace(&mut peer.is_active, true))
        {
            self.active.push(rank);
        }
    }

    fn links(&mut self) -> impl Iterator<Item = (usize, &mut Box<dyn Link>, &mut bool, bool)> {
        let mut rest = &mut self.peers[..];
        let mut skipped = 0;
        self.known.sort_unstable();
        self.known.iter().filter_map(move |&rank| {
            let peer = rest.split_off_mut(..=rank - skipped)?.last_mut()?.as_deref_mut();
            skipped = rank + 1;
            let Peer { wire: Wire::Up { link, polls_output }, outbound, .. } = peer? else {
                return None;
            };
            Some((rank, link, polls_output, outbound.has_output()))
        })
    }

    /// Arranges for `epoll` to report whatever happens next. Returns `false` if something has.
    pub(super) fn doze(&mut self, epoll: &Epoll) -> bool {
        self.links().all(|(rank, link, polls_output, has_output)| {
            if let Some(descriptor) =
                link.descriptor().filter(|_| link.is_socket() && *polls_output != has_output)
            {
                let flags = if has_output {
                    EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT
                } else {
                    EpollFlags::EPOLLIN
                };
                if epoll.modify(descriptor, &mut EpollEvent::new(flags, rank as u64)).is_err() {
                    return false;
                }
                *polls_output = has_output;
            }
            link.doze(has_output)
        })
    }

    /// After a sleep: drains every link that may have input, awaited or not.
    pub(super) fn sweep(&mut self, is_ready: impl Fn(usize) -> bool, epoll: &Epoll) {
        for index in 0..self.known.len() {
            let rank = self.known[index];
            let Some(Peer { wire: Wire::Up { link, .. }, .. }) = self.peers[rank].as_deref_mut()
            else {
                continue;
            };
            link.rise();
            if is_ready(rank) {
                link.acknowledge();
            } else if link.is_socket() {
                continue;
            }
            self.serve(rank, true, epoll);
            self.activate(rank);
        }
    }

    /// Half-closes the sockets. Closing one that has unread input would reset it, and could lose
    /// what is still on its way out; so they stay until the peers have closed their ends.
    pub(super) fn finish(&mut self) {
        self.links().for_each(|(_, link, ..)| link.finish());
    }

    /// Whether a peer that is owed its data has yet to close its end of a socket.
    pub(super) fn is_delivering(&self) -> bool {
        self.peers.iter().flatten().any(|peer| {
            peer.is_owed && matches!(&peer.wire, Wire::Up { link, .. } if link.is_socket())
        })
    }

    pub(super) fn end_all(&mut self, epoll: &Epoll) {
        (0..self.known.len()).for_each(|index| self.end_link(self.known[index], None, epoll));
    }
}

impl Peer {
    fn has_work(&self, ledger: &Ledger) -> bool {
        matches!(self.wire, Wire::Up { .. })
            && (self.inbound.is_awaited()
                || self.outbound.has_output()
                || self.outbound.needs_input(ledger))
    }
}
