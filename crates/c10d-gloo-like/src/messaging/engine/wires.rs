//! The life of a link: calling, answering and ending it.

use c10d_core::Error;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::{Engine, Wire};
use crate::links::Link;
use crate::messaging::request::Ending;

impl Engine {
    /// Has the peer called unless that is done or under way. A receiver calls too, so that it
    /// notices if the sender is gone.
    pub(super) fn connect(&mut self, rank: usize) {
        let (peer, _) = self.touch(rank);
        if matches!(peer.wire, Wire::Absent) {
            peer.wire = Wire::Dialing;
            self.to_dial.push(rank);
        }
    }

    pub(in crate::messaging) fn is_dialing(&self, rank: usize) -> bool {
        self.peers[rank].as_ref().is_some_and(|peer| matches!(peer.wire, Wire::Dialing))
    }

    /// Whether to take a rank's call. If both call at once, the lower rank's call stands.
    pub(in crate::messaging) fn admits(&self, rank: usize) -> bool {
        rank != self.rank
            && self.peers[rank].as_ref().is_none_or(|peer| {
                matches!(peer.wire, Wire::Absent)
                    || (matches!(peer.wire, Wire::Dialing) && rank < self.rank)
            })
    }

    pub(in crate::messaging) fn install(
        &mut self,
        rank: usize,
        link: Box<dyn Link>,
        epoll: &Epoll,
    ) {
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
    pub(in crate::messaging) fn dial_failed(
        &mut self,
        rank: usize,
        error: Option<Error>,
        epoll: &Epoll,
    ) {
        if self.is_dialing(rank) {
            let may_pass = error.is_some();
            self.end_link(rank, error, epoll);
            if may_pass {
                self.touch(rank).0.wire = Wire::Absent;
            }
        }
    }

    pub(super) fn end_link(&mut self, rank: usize, error: Option<Error>, epoll: &Epoll) {
        if let Wire::Up { link, .. } = std::mem::replace(&mut self.touch(rank).0.wire, Wire::Ended)
        {
            // Closing alone would not do while a process that is about to `exec` shares the socket.
            let _ = link.descriptor().map(|descriptor| epoll.delete(descriptor));
        }
        self.fail(rank, None, &error.map_or(Ending::Gone(rank), Ending::Broken));
    }

    /// Half-closes the sockets. Closing one that has unread input would reset it, and could lose
    /// what is still on its way out; so they stay until the peers have closed their ends.
    pub(in crate::messaging) fn finish(&mut self) {
        self.links().for_each(|(_, link, ..)| link.finish());
    }

    /// Whether a peer that is owed its data has yet to close its end of a socket.
    pub(in crate::messaging) fn is_delivering(&self) -> bool {
        self.peers.iter().flatten().any(|peer| {
            peer.is_owed && matches!(&peer.wire, Wire::Up { link, .. } if link.is_socket())
        })
    }

    pub(in crate::messaging) fn end_all(&mut self, epoll: &Epoll) {
        (0..self.known.len()).for_each(|index| self.end_link(self.known[index], None, epoll));
    }
}
