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
    fn fits(&self, packet: &Packet) -> bool {
        self.sender.is_none_or(|sender| sender == packet.sender)
            && (self.channel, self.tag) == (packet.header.channel, packet.header.tag)
    }
}

#[derive(Default)]
pub(crate) struct Mailbox {
    heard: HashMap<usize, u64>,
    tokens: VecDeque<Packet>,
    /// Messages that no receive has asked for, and the reverse, oldest first.
    unexpected: VecDeque<Packet>,
    posted: VecDeque<PostedReceive>,
    /// The message for each receive that has one.
    pub(super) matched: HashMap<u64, Packet>,
    /// This rank's sends whose bytes are called for.
    pub(super) cleared: HashSet<u64>,
    /// By sender and its number for the message.
    pub(super) pieces: HashMap<(usize, u64), VecDeque<Packet>>,
    /// By peer: the cost of our letters that it may still hold, and of its that we have not credited.
    pub(super) spent: HashMap<usize, usize>,
    pub(super) owed: HashMap<usize, usize>,
}

impl Mailbox {
    pub(super) fn take_in(&mut self, packet: Packet) {
        let (sender, header) = (packet.sender, packet.header);
        *self.heard.entry(sender).or_default() += 1;
        match header.kind {
            Kind::Token => self.tokens.push_back(packet),
            Kind::Eager | Kind::Rts => {
                match self.posted.iter().position(|receive| receive.fits(&packet)) {
                    Some(index) => self.matched.extend(
                        self.posted.remove(index).map(|receive| (receive.transfer, packet)),
                    ),
                    None => self.unexpected.push_back(packet),
                }
            }
            Kind::Cts => drop(self.cleared.insert(header.transfer)),
            Kind::Data => {
                self.pieces.entry((sender, header.transfer)).or_default().push_back(packet)
            }
            Kind::Credit => {
                let spent = self.spent.entry(sender).or_default();
                *spent = spent.saturating_sub(header.count as usize);
            }
        }
    }

    pub(crate) fn heard_from(&self, sender: usize) -> u64 {
        self.heard.get(&sender).copied().unwrap_or(0)
    }

    pub(super) fn post(&mut self, receive: PostedReceive) {
        match self.unexpected.iter().position(|packet| receive.fits(packet)) {
            Some(index) => self
                .matched
                .extend(self.unexpected.remove(index).map(|packet| (receive.transfer, packet))),
            None => self.posted.push_back(receive),
        }
    }

    /// Takes back a wish, unless a message has met it.
    pub(super) fn withdraw(&mut self, transfer: u64) -> bool {
        let index = self.posted.iter().position(|receive| receive.transfer == transfer);
        index.and_then(|index| self.posted.remove(index)).is_some()
    }

    pub(crate) fn token_from(&mut self, sender: usize) -> Option<Stamp> {
        let index = self.tokens.iter().position(|token| token.sender == sender)?;
        self.tokens.remove(index).map(|token| Stamp(token.header.stamp))
    }
}
