//! One send or receive. Whoever owns its buffer steps it, and copies between that and packets.

use std::collections::VecDeque;

use c10d_core::backend::{GroupState, allowance};
use c10d_core::call::{Message, Payload, Stamp, Subject};
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Result, Status};

use super::Counter;
use super::mailbox::Wish;
use super::packet::{Header, Kind, Packet};
use crate::backend::ON_HOST;

/// The most bytes in a packet. A message that fits goes out without being called for.
const PIECE: usize = 128 << 10;
/// How many pieces of a message may be under way.
const WINDOW: usize = 4;
/// What a letter costs its receiver beyond its bytes.
const POSTAGE: usize = 256;

#[derive(Debug)]
enum Stage {
    /// A send waits for the call for its bytes.
    Announced,
    /// It has packed so many, and these packets have yet to leave.
    Sending(usize, VecDeque<u64>),
    /// A receive waits for a message.
    Asking,
    /// It has so many bytes of the sender's transfer of this number.
    Receiving(Status, u64, usize),
    Done(Status),
}

#[derive(Debug)]
pub(crate) struct Transfer {
    pub(super) mailbox: u64,
    number: u64,
    stage: Stage,
}

impl Transfer {
    pub(crate) fn start(
        counter: &mut Counter,
        mailbox: u64,
        group: &GroupState,
        message: &Message<'_>,
    ) -> Result<Self> {
        counter.issued += 1;
        let (number, peer) =
            (counter.issued, message.peer.map(|rank| group.identity.members[rank]));
        let (channel, tag) = (message.channel as u64, message.tag);
        let (Payload::Send(view), Some(peer)) = (&message.payload, peer) else {
            counter.mailbox(mailbox).ask(Wish { transfer: number, sender: peer, channel, tag });
            return Ok(Self { mailbox, number, stage: Stage::Asking });
        };
        let (bytes, spent) =
            (view.host().expect(ON_HOST), counter.mailbox(mailbox).spent.entry(peer).or_default());
        let header = |kind| Header {
            tag,
            channel,
            transfer: number,
            count: view.count() as u64,
            ..Header::new(mailbox, kind, Stamp::message(view.dtype()))
        };
        let stage = if bytes.len() <= PIECE
            && *spent + bytes.len() + POSTAGE <= allowance(group.size())
        {
            *spent += bytes.len() + POSTAGE;
            Stage::Sending(bytes.len(), [counter.send(peer, header(Kind::Letter), bytes)?].into())
        } else {
            counter.send(peer, header(Kind::Notice), &[]).map(|_| Stage::Announced)?
        };
        Ok(Self { mailbox, number, stage })
    }

    pub(crate) fn status(&self) -> Option<Status> {
        if let Stage::Done(status) = self.stage { Some(status) } else { None }
    }

    /// Ends a receive that no message has met.
    pub(super) fn withdraw(&self, counter: &mut Counter) -> bool {
        matches!(self.stage, Stage::Asking) && counter.mailbox(self.mailbox).withdraw(self.number)
    }

    fn header(&self, kind: Kind, transfer: u64) -> Header {
        Header { transfer, ..Header::new(self.mailbox, kind, Stamp::default()) }
    }

    /// Does what can be done without waiting.
    pub(crate) fn step(
        &mut self,
        counter: &mut Counter,
        group: &GroupState,
        subject: Subject,
        message: &mut Message<'_>,
    ) -> Result<(), Fault> {
        let members = &group.identity.members;
        if matches!(self.stage, Stage::Announced)
            && counter.mailbox(self.mailbox).called.remove(&self.number)
        {
            self.stage = Stage::Sending(0, VecDeque::new());
        }
        if matches!(self.stage, Stage::Asking)
            && let Some(packet) = counter.mailbox(self.mailbox).matched.remove(&self.number)
        {
            let status = check(group, subject, &packet, message)?;
            self.stage = Stage::Receiving(status, packet.header.transfer, 0);
            self.open(counter, group, packet)?;
        }
        let (piece, unit) = (self.header(Kind::Piece, self.number), message.view().dtype().size());
        let (peer, tag) = (message.peer, message.tag);
        match (&mut self.stage, message.reborrow().payload) {
            (Stage::Sending(packed, under_way), Payload::Send(view)) => {
                let (bytes, peer) = (view.host().expect(ON_HOST), peer.expect("a send has a peer"));
                while under_way.front().map_or(Ok(false), |&packet| counter.has_left(packet))? {
                    under_way.pop_front();
                    counter.progress += 1;
                }
                for bytes in bytes[*packed..].chunks(PIECE).take(WINDOW - under_way.len()) {
                    under_way.push_back(counter.send(members[peer], piece, bytes)?);
                    *packed += bytes.len();
                }
                if under_way.is_empty() {
                    self.stage = Stage::Done(Status::new(peer, tag, view.count()));
                }
            }
            (
                Stage::Receiving(status, transfer, filled),
                Payload::Recv(view) | Payload::RecvUpTo(view),
            ) => {
                let buffer = &mut view.host().expect(ON_HOST)[..status.len * unit];
                for packet in counter
                    .mailbox(self.mailbox)
                    .pieces
                    .remove(&(members[status.source], *transfer))
                    .unwrap_or_default()
                {
                    buffer[*filled..][..packet.payload().len()].copy_from_slice(packet.payload());
                    *filled += packet.payload().len();
                    counter.progress += 1;
                }
                if *filled == buffer.len() {
                    self.stage = Stage::Done(*status);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Calls for a message's bytes, or takes them out of its letter.
    fn open(&self, counter: &mut Counter, group: &GroupState, packet: Packet) -> Result<()> {
        let (sender, transfer) = (packet.sender, packet.header.transfer);
        if packet.header.kind == Kind::Notice {
            return counter.send(sender, self.header(Kind::Call, transfer), &[]).map(drop);
        }
        let mailbox = counter.mailbox(self.mailbox);
        let owed = mailbox.owed.entry(sender).or_default();
        *owed += packet.payload().len() + POSTAGE;
        let due = (*owed >= allowance(group.size()) / 2).then(|| std::mem::take(owed) as u64);
        mailbox.pieces.insert((sender, transfer), [packet].into());
        due.map_or(Ok(()), |count| {
            counter.send(sender, Header { count, ..self.header(Kind::Credit, 0) }, &[]).map(drop)
        })
    }
}

/// The status of a receive, if the message that has met it is of its type and length.
fn check(
    group: &GroupState,
    subject: Subject,
    packet: &Packet,
    message: &Message<'_>,
) -> Result<Status, Cause> {
    let (sender, view, count) = (
        group.rank_of(packet.sender).unwrap_or(packet.sender),
        message.view(),
        packet.header.count as usize,
    );
    let (stamp, expected) = (Stamp(packet.header.stamp), Stamp::message(view.dtype()));
    if stamp != expected {
        return Err(Cause::dtype(subject, (sender, stamp), (group.rank(), expected)));
    }
    if count == view.count()
        || (count < view.count() && matches!(message.payload, Payload::RecvUpTo(_)))
    {
        Ok(Status::new(sender, message.tag, count))
    } else {
        Err(Cause::length(subject, (sender, count), (group.rank(), view.count())))
    }
}
