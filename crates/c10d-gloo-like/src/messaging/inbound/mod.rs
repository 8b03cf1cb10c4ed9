//! The receiving half of a link: parsing frames, and storing their bytes.

mod matching;

use std::collections::VecDeque;
use std::ops::Range;
use std::{hint, io, mem};

use c10d_core::call::Channel;

use super::frame::{Envelope, Frame, HEADER, MatchKey, violation};
use super::outbound::{BUDGET, Outbound, charge};
use super::request::{Ending, Ledger, Transfer};
use crate::links::{Link, ready};

/// How much is read along with a header, so that a small message takes one system call.
const READ_AHEAD: usize = 4096;
/// The longest message that takes the express path. Longer ones gain nothing, and a message of this
/// length fits the read-ahead buffer together with its header.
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
    /// Offered by a peer that has since left, or on a socket that broke. The entry stays in the queue so that its receive
    /// fails, instead of matching the next message.
    Lost,
}

/// An offer that a receive has matched, and whose body has yet to arrive.
#[derive(Debug)]
struct AcceptedOffer {
    offer: u64,
    request: usize,
    len: usize,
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

/// What receiving from `peer` needs besides its [`Inbound`].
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
    accepted: Vec<AcceptedOffer>,
    /// The peer's credit in all.
    allowance: usize,
    /// The part of `allowance` that the peer has spent and has not been granted again.
    used: usize,
    /// The part of `used` that is free again, and will be granted in the next batch.
    freed: usize,
    /// A sweep began to read the arriving message, so its sender is probably blocked on it.
    draining: bool,
    /// The last read stopped at [`BUDGET`], so input may be left in the link.
    is_cut_short: bool,
    /// The frames that [`Frame::Resume`] counts, once their chunks are read too.
    frames: u64,
    /// Whether the frame that is being read is one of those.
    counts_frame: bool,
    /// The peer has sent [`Frame::Finished`].
    pub(super) is_finished: bool,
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
            frames: 0,
            counts_frame: false,
            is_finished: false,
        }
    }

    /// Forgets a socket that broke, and returns the receives whose messages had begun on it.
    pub(super) fn break_off(&mut self, outbound: &mut Outbound) -> Vec<usize> {
        self.forget_unfinished(None, outbound);
        let begun = self.requests().skip(self.posted.len()).collect();
        self.accepted.clear();
        self.arriving = None;
        self.unparsed = 0..0;
        self.chunk_left = 0;
        self.counts_frame = false;
        begun
    }

    /// The first frame for a new link. It grants all the credit that is free.
    pub(super) fn resume(&mut self) -> Frame {
        self.used -= mem::take(&mut self.freed);
        Frame::Resume { frames: self.frames, credit: self.allowance.saturating_sub(self.used) }
    }

    /// Whether a receive is waiting for this link. If none is, the input is best left in the link,
    /// from where a later receive copies it straight into its buffer.
    pub(super) fn is_awaited(&self) -> bool {
        !self.posted.is_empty()
            || !self.accepted.is_empty()
            || self
                .arriving
                .as_ref()
                .is_some_and(|arriving| self.draining || matches!(arriving.sink, Sink::Request(_)))
    }

    /// Whether the link must be read again although the poller reports nothing. The poller is
    /// edge-triggered, and does not report the same input twice.
    pub(super) fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// Returns a message's credit, in batches.
    fn free(&mut self, len: usize, outbound: &mut Outbound) {
        self.freed += charge(len);
        if self.freed >= self.allowance / 8 {
            outbound.push_control(Frame::Credit(self.freed));
            self.used -= self.freed;
            self.freed = 0;
        }
    }

    /// Receives a whole message with no request, if it is the next thing to come within `polls`
    /// reads. Anything else that was read is left for `pump`, which the transfer's request then
    /// calls.
    #[inline]
    pub(super) fn express(
        &mut self,
        link: &mut dyn Link,
        outbound: &mut Outbound,
        transfer: &mut Transfer<'_>,
        polls: u32,
    ) -> Option<usize> {
        const { assert!(HEADER + EXPRESS_LIMIT <= READ_AHEAD) };
        let is_idle = self.unparsed.is_empty() && self.chunk_left == 0 && self.arriving.is_none();
        if !is_idle || !self.early.is_empty() {
            return None;
        }
        let room = &mut self.ahead[..HEADER + transfer.payload.bytes().len()];
        let read = (0..polls).find_map(|_| match link.read(room) {
            Ok(len) => Some(len),
            Err(_) => {
                hint::spin_loop();
                None
            }
        })?;
        self.unparsed = 0..read;

        let (&header, payload) = room[..read].split_first_chunk()?;
        let Ok((Frame::Eager(envelope), chunk)) = Frame::decode(header) else { return None };
        let used = self.used + charge(payload.len());
        let is_whole = chunk == payload.len() && chunk == envelope.len && used <= self.allowance;
        if !is_whole || envelope.key != transfer.key || !transfer.fits(&envelope) {
            return None;
        }
        transfer.payload.landing()[..chunk].copy_from_slice(payload);
        self.unparsed = 0..0;
        self.used = used;
        // This may queue a `Credit` frame. The link is then no longer idle, so the next transfer
        // takes the ordinary path, which sends the frame.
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
            let destination = match &mut self.arriving {
                Some(arriving) if chunk_left > 0 => {
                    arriving.destination(context.ledger, chunk_left)
                }
                _ => None,
            };
            let is_direct = destination.is_some();
            let outcome = match destination {
                Some(destination) => link.read(destination),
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
                if let Some(arriving) = &mut self.arriving
                    && let Some(destination) = arriving.destination(context.ledger, len)
                {
                    destination.copy_from_slice(&bytes[..len]);
                }
                self.unparsed.start += len;
                self.advance(len, context);
            } else if let Some(&header) = bytes.first_chunk::<HEADER>() {
                self.unparsed.start += HEADER;
                let (frame, chunk) = Frame::decode(header)?;
                self.on_frame(frame, context, closed)?;
                if let Some(arriving) = &self.arriving
                    && chunk > arriving.len - arriving.filled
                {
                    return Err(violation("more bytes than the message has"));
                }
                self.chunk_left = chunk;
                self.counts_frame = frame.counts();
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
        // If a message starts while another is arriving, the sender has given up on the earlier
        // one. Its receive keeps waiting, because the group's failure must follow.
        if matches!(frame, Frame::Eager(_) | Frame::Offer(..) | Frame::Body(_)) {
            match self.arriving.take() {
                Some(Arriving { len, sink: Sink::Held(..), .. }) => {
                    self.free(len, context.outbound)
                }
                Some(Arriving { len, sink: Sink::Request(id), .. }) => {
                    self.accepted.push(AcceptedOffer { offer: NO_OFFER, request: id, len });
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
                let is_match =
                    |accepted: &mut AcceptedOffer| accepted.offer == offer && offer != NO_OFFER;
                let accepted = self.accepted.extract_if(.., is_match).next();
                self.arriving = accepted.map(|accepted| Arriving {
                    len: accepted.len,
                    filled: 0,
                    sink: Sink::Request(accepted.request),
                });
            }
            Frame::More => {}
            Frame::Accept(offer) => context.outbound.accept(offer),
            Frame::Credit(credit) => context.outbound.grant(credit),
            Frame::Probe(group) => {
                Self::is_open(MatchKey { group, channel: Channel::User, tag: 0 }, context);
            }
            Frame::Closed(group) => closed.push(group),
            Frame::Resume { frames, credit } => {
                context.outbound.resume(frames, credit, context.peer, context.ledger)
            }
            Frame::Nudge => context.outbound.push_control(Frame::Credit(0)),
            Frame::Finished => self.is_finished = true,
        }
        Ok(())
    }

    /// Whether a receive on this rank may yet want a message with this key. If not, the peer is
    /// sent [`Frame::Closed`].
    fn is_open(key: MatchKey, context: &mut Context<'_>) -> bool {
        let is_open =
            key.channel == Channel::Setup || context.ledger.groups.contains_key(&key.group);
        if !is_open {
            context.outbound.push_control(Frame::Closed(key.group));
        }
        is_open
    }

    /// Counts `len` bytes of the chunk as delivered, and finishes the message if they were its
    /// last.
    fn advance(&mut self, len: usize, context: &mut Context<'_>) {
        self.chunk_left -= len;
        self.frames += u64::from(self.chunk_left == 0 && mem::take(&mut self.counts_frame));
        let Some(arriving) = &mut self.arriving else { return };
        arriving.filled += len;
        match self.arriving.take_if(|arriving| arriving.filled == arriving.len) {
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
    /// The message's envelope, if no receive has matched the message yet.
    fn held(&self) -> Option<&Envelope> {
        if let Sink::Held(envelope, _) = &self.sink { Some(envelope) } else { None }
    }

    /// Where the next `len` bytes go, or `None` if they are discarded.
    fn destination<'a>(&'a mut self, ledger: &'a mut Ledger, len: usize) -> Option<&'a mut [u8]> {
        let range = self.filled..self.filled + len;
        match &mut self.sink {
            Sink::Request(id) => Some(&mut ledger.requests[*id].transfer.payload.landing()[range]),
            Sink::Held(_, bytes) => Some(&mut bytes[range]),
            Sink::Discard => None,
        }
    }
}
