//! Binding a link's messages to receives, or holding them until one comes.

use std::{io, mem};

use c10d_core::call::Channel;
use c10d_kernels::copy;

use super::{Arriving, Context, Inbound, Sink};
use crate::messaging::frame::{Envelope, Frame, MatchKey, violation};
use crate::messaging::ledger::{Body, Early, Ledger};
use crate::messaging::outbound::Outbound;
use crate::messaging::request::{Ending, Request, Stage};

impl Context<'_> {
    /// Binds a receive to this peer, and tells whether the message fits. If not, the receive ends.
    fn bind(&mut self, request: usize, envelope: Envelope, message: u64) -> bool {
        let receive = &mut self.ledger.requests[request];
        receive.transfer.peer = Some(self.peer);
        receive.stage = Stage::Receiving(message);
        let fits = receive.transfer.fits(&envelope);
        if !fits {
            self.ledger.end(request, Ending::Differs(self.peer, envelope));
        }
        fits
    }

    /// Binds a receive to a message whose first `filled` bytes are `held`, and copies those.
    fn bind_held(
        &mut self,
        request: usize,
        (envelope, message): (Envelope, u64),
        held: Vec<u8>,
        filled: usize,
    ) -> bool {
        let fits = self.bind(request, envelope, message);
        if fits {
            let buffer = self.ledger.requests[request].transfer.payload.landing();
            copy(&mut buffer[..filled], &held[..filled]);
        }
        self.ledger.recycle(held);
        fits
    }

    /// Takes the oldest receive for a message that has just come.
    fn take_receive(&mut self, key: MatchKey) -> Option<usize> {
        let request = self.ledger.unmatched.take_receive(key, self.peer)?;
        self.ledger.requests[request].arrival = self.ledger.tick();
        Some(request)
    }

    /// Keeps a message that no receive has matched, and returns its time. If no receive ever will,
    /// the peer is told so instead.
    fn hold(&mut self, envelope: Envelope, body: Body) -> Option<u64> {
        let key = envelope.key;
        (key.channel == Channel::Setup || self.confirm_open(key.group)).then(|| {
            let time = self.ledger.tick();
            self.ledger.unmatched.hold(
                key,
                self.peer,
                time,
                Early { envelope, body, time, is_charged: true },
            );
            time
        })
    }

    /// Whether a group is open here. If not, the peer is sent [`Frame::Closed`].
    pub(super) fn confirm_open(&mut self, group: u64) -> bool {
        let is_open = self.ledger.groups.contains_key(&group);
        if !is_open {
            self.outbound.push_control(Frame::Closed(group));
        }
        is_open
    }
}

impl Inbound {
    pub(super) fn on_eager(
        &mut self,
        envelope: Envelope,
        id: u64,
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        let Envelope { key, len, .. } = envelope;
        if !self.account.spend(len) {
            return Err(violation("more bytes than it has credit for"));
        }
        let sink = match context.take_receive(key) {
            Some(request) if context.bind(request, envelope, id) => Sink::Request(request),
            Some(_) => Sink::Discard,
            None => match context.hold(envelope, Body::Arriving(id)) {
                Some(time) => Sink::Held {
                    envelope,
                    time,
                    bytes: context.ledger.spare(len),
                    is_charged: true,
                },
                None => Sink::Discard,
            },
        };
        if !matches!(sink, Sink::Held { .. }) {
            self.free(len, context.outbound);
        }
        self.current = Some(Arriving { id, len, filled: 0, sink });
        Ok(())
    }

    pub(super) fn on_offer(&mut self, envelope: Envelope, id: u64, context: &mut Context<'_>) {
        match context.take_receive(envelope.key) {
            Some(request) => self.accept(request, envelope, id, context),
            None => drop(context.hold(envelope, Body::Offered(id))),
        }
    }

    fn accept(&mut self, request: usize, envelope: Envelope, id: u64, context: &mut Context<'_>) {
        if context.bind(request, envelope, id) {
            let len = envelope.len;
            self.paused.insert(id, Arriving { id, len, filled: 0, sink: Sink::Request(request) });
            context.outbound.push_control(Frame::Accept(id));
            if let Some(credit) = self.account.grow(len, &mut context.ledger.reserve) {
                context.outbound.push_control(Frame::Credit(credit));
            }
        }
    }

    /// Gives a receive the early message that it has matched.
    pub(in crate::messaging) fn claim(
        &mut self,
        request: usize,
        Early { envelope, body, time, is_charged }: Early,
        context: &mut Context<'_>,
    ) {
        let peer = context.peer;
        context.ledger.requests[request].arrival = time;
        match body {
            Body::Offered(id) => return self.accept(request, envelope, id, context),
            Body::Lost => return context.ledger.end(request, Ending::Gone(peer)),
            Body::Held(bytes) => {
                if context.bind_held(request, (envelope, 0), bytes, envelope.len) {
                    context.ledger.end(request, Ending::Done { peer, len: envelope.len });
                }
            }
            Body::Arriving(id) => {
                let is_it = |arriving: &&mut Arriving| arriving.held() == Some(&envelope);
                // Only a peer that uses an id twice makes this fail.
                let Some(arriving) = self.arriving(id).find(is_it) else {
                    return context.ledger.end(request, Ending::Gone(peer));
                };
                if let Sink::Held { bytes, .. } = mem::replace(&mut arriving.sink, Sink::Discard)
                    && context.bind_held(request, (envelope, id), bytes, arriving.filled)
                {
                    arriving.sink = Sink::Request(request);
                }
            }
        }
        if is_charged {
            self.free(envelope.len, context.outbound);
        }
    }

    /// Takes message `id` away from the receive that it is filling, and makes it an early one again.
    pub(in crate::messaging) fn divert(
        &mut self,
        request: usize,
        id: u64,
        ledger: &Ledger,
    ) -> Option<Early> {
        let arriving = self.arriving(id).find(|it| it.fills(request))?;
        let Request { transfer, arrival: time, .. } = &ledger.requests[request];
        let (envelope, time) = (Envelope { len: arriving.len, ..transfer.envelope() }, *time);
        let mut bytes = vec![0; arriving.len];
        copy(&mut bytes[..arriving.filled], &transfer.payload.bytes()[..arriving.filled]);
        arriving.sink = Sink::Held { envelope, time, bytes, is_charged: false };
        self.draining = true;
        Some(Early { envelope, body: Body::Arriving(id), time, is_charged: false })
    }

    fn arriving(&mut self, id: u64) -> impl Iterator<Item = &mut Arriving> {
        self.current.iter_mut().filter(move |it| it.id == id).chain(self.paused.get_mut(&id))
    }

    /// Lets go of the buffer that message `id` is filling. What is left of it will be discarded.
    pub(in crate::messaging) fn withdraw(&mut self, request: usize, id: u64) {
        self.current.take_if(|current| current.fills(request));
        if self.paused.get(&id).is_some_and(|paused| paused.fills(request)) {
            self.paused.remove(&id);
        }
    }

    /// Discards the early messages that are still arriving, in one group or in all.
    pub(in crate::messaging) fn forget_unfinished(
        &mut self,
        group: Option<u64>,
        outbound: &mut Outbound,
    ) {
        let concerns = |arriving: &mut Arriving| {
            arriving.held().is_some_and(|held| group.is_none_or(|group| group == held.key.group))
        };
        let paused = self.paused.extract_if(.., |_, it| concerns(it)).map(|(_, it)| it);
        let charged =
            |it: Arriving| matches!(it.sink, Sink::Held { is_charged: true, .. }).then_some(it.len);
        let lens: Vec<usize> =
            paused.chain(self.current.take_if(concerns)).filter_map(charged).collect();
        for len in lens {
            self.free(len, outbound);
        }
    }
}
