//! The receiving half of a link: parsing frames, and landing their bytes.

mod matching;

use std::collections::VecDeque;
use std::ops::Range;
use std::{hint, io};

use c10d_core::call::Channel;

use super::frame::{Envelope, Frame, HEADER, MatchKey, violation};
use super::outbound::{BUDGET, Outbound, charge};
use super::request::{Ending, Ledger, Transfer};
use crate::links::{Link, ready};

/// How much is read along with a header, so that a small message takes one system call.
const READ_AHEAD: usize = 4096;
/// The longest message that takes the express path. Longer ones gain nothing, and with its header
/// this fits what is read ahead.
pub(super) const EXPRESS_LIMIT: usize = 2048;
/// Stands for the offer of a receive whose sender gave up halfway. Real offers count from 1.
const NO_OFFER: u64 = 0;

/// A message that came before its receive.
#[derive(Debug)]
struct Early {
    envelope: Envelope,
    time: u64,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Held(Vec<u8>),
    Offered(u64),
    /// Offered by a peer that has since left. It keeps its place, or a receive would take the next.
    Lost,
}

/// The message whose chunks are arriving.
#[derive(Debug)]
struct Arriving {
    len: usize,
    filled: usize,
    sink: Sink,
}

#[derive(Debug)]
enum Sink {
    Request(usize),
    Held(Envelope, Vec<u8>),
    Discard,
}

/// The other things that receiving touches.
pub(super) struct Context<'a> {
    pub(super) peer: usize,
    pub(super) ledger: &'a mut Ledger,
    pub(super) outbound: &'a mut Outbound,
}

#[derive(Debug)]
pub(super) struct Inbound {
    ahead: Vec<u8>,
    unparsed: Range<usize>,
    chunk_left: usize,
    arriving: Option<Arriving>,
    /// Unmatched receives, oldest first.
    posted: VecDeque<usize>,
    early: VecDeque<Early>,
    /// Accepted offers, each with its request and length.
    accepted: Vec<(u64, usize, usize)>,
    /// The peer's credit in all, how much of it is used, and how much of that is free again.
    allowance: usize,
    used: usize,
    freed: usize,
    /// A sweep began to read the arriving message, so its sender is probably blocked on it.
    draining: bool,
    /// Reading stopped for want of budget, with input perhaps left.
    is_cut_short: bool,
}

impl Inbound {
    pub(super) fn new(allowance: usize) -> Self {
        Self {
            ahead: vec![0; READ_AHEAD],
            unparsed: 0..0,
            chunk_left: 0,
            arriving: None,
            posted: VecDeque::new(),
            early: VecDeque::new(),
            accepted: Vec::new(),
            allowance,
            used: 0,
            freed: 0,
            draining: false,
            is_cut_short: false,
        }
    }

    /// Whether a receive is waiting for this link. Otherwise its input is best left where it is,
    /// to be copied once and straight to the buffer that will ask for it.
    pub(super) fn is_awaited(&self) -> bool {
        !self.posted.is_empty()
            || !self.accepted.is_empty()
            || self
                .arriving
                .as_ref()
                .is_some_and(|arriving| self.draining || matches!(arriving.sink, Sink::Request(_)))
    }

    /// Whether the link must be read again although the poller reports nothing: it announces input
    /// only once.
    pub(super) fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// Returns a message's credit, in batches.
    fn free(&mut self, len: usize, outbound: &mut Outbound) {
        self.freed += charge(len);
        if self.freed >= self.allowance / 8 {
            outbound.note(Frame::Credit(self.freed));
            (self.used, self.freed) = (self.used - self.freed, 0);
        }
    }

    /// Receives a whole message with no request, if it is the next thing to come within `looks`.
    /// Anything else that was read is left for `pump`, which the transfer's request then calls.
    #[inline]
    pub(super) fn express(
        &mut self,
        link: &mut dyn Link,
        outbound: &mut Outbound,
        transfer: &mut Transfer<'_>,
        looks: u32,
    ) -> Option<usize> {
        const { assert!(HEADER + EXPRESS_LIMIT <= READ_AHEAD) };
        let is_idle = self.unparsed.is_empty() && self.chunk_left == 0 && self.arriving.is_none();
        if !is_idle || !self.early.is_empty() {
            return None;
        }
        let room = &mut self.ahead[..HEADER + transfer.payload.bytes().len()];
        let read =
            (0..looks).find_map(|_| link.read(room).inspect_err(|_| hint::spin_loop()).ok())?;
        self.unparsed = 0..read;

        let (&header, payload) = room[..read].split_first_chunk()?;
        let Ok((Frame::Eager(envelope), chunk)) = Frame::decode(header) else { return None };
        let used = self.used + charge(payload.len());
        let is_whole = chunk == payload.len() && chunk == envelope.len && used <= self.allowance;
        if !is_whole || envelope.key != transfer.key || !transfer.fits(&envelope) {
            return None;
        }
        transfer.payload.landing()[..chunk].copy_from_slice(payload);
        (self.unparsed, self.used) = (0..0, used);
        // If this makes a note of credit, the link is no longer idle, and the next call sends it.
        self.free(chunk, outbound);
        Some(chunk)
    }

    /// Reads while input is awaited, or all there is if `drain`. Tells whether it read anything,
    /// and adds the groups that the peer has closed to `closed`.
    pub(super) fn pump(
        &mut self,
        link: &mut dyn Link,
        context: &mut Context<'_>,
        drain: bool,
        closed: &mut Vec<u64>,
    ) -> io::Result<bool> {
        let mut moved = 0;
        loop {
            self.parse(context, closed)?;
            let is_wanted = drain || self.is_awaited() || !context.ledger.any.is_empty();
            if !is_wanted {
                break;
            }
            if moved >= BUDGET {
                self.is_cut_short = true;
                break;
            }
            let chunk_left = self.chunk_left;
            let landing = self
                .arriving
                .as_mut()
                .filter(|_| chunk_left > 0)
                .and_then(|arriving| arriving.landing(context.ledger, chunk_left));
            let is_direct = landing.is_some();
            let outcome = match landing {
                Some(landing) => link.read(landing),
                None => {
                    self.ahead.copy_within(self.unparsed.clone(), 0);
                    self.unparsed = 0..self.unparsed.len();
                    link.read(&mut self.ahead[self.unparsed.end..])
                }
            };
            let Some(len) = ready(outcome)? else {
                self.is_cut_short = false;
                break;
            };
            moved += len;
            if is_direct { self.advance(len, context) } else { self.unparsed.end += len }
        }
        self.draining = self.arriving.is_some() && (self.draining || drain);
        Ok(moved > 0)
    }

    /// Uses up what was read ahead, down to less than a header. Nothing more may stay, because
    /// the poller would not report bytes that have already left the link.
    fn parse(&mut self, context: &mut Context<'_>, closed: &mut Vec<u64>) -> io::Result<()> {
        loop {
            let bytes = &self.ahead[self.unparsed.clone()];
            if self.chunk_left > 0 && !bytes.is_empty() {
                let len = self.chunk_left.min(bytes.len());
                if let Some(landing) = self
                    .arriving
                    .as_mut()
                    .and_then(|arriving| arriving.landing(context.ledger, len))
                {
                    landing.copy_from_slice(&bytes[..len]);
                }
                self.unparsed.start += len;
                self.advance(len, context);
            } else if let Some(&header) = bytes.first_chunk::<HEADER>() {
                self.unparsed.start += HEADER;
                let (frame, chunk) = Frame::decode(header)?;
                self.on_frame(frame, context, closed)?;
                if self
                    .arriving
                    .as_ref()
                    .is_some_and(|arriving| chunk > arriving.len - arriving.filled)
                {
                    return Err(violation("more bytes than the message has"));
                }
                self.chunk_left = chunk;
                self.advance(0, context);
            } else {
                return Ok(());
            }
        }
    }

    fn on_frame(
        &mut self,
        frame: Frame,
        context: &mut Context<'_>,
        closed: &mut Vec<u64>,
    ) -> io::Result<()> {
        // A receive whose sender gave up waits on, for the group's failure that must follow.
        if matches!(frame, Frame::Eager(_) | Frame::Offer(..) | Frame::Body(_)) {
            match self.arriving.take() {
                Some(Arriving { len, sink: Sink::Held(..), .. }) => {
                    self.free(len, context.outbound)
                }
                Some(Arriving { len, sink: Sink::Request(id), .. }) => {
                    self.accepted.push((NO_OFFER, id, len))
                }
                _ => {}
            }
        }
        match frame {
            Frame::Eager(envelope) => {
                self.used = self.used.saturating_add(charge(envelope.len));
                if self.used > self.allowance {
                    return Err(violation("more bytes than it has credit for"));
                }
                let sink = match self.match_receive(envelope.key, context) {
                    Some(id) if Self::check(id, envelope, context) => Sink::Request(id),
                    None if Self::is_open(envelope.key, context) => {
                        Sink::Held(envelope, context.ledger.spare(envelope.len))
                    }
                    _ => Sink::Discard,
                };
                if !matches!(sink, Sink::Held(..)) {
                    self.free(envelope.len, context.outbound);
                }
                self.arriving = Some(Arriving { len: envelope.len, filled: 0, sink });
            }
            Frame::Offer(envelope, offer) => match self.match_receive(envelope.key, context) {
                Some(id) => self.take_offer(id, envelope, offer, context),
                None if Self::is_open(envelope.key, context) => {
                    self.early.push_back(Early {
                        envelope,
                        time: context.ledger.tick(),
                        body: Body::Offered(offer),
                    });
                }
                None => {}
            },
            // With no arriving message, as after a withdrawal, chunks are discarded.
            Frame::Body(offer) => {
                let accepted = self
                    .accepted
                    .extract_if(.., |&mut (known, ..)| known == offer && offer != NO_OFFER)
                    .next();
                self.arriving = accepted.map(|(_, id, len)| Arriving {
                    len,
                    filled: 0,
                    sink: Sink::Request(id),
                });
            }
            Frame::More => {}
            Frame::Accept(offer) => context.outbound.accept(offer),
            Frame::Credit(credit) => context.outbound.grant(credit),
            Frame::Probe(group) => {
                Self::is_open(MatchKey { group, channel: Channel::User, tag: 0 }, context);
            }
            Frame::Closed(group) => closed.push(group),
        }
        Ok(())
    }

    /// Whether anyone here may yet want a message. If not, the peer is told.
    fn is_open(key: MatchKey, context: &mut Context<'_>) -> bool {
        let is_open =
            key.channel == Channel::Setup || context.ledger.groups.contains_key(&key.group);
        if !is_open {
            context.outbound.note(Frame::Closed(key.group));
        }
        is_open
    }

    /// Counts `len` bytes of the chunk as delivered, and finishes the message if they were its last.
    fn advance(&mut self, len: usize, context: &mut Context<'_>) {
        self.chunk_left -= len;
        let is_complete = |arriving: &mut Arriving| {
            arriving.filled += len;
            arriving.filled == arriving.len
        };
        match self.arriving.take_if(is_complete) {
            Some(Arriving { len, sink: Sink::Request(id), .. }) => {
                context.ledger.end(id, Ending::Done { peer: context.peer, len })
            }
            Some(Arriving { sink: Sink::Held(envelope, bytes), .. }) => {
                self.early.push_back(Early {
                    envelope,
                    time: context.ledger.tick(),
                    body: Body::Held(bytes),
                });
            }
            _ => {}
        }
    }
}

impl Arriving {
    /// Its envelope, if no receive has asked for it yet.
    fn held(&self) -> Option<&Envelope> {
        if let Sink::Held(envelope, _) = &self.sink { Some(envelope) } else { None }
    }

    /// Where the next `len` bytes go, unless nowhere.
    fn landing<'a>(&'a mut self, ledger: &'a mut Ledger, len: usize) -> Option<&'a mut [u8]> {
        let range = self.filled..self.filled + len;
        match &mut self.sink {
            Sink::Request(id) => Some(&mut ledger.requests[*id].transfer.payload.landing()[range]),
            Sink::Held(_, bytes) => Some(&mut bytes[range]),
            Sink::Discard => None,
        }
    }
}
