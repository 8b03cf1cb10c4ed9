//! The life of a link: dialling, accepting and ending it.

use std::{io, mem};

use c10d_core::Error;
use mio::unix::SourceFd;
use mio::{Interest, Token};
use tokio::sync::oneshot;

use super::{Engine, LinkState, Peer};
use crate::links::Link;
use crate::messaging::frame::Frame;
use crate::messaging::request::{Ending, Request, Stage};

impl Engine {
    /// Asks the endpoint to dial a peer that has no link yet. A receiver dials too, so that it
    /// notices if the sender is gone.
    pub(super) fn connect(&mut self, rank: usize) {
        let (peer, _) = self.touch(rank);
        if matches!(peer.state, LinkState::Absent) {
            let (wanted, dialing) = oneshot::channel();
            peer.state = LinkState::Dialing(dialing);
            self.to_dial.push((rank, wanted));
        }
    }

    pub(in crate::messaging) fn is_dialing(&self, rank: usize) -> bool {
        self.peers[rank].as_ref().is_some_and(|peer| matches!(peer.state, LinkState::Dialing(_)))
    }

    /// Whether there is no link on which something may still come from a rank.
    pub(in crate::messaging) fn is_unlinked(&self, rank: usize) -> bool {
        !self.peers[rank].as_ref().is_some_and(|peer| matches!(peer.state, LinkState::Up { .. }))
    }

    /// Whether to accept a link that `rank` has dialled. If both ranks dial at once, the link that
    /// the lower rank dialled is kept.
    pub(in crate::messaging) fn admits(&mut self, rank: usize) -> bool {
        if rank == self.rank {
            return false;
        }
        match self.peers[rank].as_ref().map(|peer| &peer.state) {
            None | Some(LinkState::Absent) => true,
            Some(LinkState::Dialing(_)) => rank < self.rank,
            Some(LinkState::Up { .. }) => {
                // The peer may have lost this link. If so it will be reset, and its next dial taken.
                self.nudge(rank);
                false
            }
            Some(LinkState::Ended) => false,
        }
    }

    pub(in crate::messaging) fn install(&mut self, rank: usize, link: Box<dyn Link>) {
        let register = |descriptor| {
            self.registry.register(&mut SourceFd(&descriptor), Token(rank), Interest::READABLE)
        };
        let registered = link.descriptors().try_for_each(register);
        match registered {
            Ok(()) => {
                let (peer, _) = self.touch(rank);
                // Rings too, since they may follow a socket that broke.
                if link.descriptors().next().is_some() {
                    peer.outbound.begin_link(peer.inbound.resume());
                }
                peer.state = LinkState::Up { link, polls_output: false };
            }
            Err(error) => {
                let error = Error::io(format!("cannot poll the link to rank {rank}"), error);
                self.end_link(rank, Some(error));
            }
        }
    }

    /// Fails the requests that waited for a dial: with `error`, or because the peer is gone. Either
    /// may pass, so a later request dials again.
    pub(in crate::messaging) fn dial_failed(&mut self, rank: usize, error: Option<Error>) {
        self.end_link(rank, error);
        self.touch(rank).0.state = LinkState::Absent;
    }

    /// Handles a link that can be read no further. A socket that broke is dialled again.
    pub(super) fn lose_link(&mut self, rank: usize, error: io::Error) {
        if error.kind() == io::ErrorKind::InvalidData {
            let error = Error::io(format!("rank {rank} of the job broke the protocol"), error);
            return self.end_link(rank, Some(error));
        }
        let (peer, _) = self.touch(rank);
        if peer.inbound.is_finished || !peer.has_socket() {
            return self.end_link(rank, None);
        }
        self.drop_link(rank, LinkState::Absent);
        let has_begun = |it: &Request| !matches!(it.stage, Stage::Queued | Stage::Unmatched);
        for group in self.end_requests(rank, &Ending::Severed(rank), has_begun) {
            self.ledger.sever(group, rank);
        }
        self.lose_unfinished(rank, None);
        let (peer, _) = self.touch(rank);
        peer.outbound.break_off();
        peer.inbound.break_off();
        self.connect(rank);
    }

    pub(super) fn end_link(&mut self, rank: usize, error: Option<Error>) {
        self.drop_link(rank, LinkState::Ended);
        let ending = error.map_or(Ending::Gone(rank), Ending::Broken);
        self.fail(rank, None, &ending);
    }

    fn drop_link(&mut self, rank: usize, next: LinkState) {
        let before = mem::replace(&mut self.touch(rank).0.state, next);
        if let LinkState::Up { link, .. } = before {
            // Closing a socket would not deregister it while a process that is about to `exec`
            // shares the socket.
            for descriptor in link.descriptors() {
                let _ = self.registry.deregister(&mut SourceFd(&descriptor));
            }
        }
    }

    /// Queues each socket's last frame.
    pub(in crate::messaging) fn say_finished(&mut self) {
        for peer in self.peers.iter_mut().flatten().filter(|peer| peer.has_socket()) {
            peer.outbound.push_control(Frame::Finished);
        }
    }

    /// Half-closes the sockets that have written their last frame, and tells whether a peer that
    /// may still be reading has yet to close its end. Closing a socket that has unread input would
    /// reset it.
    pub(in crate::messaging) fn half_close(&mut self) -> bool {
        let mut is_awaited = false;
        for index in 0..self.known.len() {
            let rank = self.known[index];
            self.serve(rank, false);
            if let Some(peer) = &mut self.peers[rank]
                && let LinkState::Up { link, .. } = &mut peer.state
                && link.is_socket()
            {
                if !peer.outbound.has_output() {
                    link.finish();
                }
                is_awaited |= peer.may_be_reading;
            }
        }
        is_awaited
    }

    pub(in crate::messaging) fn end_all(&mut self) {
        self.to_dial.clear();
        for index in 0..self.known.len() {
            self.end_link(self.known[index], None);
        }
    }
}

impl Peer {
    pub(super) fn has_socket(&self) -> bool {
        matches!(&self.state, LinkState::Up { link, .. } if link.is_socket())
    }
}
