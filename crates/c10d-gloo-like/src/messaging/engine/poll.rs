//! Moving bytes on the links that are up, and sleeping until there are more.

use std::io;

use c10d_core::Error;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::{Engine, Peer, Wire};
use crate::links::Link;
use crate::messaging::inbound::Context;
use crate::messaging::request::{Ending, Ledger};

impl Engine {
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
            self.fail(rank, Some(group), &Ending::Gone(rank));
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
    pub(in crate::messaging) fn progress(&mut self, epoll: &Epoll) -> bool {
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

    pub(super) fn links(
        &mut self,
    ) -> impl Iterator<Item = (usize, &mut Box<dyn Link>, &mut bool, bool)> {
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
    pub(in crate::messaging) fn arm_wakeup(&mut self, epoll: &Epoll) -> bool {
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
            link.arm_wakeup(has_output)
        })
    }

    /// After a sleep: drains every link that may have input, awaited or not.
    pub(in crate::messaging) fn sweep(&mut self, is_ready: impl Fn(usize) -> bool, epoll: &Epoll) {
        for index in 0..self.known.len() {
            let rank = self.known[index];
            let Some(Peer { wire: Wire::Up { link, .. }, .. }) = self.peers[rank].as_deref_mut()
            else {
                continue;
            };
            link.disarm_wakeup();
            if is_ready(rank) {
                link.acknowledge();
            } else if link.is_socket() {
                continue;
            }
            self.serve(rank, true, epoll);
            self.activate(rank);
        }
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
