//! The receiving half of a link: parsing frames, and storing their bytes.

mod matching;

use std::collections::BTreeMap;
use std::ops::Range;
use std::{hint, io, mem};

use c10d_kernels::copy;

use super::credit::Account;
use super::frame::{BRIEF_HEADER, Envelope, Frame, violation};
use super::ledger::{Body, Ledger};
use super::outbound::{BUDGET, Outbound};
use super::request::{Ending, Transfer};
use crate::links::{Link, ready};

/// How much is read along with a header, so that a small message takes one system call.
const READ_AHEAD: usize = 4096;
/// The longest receive that takes the express path. Longer ones gain nothing, and a message of this
/// length fits the read-ahead buffer together with its header.
pub(super) const EXPRESS_LIMIT: usize = 2048;

/// A message whose payload has yet to come in full.
#[derive(Debug)]
struct Arriving {
    id: u64,
    len: usize,
    filled: usize,
    sink: Sink,
}

#[derive(Debug)]
enum Sink {
    Request(usize),
    /// The buffer of the early message that came at this `time`.
    Held {
        envelope: Envelope,
        time: u64,
        bytes: Vec<u8>,
        is_charged: bool,
    },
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
    /// The message whose chunk is being read. With none, the chunk is discarded.
    current: Option<Arriving>,
    /// The messages that await their next chunk, by id.
    paused: BTreeMap<u64, Arriving>,
    account: Account,
    /// A sweep began to read the current message, so its sender is probably blocked on it.
    draining: bool,
    /// The last read left input in the link that the poller may not report.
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
            current: None,
            paused: BTreeMap::new(),
            account: Account::new(allowance),
            draining: false,
            is_cut_short: false,
            frames: 0,
            counts_frame: false,
            is_finished: false,
        }
    }

    /// Forgets a socket that broke. The receives that had begun on it must have been withdrawn,
    /// and its unfinished early messages forgotten.
    pub(super) fn break_off(&mut self) {
        self.current = None;
        self.paused.clear();
        self.unparsed = 0..0;
        self.chunk_left = 0;
        self.counts_frame = false;
    }

    /// The first frame for a new link. It grants all the credit that is free.
    pub(super) fn resume(&mut self) -> Frame {
        // TLS may have taken input off the socket during the handshake.
        self.is_cut_short = true;
        Frame::Resume { frames: self.frames, credit: self.account.settle() }
    }

    /// Whether a receive is waiting for this link. If none is, the input is best left in the link,
    /// from where a later receive copies it straight into its buffer.
    pub(super) fn is_awaited(&self, peer: usize, ledger: &Ledger) -> bool {
        let is_wanted =
            |current: &Arriving| self.draining || matches!(current.sink, Sink::Request(_));
        ledger.unmatched.awaits(Some(peer))
            || !self.paused.is_empty()
            || self.current.as_ref().is_some_and(is_wanted)
    }

    /// Whether the link must be read again although the poller reports nothing. The poller is
    /// edge-triggered, and does not report the same input twice.
    pub(super) fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// Returns a message's credit, in batches.
    #[inline]
    pub(super) fn free(&mut self, len: usize, outbound: &mut Outbound) {
        if let Some(credit) = self.account.free(len) {
            outbound.push_control(Frame::Credit(credit));
        }
    }

    /// Receives a whole message with no request, if it is the next thing to come within `polls`
    /// reads. Anything else that was read is left for `pump`, which the transfer's request then
    /// calls. No early message may match the transfer, and no earlier receive its message.
    #[inline]
    pub(super) fn express(
        &mut self,
        link: &mut dyn Link,
        outbound: &mut Outbound,
        transfer: &mut Transfer<'_>,
        polls: u32,
    ) -> Option<usize> {
        const { assert!(BRIEF_HEADER + EXPRESS_LIMIT <= READ_AHEAD) };
        if !self.unparsed.is_empty() || self.chunk_left > 0 {
            return None;
        }
        let room = &mut self.ahead[..BRIEF_HEADER + transfer.payload.bytes().len()];
        let exact = transfer.envelope().brief();
        let read = (0..polls).find_map(|_| match link.read(room) {
            Ok(len) => Some(len),
            Err(_) => {
                hint::spin_loop();
                None
            }
        })?;
        self.unparsed = 0..read;

        let (header, payload) = room[..read].split_first_chunk::<BRIEF_HEADER>()?;
        let chunk = payload.len();
        // The message is whole, and the wanted one, if it has the header that we would give it.
        let is_wanted = match read == room.len() {
            true => exact == Some(*header),
            false => {
                let shorter = Envelope { len: chunk, ..transfer.envelope() };
                shorter.brief() == Some(*header) && transfer.fits(&shorter)
            }
        };
        if !is_wanted || !self.account.spend(chunk) {
            return None;
        }
        copy(&mut transfer.payload.landing()[..chunk], payload);
        self.unparsed = 0..0;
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
            let is_wanted = drain
                || self.is_awaited(context.peer, context.ledger)
                || context.ledger.unmatched.awaits(None);
            if !is_wanted {
                self.is_cut_short |= moved > 0 && link.hides_input();
                break;
            }
            if moved >= BUDGET {
                self.is_cut_short = true;
                break;
            }
            let chunk_left = self.chunk_left;
            let destination =
                self.current.as_mut().and_then(|it| it.destination(context.ledger, chunk_left));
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
        self.draining = self.current.is_some() && (self.draining || drain);
        Ok(moved > 0)
    }

    /// Uses up what was read ahead, down to less than a header. Nothing more may stay, because
    /// the poller would not report bytes that have already left the link.
    fn parse(&mut self, context: &mut Context<'_>, closed: &mut Vec<u64>) -> io::Result<()> {
        loop {
            let bytes = &self.ahead[self.unparsed.clone()];
            if self.chunk_left > 0 && !bytes.is_empty() {
                let len = self.chunk_left.min(bytes.len());
                if let Some(arriving) = &mut self.current
                    && let Some(destination) = arriving.destination(context.ledger, len)
                {
                    copy(destination, &bytes[..len]);
                }
                self.unparsed.start += len;
                self.advance(len, context);
            } else if let Some(header) = Frame::header(bytes) {
                self.unparsed.start += header.len();
                let (frame, chunk) = Frame::decode(header)?;
                self.on_frame(frame, context, closed)?;
                if let Some(arriving) = &self.current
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
        match frame {
            Frame::Eager(envelope, id) => self.on_eager(envelope, id, context)?,
            Frame::Offer(envelope, id) => self.on_offer(envelope, id, context),
            Frame::Data(id) => {
                self.current = self.paused.remove(&id);
                self.draining = true;
            }
            Frame::Accept(offer) => context.outbound.accept(offer, context.ledger),
            Frame::Credit(credit) => context.outbound.grant(credit),
            Frame::Probe(group) => drop(context.confirm_open(group)),
            Frame::Closed(group) => closed.push(group),
            Frame::Resume { frames, credit } => {
                context.outbound.resume(frames, credit, context.peer, context.ledger)
            }
            Frame::Nudge => context.outbound.push_control(Frame::Credit(0)),
            Frame::Finished => self.is_finished = true,
        }
        Ok(())
    }

    /// Counts `len` bytes of the chunk as delivered, and finishes the message if they were its
    /// last.
    fn advance(&mut self, len: usize, context: &mut Context<'_>) {
        self.chunk_left -= len;
        self.frames += u64::from(self.chunk_left == 0 && mem::take(&mut self.counts_frame));
        let Some(current) = &mut self.current else { return };
        current.filled += len;
        let Some(arriving) = self.current.take_if(|_| self.chunk_left == 0) else { return };
        let Context { peer, ledger, .. } = context;
        match arriving.sink {
            Sink::Discard => {}
            _ if arriving.filled < arriving.len => drop(self.paused.insert(arriving.id, arriving)),
            Sink::Request(id) => ledger.end(id, Ending::Done { peer: *peer, len: arriving.len }),
            Sink::Held { envelope, time, bytes, .. } => {
                if let Some(early) = ledger.unmatched.message_mut(envelope.key, *peer, time) {
                    early.body = Body::Held(bytes);
                }
            }
        }
    }
}

impl Arriving {
    fn fills(&self, request: usize) -> bool {
        matches!(self.sink, Sink::Request(filled) if filled == request)
    }

    /// The message's envelope, if no receive has matched the message yet.
    fn held(&self) -> Option<&Envelope> {
        if let Sink::Held { envelope, .. } = &self.sink { Some(envelope) } else { None }
    }

    /// Where the next `len` bytes go, or `None` if they are discarded.
    fn destination<'a>(&'a mut self, ledger: &'a mut Ledger, len: usize) -> Option<&'a mut [u8]> {
        let range = self.filled..self.filled + len;
        match &mut self.sink {
            Sink::Request(id) => Some(&mut ledger.requests[*id].transfer.payload.landing()[range]),
            Sink::Held { bytes, .. } => Some(&mut bytes[range]),
            Sink::Discard => None,
        }
    }
}
