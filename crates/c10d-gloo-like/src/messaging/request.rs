//! Sends and receives in flight, and the tables that both directions of every link share.

use std::collections::{BTreeMap, HashSet, VecDeque};

use c10d_core::Error;
use c10d_core::backend::GroupState;
use c10d_core::call::{CallId, Channel, HostPayload, Message, Payload, Stamp};
use c10d_core::failure::{Cause, Fault, Suspicion};
use slab::Slab;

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
    #[inline]
    pub(crate) fn of(group: &GroupState, message: Message<'a>) -> Self {
        let identity = &group.identity;
        let dtype = message.view().dtype();
        Self {
            peer: message.peer.map(|rank| identity.members[rank]),
            key: MatchKey { group: identity.id, channel: message.channel, tag: message.tag },
            stamp: Stamp::message(dtype),
            unit: dtype.size(),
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

#[derive(Debug)]
pub(super) struct Request {
    /// Not really `'static`: whoever started the request removes it before the buffer's borrow
    /// ends.
    pub(super) transfer: Transfer<'static>,
    /// When the request started, by the ledger's clock. It decides whether a receive from one peer
    /// or a receive from any rank is older. It is also a posted request's ticket, and an offer's
    /// id.
    pub(super) time: u64,
    pub(super) is_posted: bool,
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
                let source = if transfer.key.channel == Channel::User { rank(peer) } else { 0 };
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

/// How many buffers for early messages are kept for reuse.
const MAX_SPARES: usize = 8;
/// The longest buffer that is kept for reuse.
const MAX_SPARE_LEN: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub(super) requests: Slab<Request>,
    /// Unmatched receives from anyone, oldest first.
    pub(super) any: VecDeque<usize>,
    /// The groups that are open here, each with the peers that have closed it.
    pub(super) groups: BTreeMap<u64, HashSet<usize>>,
    /// The groups from which a request was withdrawn for a fault. Until such a group has failed,
    /// none of its requests may complete. Otherwise the message for the withdrawn receive would
    /// complete the next one.
    pub(super) faulted: HashSet<u64>,
    /// The groups that have lost a message to a broken socket, each with the peer, since this was
    /// last emptied.
    pub(super) severed: Vec<(u64, usize)>,
    /// The tickets of posted requests that have ended since this was last emptied.
    pub(super) ended: Vec<u64>,
    /// Whether anything has happened that a sleeping thread should look at.
    pub(super) changed: bool,
    clock: u64,
    spares: Vec<Vec<u8>>,
}

impl Ledger {
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub(super) fn transfer(&self, id: usize) -> &Transfer<'static> {
        &self.requests[id].transfer
    }

    #[inline]
    pub(super) fn has_faulted(&self, group: u64) -> bool {
        !self.faulted.is_empty() && self.faulted.contains(&group)
    }

    pub(super) fn is_faulted(&self, id: usize) -> bool {
        self.has_faulted(self.transfer(id).key.group)
    }

    /// Ends a request that no queue refers to any more.
    pub(super) fn end(&mut self, id: usize, ending: Ending) {
        if self.is_faulted(id) {
            return;
        }
        let request = &mut self.requests[id];
        request.ending = Some(ending);
        if request.is_posted {
            self.ended.push(request.time);
        }
        self.changed = true;
    }

    /// Stops an open group that has lost a message, so that the endpoint can have it failed.
    pub(super) fn sever(&mut self, group: u64, peer: usize) {
        if self.groups.contains_key(&group) {
            self.faulted.insert(group);
            self.severed.push((group, peer));
        }
    }

    /// A buffer of at least `len` bytes.
    pub(super) fn spare(&mut self, len: usize) -> Vec<u8> {
        let fitting = self
            .spares
            .iter()
            .enumerate()
            .filter(|(_, spare)| spare.len() >= len)
            .min_by_key(|(_, spare)| spare.len());
        // A much larger one would hold more memory than the message was given credit for.
        match fitting.filter(|(_, spare)| spare.len() <= 2 * len + 64) {
            Some((index, _)) => self.spares.remove(index),
            None => vec![0; len],
        }
    }

    pub(super) fn recycle(&mut self, buffer: Vec<u8>) {
        if (1..=MAX_SPARE_LEN).contains(&buffer.len()) {
            if self.spares.len() == MAX_SPARES {
                self.spares.remove(0);
            }
            self.spares.push(buffer);
        }
    }
}
