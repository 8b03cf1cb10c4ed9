//! Moving bytes on the links that are up, and sleeping until there are more.

use std::mem;

use c10d_core::Error;
use mio::unix::SourceFd;
use mio::{Interest, Token};

use super::{Engine, LinkState, Peer};
use crate::messaging::inbound::Context;
use crate::messaging::ledger::Ledger;
use crate::messaging::request::Ending;

impl Engine {
    /// Moves what can be moved on one link, and tells whether anything was.
    pub(super) fn serve(&mut self, rank: usize, drain: bool) -> bool {
        let Some(Peer { state: LinkState::Up { link, .. }, inbound, outbound, .. }) =
            self.peers[rank].as_deref_mut()
        else {
            return false;
        };
        let ledger = &mut self.ledger;
        let mut closed = Vec::new();
        // Usually writing comes first, since the peer is waiting for it.
        let needs_input = outbound.needs_input(ledger);
        let mut moved = !needs_input && outbound.pump(rank, &mut **link, ledger);
        let drain = drain || needs_input || rank == self.rank;
        let mut context = Context { peer: rank, ledger, outbound };
        let read = inbound.pump(&mut **link, &mut context, drain, &mut closed);
        if read.is_ok() && (needs_input || matches!(read, Ok(true))) {
            moved |= outbound.pump(rank, &mut **link, ledger);
        }

        if let Some(error) = outbound.shortage.take() {
            let error = Error::io("cannot allocate shared memory", error);
            self.end_link(rank, Some(error));
            return true;
        }
        for group in closed {
            if let Some(closed_by) = self.ledger.groups.get_mut(&group) {
                closed_by.insert(rank);
                self.ledger.has_heard_of_closing = true;
            }
            self.fail(rank, Some(group), &Ending::Gone(rank));
        }
        moved |= read.unwrap_or_else(|error| {
            self.lose_link(rank, error);
            true
        });
        self.ledger.changed |= moved;
        moved
    }

    /// Serves the links that a request is waiting for.
    pub(in crate::messaging) fn progress(&mut self) -> bool {
        if self.ledger.unmatched.awaits(None) {
            for index in 0..self.known.len() {
                self.activate(self.known[index]);
            }
        }
        let mut moved = false;
        let mut index = 0;
        while let Some(&rank) = self.active.get(index) {
            moved |= self.serve(rank, false);
            match self.peers[rank].as_deref_mut() {
                Some(peer) if !peer.has_work(rank, &self.ledger) => {
                    peer.is_active = false;
                    self.active.swap_remove(index);
                }
                _ => index += 1,
            }
        }
        moved
    }

    fn activate(&mut self, rank: usize) {
        if let Some(peer) = &mut self.peers[rank]
            && !mem::replace(&mut peer.is_active, true)
        {
            self.active.push(rank);
        }
    }

    /// Arranges for the poller to report whatever happens next. Returns `false` if a link has work
    /// already, so that the thread must not sleep.
    ///
    /// The poller is edge-triggered, so it would not report a socket that has had room all along.
    /// That is why a socket with output is registered anew each time.
    pub(in crate::messaging) fn arm_wakeup(&mut self) -> bool {
        for &rank in &self.known {
            let Some(Peer {
                state: LinkState::Up { link, polls_output }, inbound, outbound, ..
            }) = self.peers[rank].as_deref_mut()
            else {
                continue;
            };
            let has_output = outbound.has_output();
            if link.is_socket() && (has_output || *polls_output) {
                let register = |(index, socket)| {
                    let interest = match has_output && index == link.writing_socket() {
                        true => Interest::READABLE | Interest::WRITABLE,
                        false => Interest::READABLE,
                    };
                    self.registry.reregister(&mut SourceFd(&socket), Token(rank), interest)
                };
                if link.descriptors().enumerate().try_for_each(register).is_err() {
                    return false;
                }
                *polls_output = has_output;
            }
            if inbound.is_cut_short() || !link.arm_wakeup(has_output) {
                return false;
            }
        }
        true
    }

    /// After a sleep: drains every link that may have input, awaited or not.
    pub(in crate::messaging) fn sweep(&mut self, is_ready: impl Fn(usize) -> bool) {
        for index in 0..self.known.len() {
            let rank = self.known[index];
            let Some(Peer { state: LinkState::Up { link, .. }, inbound, .. }) =
                self.peers[rank].as_deref_mut()
            else {
                continue;
            };
            link.disarm_wakeup();
            if is_ready(rank) {
                link.acknowledge();
            } else if link.is_socket() && !inbound.is_cut_short() {
                continue;
            }
            self.serve(rank, true);
            self.activate(rank);
        }
    }
}

impl Peer {
    fn has_work(&self, rank: usize, ledger: &Ledger) -> bool {
        matches!(self.state, LinkState::Up { .. })
            && (self.inbound.is_awaited(rank, ledger)
                || self.outbound.has_output()
                || self.outbound.needs_input(ledger))
    }
}
