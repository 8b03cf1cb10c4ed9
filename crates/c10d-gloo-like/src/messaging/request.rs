//! Sends and receives in flight.

use c10d_core::Error;
use c10d_core::backend::GroupState;
use c10d_core::call::{CallId, Channel, HostPayload, Message, Payload, Stamp};
use c10d_core::failure::{Cause, Fault, Suspicion};

use super::frame::{Envelope, MatchKey};

pub(crate) const ON_HOST: &str = "the group lets no device buffer through to this backend";

/// One send or receive. Throughout `messaging`, peers are ranks of the job.
#[derive(Debug)]
pub(crate) struct Transfer<'a> {
    /// `None` receives from anyone.
    pub(crate) peer: Option<usize>,
    pub(crate) key: MatchKey,
    pub(crate) stamp: Stamp,
    /// The size of an element, for error messages.
    pub(crate) unit: usize,
    pub(crate) payload: HostPayload<'a>,
}

impl<'a> Transfer<'a> {
    #[inline(always)]
    pub(crate) fn of(group: &GroupState, message: Message<'a>) -> Self {
        let identity = &group.identity;
        let dtype = message.view().dtype();
        Self {
            peer: message.peer.map(|rank| identity.members[rank]),
            key: MatchKey { group: identity.id, channel: message.channel, tag: message.tag },
            stamp: Stamp::message(dtype),
            unit: message.view().unit(),
            payload: message.payload.host().expect(ON_HOST),
        }
    }

    pub(super) fn is_send(&self) -> bool {
        self.payload.is_send()
    }

    pub(super) fn envelope(&self) -> Envelope {
        Envelope { key: self.key, stamp: self.stamp, len: self.payload.bytes().len() }
    }

    /// Whether a message that matched this receive is the one it expects.
    pub(super) fn fits(&self, message: &Envelope) -> bool {
        let room = self.payload.bytes().len();
        message.stamp == self.stamp
            && (message.len == room
                || (message.len < room && matches!(self.payload, Payload::RecvUpTo(_))))
    }
}

#[derive(Clone, Debug)]
pub(super) enum Ending {
    Done {
        peer: usize,
        len: usize,
    },
    /// The peer has closed the group, or its link has ended.
    Gone(usize),
    /// The socket broke in the middle of the message.
    Severed(usize),
    /// The peer's message does not fit.
    Differs(usize, Envelope),
    Broken(Error),
}

/// How far a request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// A send of which nothing has left.
    Queued,
    /// A send whose offer the peer has yet to accept.
    Offered,
    /// A send whose payload has left up to this offset.
    Sending(usize),
    /// A receive that no message has matched.
    Unmatched,
    /// A receive of the message that has this id at its sender.
    Receiving(u64),
    /// Ended or withdrawn, so that no link uses its buffer.
    Idle,
}

#[derive(Debug)]
pub(super) struct Request {
    /// Not really `'static`: whoever started the request removes it before the buffer's borrow
    /// ends.
    pub(super) transfer: Transfer<'static>,
    /// When the request started, by the ledger's clock. It decides whether a receive from one peer
    /// or a receive from any rank is older. It is also a posted request's ticket, and a
    /// message's id.
    pub(super) time: u64,
    /// When the message came that has matched this receive.
    pub(super) arrival: u64,
    pub(super) is_posted: bool,
    pub(super) stage: Stage,
    pub(super) ending: Option<Ending>,
}

impl Request {
    /// Once the request has ended: the peer's rank in `group` and the length in elements, or the
    /// fault.
    pub(super) fn result(
        &self,
        group: &GroupState,
        call_id: CallId,
    ) -> Option<Result<(usize, usize), Fault>> {
        let transfer = &self.transfer;
        let rank = |peer: usize| group.rank_of(peer).unwrap_or(group.rank());
        let elements = |bytes: usize| bytes.checked_div(transfer.unit).unwrap_or(0);
        let fault = match *self.ending.as_ref()? {
            Ending::Done { peer, len } => {
                // Only a user's receive needs the rank, and finding it takes a search in a
                // sub-group.
                let is_users = matches!(transfer.key.channel, Channel::User | Channel::Object);
                let source = if is_users { rank(peer) } else { 0 };
                return Some(Ok((source, elements(len))));
            }
            Ending::Gone(peer) => Suspicion::Gone(rank(peer)).into(),
            Ending::Severed(peer) => Suspicion::Severed(rank(peer)).into(),
            Ending::Broken(ref error) => error.clone().into(),
            Ending::Differs(peer, message) if message.stamp == transfer.stamp => {
                let sender = (rank(peer), elements(message.len));
                let receiver = (group.rank(), elements(transfer.payload.bytes().len()));
                Cause::length(call_id, sender, receiver).into()
            }
            Ending::Differs(peer, message) if transfer.key.channel == Channel::Collective => {
                Suspicion::Disagrees { rank: rank(peer), stamp: message.stamp }.into()
            }
            Ending::Differs(peer, message) => {
                let sender = (rank(peer), message.stamp);
                let receiver = (group.rank(), transfer.stamp);
                Cause::dtype(call_id, sender, receiver).into()
            }
        };
        Some(Err(fault))
    }
}
