//! One send or receive. Whoever owns its buffer steps it, and copies between that and packets.

use std::collections::VecDeque;

use c10d_core::backend::{GroupState, allowance};
use c10d_core::call::{CallId, Message, Payload, Stamp};
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Result, Status};

use super::EngineState;
use super::mailbox::PostedReceive;
use super::packet::{Header, Kind, Packet};
use crate::backend::ON_HOST;

/// The most bytes in a packet. A message that fits goes out without being called for.
const PIECE: usize = 128 << 10;
/// How many pieces of a message may be under way.
const WINDOW: usize = 4;
/// What a letter costs its receiver beyond its bytes.
const OVERHEAD: usize = 256;

#[derive(Debug)]
enum Stage {
    /// A send waits for the call for its bytes.
    Announced,
    /// It has packed so many, and these packets have yet to leave.
    Sending(usize, VecDeque<u64>),
    /// A receive waits for a message.
    Posted,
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
        state: &mut EngineState,
        mailbox: u64,
        group: &GroupState,
        message: &Message<'_>,
    ) -> Result<Self> {
        state.issued += 1;
        let (number, peer) = (state.issued, message.peer.map(|rank| group.identity.members[rank]));
        let (channel, tag) = (message.channel as u64, message.tag);
        let (Payload::Send(view), Some(peer)) = (&message.payload, peer) else {
            state.mailbox(mailbox).post(PostedReceive {
                transfer: number,
                sender: peer,
                channel,
                tag,
            });
            return Ok(Self { mailbox, number, stage: Stage::Posted });
        };
        let (bytes, spent) =
            (view.host().expect(ON_HOST), state.mailbox(mailbox).spent.entry(peer).or_default());
        let header = |kind| Header {
            tag,
            channel,
            transfer: number,
            count: view.count() as u64,
            ..Header::new(mailbox, kind, Stamp::message(view.dtype()))
        };
        let stage =
            if bytes.len() <= PIECE && *spent + bytes.len() + OVERHEAD <= allowance(group.size()) {
                *spent += bytes.len() + OVERHEAD;
                Stage::Sending(bytes.len(), [state.send(peer, header(Kind::Eager), bytes)?].into())
            } else {
                state.send(peer, header(Kind::Rts), &[]).map(|_| Stage::Announced)?
            };
        Ok(Self { mailbox, number, stage })
    }

    pub(crate) fn status(&self) -> Option<Status> {
        if let Stage::Done(status) = self.stage { Some(status) } else { None }
    }

    /// Ends a receive that no message has met.
    pub(super) fn withdraw(&self, state: &mut EngineState) -> bool {
        matches!(self.stage, Stage::Posted) && state.mailbox(self.mailbox).withdraw(self.number)
    }

    fn header(&self, kind: Kind, transfer: u64) -> Header {
        Header { transfer, ..Header::new(self.mailbox, kind, Stamp::default()) }
    }

    /// Does what can be done without waiting.
    pub(crate) fn step(
        &mut self,
        state: &mut EngineState,
        group: &GroupState,
        call_id: CallId,
        message: &mut Message<'_>,
    ) -> Result<(), Fault> {
        let members = &group.identity.members;
        if matches!(self.stage, Stage::Announced)
            && state.mailbox(self.mailbox).cleared.remove(&self.number)
        {
            self.stage = Stage::Sending(0, VecDeque::new());
        }
        if matches!(self.stage, Stage::Posted)
            && let Some(packet) = state.mailbox(self.mailbox).matched.remove(&self.number)
        {
            let status = check(group, call_id, &packet, message)?;
            self.stage = Stage::Receiving(status, packet.header.transfer, 0);
            self.open(state, group, packet)?;
        }
        let (piece, unit) = (self.header(Kind::Data, self.number), message.view().dtype().size());
        let (peer, tag) = (message.peer, message.tag);
        match (&mut self.stage, message.reborrow().payload) {
            (Stage::Sending(packed, under_way), Payload::Send(view)) => {
                let (bytes, peer) = (view.host().expect(ON_HOST), peer.expect("a send has a peer"));
                while under_way.front().map_or(Ok(false), |&packet| state.has_left(packet))? {
                    under_way.pop_front();
                    state.progress += 1;
                }
                for bytes in bytes[*packed..].chunks(PIECE).take(WINDOW - under_way.len()) {
                    under_way.push_back(state.send(members[peer], piece, bytes)?);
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
                for packet in state
                    .mailbox(self.mailbox)
                    .pieces
                    .remove(&(members[status.source], *transfer))
                    .unwrap_or_default()
                {
                    buffer[*filled..][..packet.payload().len()].copy_from_slice(packet.payload());
                    *filled += packet.payload().len();
                    state.progress += 1;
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
    fn open(&self, state: &mut EngineState, group: &GroupState, packet: Packet) -> Result<()> {
        let (sender, transfer) = (packet.sender, packet.header.transfer);
        if packet.header.kind == Kind::Rts {
            return state.send(sender, self.header(Kind::Cts, transfer), &[]).map(drop);
        }
        let mailbox = state.mailbox(self.mailbox);
        let owed = mailbox.owed.entry(sender).or_default();
        *owed += packet.payload().len() + OVERHEAD;
        let due = (*owed >= allowance(group.size()) / 2).then(|| std::mem::take(owed) as u64);
        mailbox.pieces.insert((sender, transfer), [packet].into());
        due.map_or(Ok(()), |count| {
            state.send(sender, Header { count, ..self.header(Kind::Credit, 0) }, &[]).map(drop)
        })
    }
}

/// The status of a receive, if the message that has met it is of its type and length.
fn check(
    group: &GroupState,
    call_id: CallId,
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
        return Err(Cause::dtype(call_id, (sender, stamp), (group.rank(), expected)));
    }
    if count == view.count()
        || (count < view.count() && matches!(message.payload, Payload::RecvUpTo(_)))
    {
        Ok(Status::new(sender, message.tag, count))
    } else {
        Err(Cause::length(call_id, (sender, count), (group.rank(), view.count())))
    }
}
