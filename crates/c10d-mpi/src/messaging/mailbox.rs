//! One group's packets, sorted, and the matching of messages with receives. No I/O.

use std::collections::{HashMap, HashSet, VecDeque};

use c10d_core::backend::{Arrival, GroupState, Matcher, Pattern};
use c10d_core::call::{Channel, Stamp};

use super::packet::{Header, Kind, Packet};

/// What a receive takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct PostedReceive {
    pub(super) transfer: u64,
    pub(super) sender: Option<usize>,
    pub(super) channel: u64,
    pub(super) tag: u32,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    /// How many packets have come from each peer.
    received: HashMap<usize, u64>,
    /// The receives' numbers and the messages, by channel and tag.
    unmatched: Matcher<(u64, u32), u64, Packet>,
    /// How many packets have come in all, which orders the messages.
    arrivals: u64,
    /// The `Eager`, `Rts` or `Returned` packet that has matched a receive, by the receive's number.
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
    pub(super) fn deliver(&mut self, mut packet: Packet) {
        let Packet { sender, header, .. } = packet;
        *self.received.entry(sender).or_default() += 1;
        self.arrivals += 1;
        packet.arrival = self.arrivals;
        match header.kind {
            Kind::Eager | Kind::Rts | Kind::Returned => self.offer(packet),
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

    /// Gives a message to the oldest receive that it matches, or else keeps it.
    pub(super) fn offer(&mut self, packet: Packet) {
        let key = (packet.header.channel, packet.header.tag);
        if let Some(transfer) = self.unmatched.take_receive(key, packet.sender) {
            self.matched.insert(transfer, packet);
        } else {
            self.unmatched.hold(key, packet.sender, packet.arrival, packet);
        }
    }

    /// Returns a message to its place. `bytes` are those that have been taken of it. If more are to come,
    /// `transfer` is the sender's number for it.
    pub(crate) fn put_back(
        &mut self,
        group: &GroupState,
        arrival: Arrival,
        transfer: Option<u64>,
        bytes: &[u8],
    ) {
        let Arrival { source, channel, tag, dtype, count, time } = arrival;
        // No sender's numbers get this high.
        let (sender, transfer) = (group.identity.members[source], transfer.unwrap_or(!time));
        let header = Header {
            tag,
            channel: channel as u64,
            transfer,
            count: count as u64,
            ..Header::new(0, Kind::Returned, Stamp::message(dtype))
        };
        self.data
            .entry((sender, transfer))
            .or_default()
            .push_front(Packet::new(sender, header, bytes, time));
        self.offer(Packet::new(sender, header, &[], time));
    }

    /// The oldest message of each tag that fits.
    pub(crate) fn heads(
        &self,
        group: &GroupState,
        pattern: Pattern,
    ) -> impl Iterator<Item = Arrival> {
        let channel = Channel::User;
        let [first, last] = pattern.tags().map(|tag| (channel as u64, tag));
        let sender = pattern.source.map(|rank| group.identity.members[rank]);
        self.unmatched.heads(first..=last, sender).filter_map(move |(sender, time, packet)| {
            let Header { tag, count, stamp, .. } = packet.header;
            let dtype = Stamp(stamp).signature()?.dtype;
            Some(Arrival {
                source: group.rank_of(sender)?,
                channel,
                tag,
                dtype,
                count: count as usize,
                time,
            })
        })
    }

    pub(crate) fn received_from(&self, sender: usize) -> u64 {
        self.received.get(&sender).copied().unwrap_or(0)
    }

    pub(super) fn post(&mut self, PostedReceive { transfer, sender, channel, tag }: PostedReceive) {
        if let Some((_, packet)) = self.unmatched.take_message((channel, tag), sender) {
            self.matched.insert(transfer, packet);
        } else {
            self.unmatched.post((channel, tag), sender, transfer, transfer);
        }
    }

    /// Removes a posted receive, unless a message has matched it.
    pub(super) fn withdraw(&mut self, receive: PostedReceive) -> bool {
        let PostedReceive { transfer, sender, channel, tag } = receive;
        self.unmatched.withdraw((channel, tag), sender, transfer).is_some()
    }
}
