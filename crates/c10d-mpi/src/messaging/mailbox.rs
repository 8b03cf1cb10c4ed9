//! One group's packets, sorted, and the matching of messages with receives. No I/O.

use std::collections::{HashMap, HashSet, VecDeque};

use c10d_core::call::Stamp;

use super::packet::{Kind, Packet};

/// What a receive takes.
#[derive(Clone, Copy)]
pub(super) struct PostedReceive {
    pub(super) transfer: u64,
    pub(super) sender: Option<usize>,
    pub(super) channel: u64,
    pub(super) tag: u32,
}

impl PostedReceive {
    fn matches(&self, packet: &Packet) -> bool {
        self.sender.is_none_or(|sender| sender == packet.sender)
            && (self.channel, self.tag) == (packet.header.channel, packet.header.tag)
    }
}

#[derive(Default)]
pub(crate) struct Mailbox {
    /// How many packets have come from each peer.
    received: HashMap<usize, u64>,
    tokens: VecDeque<Packet>,
    /// Messages that no receive has matched yet, oldest first.
    unexpected: VecDeque<Packet>,
    /// Receives that no message has matched yet, oldest first.
    posted: VecDeque<PostedReceive>,
    /// The `Eager` or `Rts` packet that has matched a receive, by the receive's number.
    pub(super) matched: HashMap<u64, Packet>,
    /// The numbers of this rank's sends whose `Cts` has come.
    pub(super) cleared: HashSet<u64>,
    /// Packets with bytes of a matched message, by sender and the sender's number for the message.
    pub(super) data: HashMap<(usize, u64), VecDeque<Packet>>,
    /// By peer: the cost of this rank's eager messages that the peer may still hold.
    pub(super) spent: HashMap<usize, usize>,
    /// By peer: the cost of the peer's eager messages that were received but not yet credited.
    pub(super) owed: HashMap<usize, usize>,
}

impl Mailbox {
    pub(super) fn deliver(&mut self, packet: Packet) {
        let Packet { sender, header, .. } = packet;
        *self.received.entry(sender).or_default() += 1;
        match header.kind {
            Kind::Token => self.tokens.push_back(packet),
            Kind::Eager | Kind::Rts => {
                let index = self.posted.iter().position(|receive| receive.matches(&packet));
                if let Some(receive) = index.and_then(|index| self.posted.remove(index)) {
                    self.matched.insert(receive.transfer, packet);
                } else {
                    self.unexpected.push_back(packet);
                }
            }
            Kind::Cts => {
                self.cleared.insert(header.transfer);
            }
            Kind::Data => self.data.entry((sender, header.transfer)).or_default().push_back(packet),
            Kind::Credit => {
                let spent = self.spent.entry(sender).or_default();
                *spent = spent.saturating_sub(header.count as usize);
            }
        }
    }

    pub(crate) fn received_from(&self, sender: usize) -> u64 {
        self.received.get(&sender).copied().unwrap_or(0)
    }

    pub(super) fn post(&mut self, receive: PostedReceive) {
        let index = self.unexpected.iter().position(|packet| receive.matches(packet));
        if let Some(packet) = index.and_then(|index| self.unexpected.remove(index)) {
            self.matched.insert(receive.transfer, packet);
        } else {
            self.posted.push_back(receive);
        }
    }

    /// Removes a posted receive, unless a message has matched it.
    pub(super) fn withdraw(&mut self, transfer: u64) -> bool {
        let index = self.posted.iter().position(|receive| receive.transfer == transfer);
        index.and_then(|index| self.posted.remove(index)).is_some()
    }

    pub(crate) fn token_from(&mut self, sender: usize) -> Option<Stamp> {
        let index = self.tokens.iter().position(|token| token.sender == sender)?;
        self.tokens.remove(index).map(|token| Stamp(token.header.stamp))
    }
}
