//! One send or receive. Whoever owns its buffer steps it, and copies between that and packets.

use std::collections::VecDeque;

use c10d_core::backend::{Arrival, GroupState, allowance};
use c10d_core::call::{CallId, Message, Payload, Stamp};
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Result, Status};

use super::mailbox::PostedReceive;
use super::packet::{Header, Kind, Packet};
use super::{EngineState, ON_HOST};

/// The most bytes in a packet. A message that fits is sent eagerly, if the sender has the credit.
const MAX_PAYLOAD: usize = 128 << 10;
/// How many packets of a message may be in flight.
const WINDOW: usize = 4;
/// What an eager message costs its receiver beyond its bytes.
const OVERHEAD: usize = 256;

#[derive(Debug)]
enum Stage {
    /// A send has sent its `Rts`, and waits for the `Cts`.
    AwaitingCts,
    Sending {
        /// How many bytes have been copied into packets.
        packed: usize,
        /// The wire's numbers for the packets that MPI has yet to send.
        in_flight: VecDeque<u64>,
    },
    /// A receive waits for a message.
    Posted(PostedReceive),
    Receiving {
        status: Status,
        /// The sender's number for the message.
        transfer: u64,
        /// How many bytes have been copied into the buffer.
        filled: usize,
    },
    Done(Status),
}

#[derive(Debug)]
pub(crate) struct Transfer {
    pub(super) mailbox: u64,
    number: u64,
    /// When the message came that has matched this receive.
    pub(super) arrival: u64,
    stage: Stage,
}

impl Transfer {
    pub(crate) fn start(
        state: &mut EngineState,
        mailbox: u64,
        group: &GroupState,
        message: &Message<'_>,
    ) -> Result<Self> {
        state.last_transfer += 1;
        let number = state.last_transfer;
        let peer = message.peer.map(|rank| group.identity.members[rank]);
        let channel = message.channel as u64;
        let tag = message.tag;
        let (Payload::Send(view), Some(peer)) = (&message.payload, peer) else {
            let receive = PostedReceive { transfer: number, sender: peer, channel, tag };
            state.mailbox(mailbox).post(receive);
            return Ok(Self { mailbox, number, arrival: 0, stage: Stage::Posted(receive) });
        };
        let bytes = view.host().expect(ON_HOST);
        let spent = state.mailbox(mailbox).spent.entry(peer).or_default();
        let header = |kind| Header {
            tag,
            channel,
            transfer: number,
            count: view.count() as u64,
            ..Header::new(mailbox, kind, Stamp::message(view.dtype()))
        };
        let cost = bytes.len() + OVERHEAD;
        let stage = if bytes.len() <= MAX_PAYLOAD && *spent + cost <= allowance(group.size()) {
            *spent += cost;
            let packet = state.send(peer, header(Kind::Eager), bytes)?;
            Stage::Sending { packed: bytes.len(), in_flight: [packet].into() }
        } else {
            state.send(peer, header(Kind::Rts), &[])?;
            Stage::AwaitingCts
        };
        Ok(Self { mailbox, number, arrival: 0, stage })
    }

    pub(crate) fn status(&self) -> Option<Status> {
        if let Stage::Done(status) = self.stage { Some(status) } else { None }
    }

    /// Ends a receive that no message has matched.
    pub(super) fn withdraw(&self, state: &mut EngineState) -> bool {
        matches!(self.stage, Stage::Posted(receive) if state.mailbox(self.mailbox).withdraw(receive))
    }

    /// Ends a receive that is not done, and tells whether it did. Its message is not lost.
    pub(super) fn abandon(
        &self,
        state: &mut EngineState,
        group: &GroupState,
        message: &Message<'_>,
    ) -> bool {
        let mailbox = state.mailbox(self.mailbox);
        match self.stage {
            Stage::Posted(receive) => match mailbox.matched.remove(&self.number) {
                Some(packet) => mailbox.offer(packet),
                None => return mailbox.withdraw(receive),
            },
            Stage::Receiving { status: Status { source, tag, len, .. }, transfer, filled } => {
                let (view, channel) = (message.view(), message.channel);
                let arrival = Arrival {
                    source,
                    channel,
                    tag,
                    dtype: view.dtype(),
                    count: len,
                    time: self.arrival,
                };
                mailbox.put_back(
                    group,
                    arrival,
                    Some(transfer),
                    &view.host().expect(ON_HOST)[..filled],
                );
            }
            _ => return false,
        }
        true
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
        if matches!(self.stage, Stage::AwaitingCts)
            && state.mailbox(self.mailbox).cleared.remove(&self.number)
        {
            self.stage = Stage::Sending { packed: 0, in_flight: VecDeque::new() };
        }
        if matches!(self.stage, Stage::Posted(_))
            && let Some(packet) = state.mailbox(self.mailbox).matched.remove(&self.number)
        {
            let status = check_match(group, call_id, &packet, message)?;
            self.stage = Stage::Receiving { status, transfer: packet.header.transfer, filled: 0 };
            self.arrival = packet.arrival;
            self.accept(state, group, packet)?;
        }
        let data_header = self.header(Kind::Data, self.number);
        let unit = message.view().dtype().size();
        let Message { peer, tag, .. } = *message;
        match (&mut self.stage, message.reborrow().payload) {
            (Stage::Sending { packed, in_flight }, Payload::Send(view)) => {
                let bytes = view.host().expect(ON_HOST);
                let peer = peer.expect("a send has a peer");
                while let Some(&packet) = in_flight.front()
                    && state.is_sent(packet)?
                {
                    in_flight.pop_front();
                    state.progress += 1;
                }
                let room = WINDOW - in_flight.len();
                for chunk in bytes[*packed..].chunks(MAX_PAYLOAD).take(room) {
                    let packet = state.send(members[peer], data_header, chunk)?;
                    in_flight.push_back(packet);
                    *packed += chunk.len();
                }
                if in_flight.is_empty() {
                    self.stage = Stage::Done(Status::new(peer, tag, view.count()));
                }
            }
            (
                Stage::Receiving { status, transfer, filled },
                Payload::Recv(view) | Payload::RecvUpTo(view),
            ) => {
                let buffer = &mut view.host().expect(ON_HOST)[..status.len * unit];
                let key = (members[status.source], *transfer);
                let packets = state.mailbox(self.mailbox).data.remove(&key).unwrap_or_default();
                for packet in packets {
                    let payload = packet.payload();
                    buffer[*filled..][..payload.len()].copy_from_slice(payload);
                    *filled += payload.len();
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

    /// Answers an `Rts` with a `Cts`. An eager packet is queued as the message's data, and credit
    /// goes back to the sender once half of its allowance is owed.
    fn accept(&self, state: &mut EngineState, group: &GroupState, packet: Packet) -> Result<()> {
        let sender = packet.sender;
        let transfer = packet.header.transfer;
        match packet.header.kind {
            Kind::Rts => {
                return state.send(sender, self.header(Kind::Cts, transfer), &[]).map(drop);
            }
            Kind::Returned => return Ok(()),
            _ => {}
        }
        let mailbox = state.mailbox(self.mailbox);
        let owed = mailbox.owed.entry(sender).or_default();
        *owed += packet.payload().len() + OVERHEAD;
        let due = (*owed >= allowance(group.size()) / 2).then(|| std::mem::take(owed) as u64);
        mailbox.data.insert((sender, transfer), [packet].into());
        if let Some(count) = due {
            let credit = Header { count, ..self.header(Kind::Credit, 0) };
            state.send(sender, credit, &[])?;
        }
        Ok(())
    }
}

/// The status of a receive, if the message that has matched it has the right type and length.
fn check_match(
    group: &GroupState,
    call_id: CallId,
    packet: &Packet,
    message: &Message<'_>,
) -> Result<Status, Cause> {
    let sender = group.rank_of(packet.sender).unwrap_or(packet.sender);
    let view = message.view();
    let count = packet.header.count as usize;
    let stamp = Stamp(packet.header.stamp);
    let expected = Stamp::message(view.dtype());
    if stamp != expected {
        return Err(Cause::dtype(call_id, (sender, stamp), (group.rank(), expected)));
    }
    let may_be_shorter = matches!(message.payload, Payload::RecvUpTo(_));
    if count == view.count() || (count < view.count() && may_be_shorter) {
        Ok(Status::new(sender, message.tag, count))
    } else {
        Err(Cause::length(call_id, (sender, count), (group.rank(), view.count())))
    }
}
