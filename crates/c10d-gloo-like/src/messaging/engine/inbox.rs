//! Looking at early messages, and making messages early again.

use super::Engine;
use crate::messaging::frame::Envelope;
use crate::messaging::ledger::{Body, Early};
use crate::messaging::request::Stage;

impl Engine {
    /// Has the link to `rank`, or every link, read as for a receive, until the matcher's `end_wait`.
    pub(in crate::messaging) fn begin_wait(&mut self, rank: Option<usize>) {
        self.ledger.unmatched.begin_wait(rank);
        rank.inspect(|&rank| self.connect(rank));
    }

    /// Takes a receive out unless it has ended, and tells whether it did. Its message is not lost.
    pub(in crate::messaging) fn abandon(&mut self, id: usize) -> bool {
        let request = &self.ledger.requests[id];
        let (Stage::Receiving(message), Some(rank)) = (request.stage, request.transfer.peer) else {
            return self.cancel(id);
        };
        let (peer, ledger) = self.touch(rank);
        let Some(early) = peer.inbound.divert(id, message, ledger) else { return false };
        ledger.requests.remove(id);
        self.offer(rank, early);
        true
    }

    /// Returns a message that had come from `rank` at `time`.
    pub(in crate::messaging) fn put_back(
        &mut self,
        rank: usize,
        envelope: Envelope,
        time: u64,
        bytes: Vec<u8>,
    ) {
        if self.ledger.groups.contains_key(&envelope.key.group) {
            self.offer(rank, Early { envelope, body: Body::Held(bytes), time, is_charged: false });
        }
    }

    /// Gives a message to the oldest receive that it matches, or else keeps it.
    fn offer(&mut self, rank: usize, early: Early) {
        let key = early.envelope.key;
        match self.ledger.unmatched.take_receive(key, rank) {
            Some(id) => self.claim(id, rank, early),
            None => self.ledger.unmatched.hold(key, rank, early.time, early),
        }
    }
}
