//! Pairing messages with receives, whichever comes first.

use std::collections::VecDeque;

use super::{AcceptedOffer, Arriving, Body, Context, Early, Inbound, Sink};
use crate::messaging::frame::{Envelope, Frame, MatchKey};
use crate::messaging::outbound::Outbound;
use crate::messaging::request::{Ending, Ledger};

impl Inbound {
    /// When the oldest early message for `key` came, if there is one.
    pub(in crate::messaging) fn earliest(&self, key: MatchKey) -> Option<u64> {
        let held = self.arriving.as_ref().and_then(Arriving::held);
        let is_arriving = held.is_some_and(|envelope| envelope.key == key);
        self.early
            .iter()
            .find(|early| early.envelope.key == key)
            .map(|early| early.time)
            .or(is_arriving.then_some(u64::MAX))
    }

    /// Matches a receive with an early message, and tells whether there was one.
    pub(in crate::messaging) fn claim(&mut self, id: usize, context: &mut Context<'_>) -> bool {
        let key = context.ledger.transfer(id).key;
        let index = self.early.iter().position(|early| early.envelope.key == key);
        let early = index.and_then(|index| self.early.remove(index));
        if let Some(Early { envelope, body, .. }) = early {
            match body {
                Body::Offered(offer) => self.take_offer(id, envelope, offer, context),
                Body::Lost => context.ledger.end(id, Ending::Gone(context.peer)),
                Body::Held(bytes) => {
                    if self.take_held(id, envelope, bytes, envelope.len, context) {
                        let ending = Ending::Done { peer: context.peer, len: envelope.len };
                        context.ledger.end(id, ending);
                    }
                }
            }
            return true;
        }
        let is_wanted =
            |arriving: &mut Arriving| arriving.held().is_some_and(|envelope| envelope.key == key);
        let Some(Arriving { len, filled, sink: Sink::Held(envelope, bytes) }) =
            self.arriving.take_if(is_wanted)
        else {
            return false;
        };
        let sink = if self.take_held(id, envelope, bytes, filled, context) {
            Sink::Request(id)
        } else {
            Sink::Discard
        };
        self.arriving = Some(Arriving { len, filled, sink });
        true
    }

    pub(in crate::messaging) fn post(&mut self, id: usize) {
        self.posted.push_back(id);
    }

    /// Binds a receive to this peer, and tells whether the message fits. If not, the receive ends.
    pub(super) fn check(id: usize, envelope: Envelope, context: &mut Context<'_>) -> bool {
        let transfer = &mut context.ledger.requests[id].transfer;
        transfer.peer = Some(context.peer);
        let fits = transfer.fits(&envelope);
        if !fits {
            context.ledger.end(id, Ending::Differs(context.peer, envelope));
        }
        fits
    }

    fn take_held(
        &mut self,
        id: usize,
        envelope: Envelope,
        bytes: Vec<u8>,
        filled: usize,
        context: &mut Context<'_>,
    ) -> bool {
        let fits = Self::check(id, envelope, context);
        if fits {
            let buffer = context.ledger.requests[id].transfer.payload.landing();
            buffer[..filled].copy_from_slice(&bytes[..filled]);
        }
        context.ledger.recycle(bytes);
        self.free(envelope.len, context.outbound);
        fits
    }

    pub(super) fn take_offer(
        &mut self,
        id: usize,
        envelope: Envelope,
        offer: u64,
        context: &mut Context<'_>,
    ) {
        if Self::check(id, envelope, context) {
            self.accepted.push(AcceptedOffer { offer, request: id, len: envelope.len });
            context.outbound.push_control(Frame::Accept(offer));
        }
    }

    /// Takes the oldest receive that wants a message for `key` from this peer.
    pub(super) fn match_receive(
        &mut self,
        key: MatchKey,
        context: &mut Context<'_>,
    ) -> Option<usize> {
        let Ledger { requests, any, .. } = &mut *context.ledger;
        let first = |queue: &VecDeque<usize>| {
            queue
                .iter()
                .position(|&id| requests[id].transfer.key == key)
                .map(|index| (requests[queue[index]].time, index))
        };
        match (first(&self.posted), first(any)) {
            (Some(own), Some(anyone)) if anyone < own => any.remove(anyone.1),
            (Some((_, index)), _) => self.posted.remove(index),
            (None, anyone) => any.remove(anyone?.1),
        }
    }

    /// Every request that is not complete, the unmatched ones first.
    pub(in crate::messaging) fn requests(&self) -> impl Iterator<Item = usize> {
        let filling = self.arriving.as_ref().and_then(|arriving| {
            if let Sink::Request(id) = arriving.sink { Some(id) } else { None }
        });
        let accepted = self.accepted.iter().map(|accepted| accepted.request);
        self.posted.iter().copied().chain(accepted).chain(filling)
    }

    pub(in crate::messaging) fn is_unmatched(&self, id: usize) -> bool {
        self.posted.contains(&id)
    }

    /// Lets go of a request and its buffer. What is left of its message will be discarded.
    pub(in crate::messaging) fn withdraw(&mut self, id: usize) {
        self.posted.retain(|&posted| posted != id);
        self.accepted.retain(|accepted| accepted.request != id);
        if let Some(arriving) = &mut self.arriving
            && matches!(arriving.sink, Sink::Request(filling) if filling == id)
        {
            arriving.sink = Sink::Discard;
        }
    }

    /// Drops the early messages of a group that is closed here.
    pub(in crate::messaging) fn forget_group(&mut self, group: u64, outbound: &mut Outbound) {
        let (dropped, kept): (VecDeque<_>, _) =
            self.early.drain(..).partition(|early| early.envelope.key.group == group);
        self.early = kept;
        for early in dropped {
            if matches!(early.body, Body::Held(_)) {
                self.free(early.envelope.len, outbound);
            }
        }
        if let Some(arriving) = &mut self.arriving
            && arriving.held().is_some_and(|envelope| envelope.key.group == group)
        {
            arriving.sink = Sink::Discard;
            let len = arriving.len;
            self.free(len, outbound);
        }
    }

    /// Drops what can no longer be completed now that the peer has left the group, or all groups.
    pub(in crate::messaging) fn forget_unfinished(
        &mut self,
        group: Option<u64>,
        outbound: &mut Outbound,
    ) {
        let concerns = |envelope: &Envelope| group.is_none_or(|group| group == envelope.key.group);
        for early in &mut self.early {
            if matches!(early.body, Body::Offered(_)) && concerns(&early.envelope) {
                early.body = Body::Lost;
            }
        }
        let unfinished = self.arriving.take_if(|arriving| arriving.held().is_some_and(concerns));
        if let Some(arriving) = unfinished {
            self.free(arriving.len, outbound);
        }
    }
}
