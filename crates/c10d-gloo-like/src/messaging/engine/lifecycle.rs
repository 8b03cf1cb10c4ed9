//! The life of a link: dialling, accepting and ending it.

use std::mem;
use std::os::fd::AsRawFd;

use c10d_core::Error;
use mio::unix::SourceFd;
use mio::{Interest, Token};

use super::{Engine, LinkState};
use crate::links::Link;
use crate::messaging::request::Ending;

impl Engine {
    /// Asks the endpoint to dial a peer that has no link yet. A receiver dials too, so that it
    /// notices if the sender is gone.
    pub(super) fn connect(&mut self, rank: usize) {
        let (peer, _) = self.touch(rank);
        if matches!(peer.state, LinkState::Absent) {
            peer.state = LinkState::Dialing;
            self.to_dial.push(rank);
        }
    }

    pub(in crate::messaging) fn is_dialing(&self, rank: usize) -> bool {
        self.peers[rank].as_ref().is_some_and(|peer| matches!(peer.state, LinkState::Dialing))
    }

    /// Whether to accept a link that `rank` has dialled. If both ranks dial at once, the link that
    /// the lower rank dialled is kept.
    pub(in crate::messaging) fn admits(&self, rank: usize) -> bool {
        if rank == self.rank {
            return false;
        }
        match self.peers[rank].as_ref().map(|peer| &peer.state) {
            None | Some(LinkState::Absent) => true,
            Some(LinkState::Dialing) => rank < self.rank,
            Some(LinkState::Up { .. } | LinkState::Ended) => false,
        }
    }

    pub(in crate::messaging) fn install(&mut self, rank: usize, link: Box<dyn Link>) {
        let registered = match link.descriptor() {
            Some(descriptor) => self.registry.register(
                &mut SourceFd(&descriptor.as_raw_fd()),
                Token(rank),
                Interest::READABLE,
            ),
            None => Ok(()),
        };
        match registered {
            Ok(()) => self.touch(rank).0.state = LinkState::Up { link, polls_output: false },
            Err(error) => {
                let error = Error::io(format!("cannot poll the link to rank {rank}"), error);
                self.end_link(rank, Some(error));
            }
        }
    }

    /// Fails the requests that waited for a dial. With no `error` the peer is gone for good. With
    /// one, the fault is this rank's and may pass, so a later request dials again.
    pub(in crate::messaging) fn dial_failed(&mut self, rank: usize, error: Option<Error>) {
        if self.is_dialing(rank) {
            let may_pass = error.is_some();
            self.end_link(rank, error);
            if may_pass {
                self.touch(rank).0.state = LinkState::Absent;
            }
        }
    }

    pub(super) fn end_link(&mut self, rank: usize, error: Option<Error>) {
        let before = mem::replace(&mut self.touch(rank).0.state, LinkState::Ended);
        if let LinkState::Up { link, .. } = before
            && let Some(descriptor) = link.descriptor()
        {
            // Closing the socket would not deregister it while a process that is about to `exec`
            // shares the socket.
            let _ = self.registry.deregister(&mut SourceFd(&descriptor.as_raw_fd()));
        }
        let ending = error.map_or(Ending::Gone(rank), Ending::Broken);
        self.fail(rank, None, &ending);
    }

    /// Half-closes the sockets. Closing one that has unread input would reset it, and could lose
    /// what is still on its way out; so they stay until the peers have closed their ends.
    pub(in crate::messaging) fn finish(&mut self) {
        for peer in self.peers.iter_mut().flatten() {
            if let LinkState::Up { link, .. } = &mut peer.state {
                link.finish();
            }
        }
    }

    /// Whether a peer that must still get its data has yet to close its end of a socket.
    pub(in crate::messaging) fn is_delivering(&self) -> bool {
        self.peers.iter().flatten().any(|peer| {
            peer.needs_delivery
                && matches!(&peer.state, LinkState::Up { link, .. } if link.is_socket())
        })
    }

    pub(in crate::messaging) fn end_all(&mut self) {
        for index in 0..self.known.len() {
            self.end_link(self.known[index], None);
        }
    }
}
