//! The sending half of a link.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use super::frame::{CHUNK, Frame, HEADER};
use super::receipts::Receipts;
use super::request::{Ending, Ledger, Transfer};
use crate::links::{Link, ready};

/// The most bytes moved on one link in one direction before others get a turn.
pub(super) const BUDGET: usize = 1 << 20;

/// What a message costs its receiver to hold.
pub(super) fn charge(len: usize) -> usize {
    len.saturating_add(256)
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// Nothing has been sent.
    Fresh,
    /// The peer has accepted the offer with this id.
    Accepted(u64),
    /// Sent up to this offset.
    Begun(usize),
}

#[derive(Debug)]
enum Chunk {
    /// A range of a request's buffer.
    Of { request: usize, range: Range<usize> },
    /// Nothing, or the rest of a frame whose request was withdrawn.
    Kept(Vec<u8>),
}

/// An offer that the peer has not accepted yet.
#[derive(Debug)]
struct PendingOffer {
    offer: u64,
    request: usize,
}

/// The frame that is being written.
#[derive(Debug)]
struct Writing {
    header: [u8; HEADER],
    chunk: Chunk,
    written: usize,
    /// See [`Frame::counts`].
    counts: bool,
}

impl Writing {
    fn header_only(frame: Frame) -> Self {
        Self {
            header: frame.encode(0),
            chunk: Chunk::Kept(Vec::new()),
            written: 0,
            counts: frame.counts(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Outbound {
    /// Frames without payload, which overtake messages.
    control_frames: VecDeque<Frame>,
    queue: VecDeque<(usize, Stage)>,
    writing: Option<Writing>,
    offered: Vec<PendingOffer>,
    credit: usize,
    /// A write has failed. The peer's last messages may still be there to read.
    closed: bool,
    pub(super) receipts: Receipts,
}

impl Outbound {
    pub(super) fn new(credit: usize) -> Self {
        Self {
            control_frames: VecDeque::new(),
            queue: VecDeque::new(),
            writing: None,
            offered: Vec::new(),
            credit,
            closed: false,
            receipts: Receipts::default(),
        }
    }

    pub(super) fn push(&mut self, id: usize) {
        self.queue.push_back((id, Stage::Fresh));
    }

    pub(super) fn push_control(&mut self, frame: Frame) {
        let is_repeat =
            matches!(frame, Frame::Probe(_) | Frame::Closed(_) | Frame::Nudge | Frame::Credit(0))
                && self.control_frames.contains(&frame);
        if !is_repeat && !self.closed {
            self.control_frames.push_back(frame);
        }
    }

    pub(super) fn grant(&mut self, credit: usize) {
        self.credit = self.credit.saturating_add(credit);
    }

    /// Queues the body of an offer that the peer has accepted, unless it was withdrawn meanwhile.
    pub(super) fn accept(&mut self, offer: u64) {
        if let Some(index) = self.offered.iter().position(|pending| pending.offer == offer) {
            let PendingOffer { request, .. } = self.offered.remove(index);
            self.queue.push_back((request, Stage::Accepted(offer)));
        }
    }

    /// Forgets a socket that broke, and returns the sends that had begun on it. The rest stay.
    pub(super) fn break_off(&mut self) -> Vec<usize> {
        let (fresh, others) = self.queue.drain(..).partition(|it| matches!(it.1, Stage::Fresh));
        self.queue = others;
        let begun = self.requests().collect();
        self.queue = fresh;
        self.offered.clear();
        self.writing = None;
        self.closed = false;
        self.receipts.note_break();
        begun
    }

    /// Begins a link with our [`Frame::Resume`]. Its credit replaces any that was queued.
    pub(super) fn begin_link(&mut self, resume: Frame) {
        self.control_frames.retain(|frame| matches!(frame, Frame::Probe(_)));
        self.writing = Some(Writing::header_only(resume));
    }

    /// Sends a [`Frame::Nudge`], even while the peer's `Resume` is awaited.
    pub(super) fn nudge(&mut self) {
        if self.receipts.is_in_doubt() {
            self.writing.get_or_insert(Writing::header_only(Frame::Nudge));
        } else {
            self.push_control(Frame::Nudge);
        }
    }

    /// Takes the peer's [`Frame::Resume`]. Nothing is sent before it, so that no message can take
    /// the place of one that was lost.
    pub(super) fn resume(&mut self, frames: u64, credit: usize, peer: usize, ledger: &mut Ledger) {
        if self.receipts.is_in_doubt() {
            self.credit = credit;
            for group in self.receipts.resume(frames) {
                ledger.sever(group, peer);
            }
        }
    }

    pub(super) fn has_output(&self) -> bool {
        let has_queued = || !self.control_frames.is_empty() || !self.queue.is_empty();
        !self.closed && (self.writing.is_some() || (has_queued() && !self.receipts.is_in_doubt()))
    }

    /// Whether a send depends on what the peer says: an answer to an offer, credit that may be
    /// waiting to be read, what it read of a broken socket, or the end of the link.
    pub(super) fn needs_input(&self, ledger: &Ledger) -> bool {
        let is_short = |&(id, stage): &(usize, Stage)| {
            matches!(stage, Stage::Fresh)
                && charge(ledger.transfer(id).envelope().len) > self.credit
        };
        self.closed
            || self.receipts.is_in_doubt()
            || !self.offered.is_empty()
            || self.queue.front().is_some_and(is_short)
    }

    /// Every request that is not complete.
    pub(super) fn requests(&self) -> impl Iterator<Item = usize> {
        let writing = match self.writing {
            Some(Writing { chunk: Chunk::Of { request, .. }, .. }) => Some(request),
            _ => None,
        };
        let queued = self.queue.iter().map(|&(id, _)| id);
        let offered = self.offered.iter().map(|pending| pending.request);
        queued.chain(offered).chain(writing)
    }

    /// Lets go of a request and its buffer. The peer never completes the message.
    pub(super) fn withdraw(&mut self, id: usize, ledger: &Ledger) {
        self.queue.retain(|&(queued, _)| queued != id);
        self.offered.retain(|pending| pending.request != id);
        if let Some(writing) = &mut self.writing
            && let Chunk::Of { request, range } = &writing.chunk
            && *request == id
        {
            writing.chunk =
                Chunk::Kept(ledger.transfer(id).payload.bytes()[range.clone()].to_vec());
        }
    }

    /// Sends a whole message with no request, if credit and room allow. There must be no output.
    #[inline]
    pub(super) fn express(
        &mut self,
        link: &mut dyn Link,
        transfer: &Transfer<'_>,
    ) -> Option<usize> {
        let payload = transfer.payload.bytes();
        let left = self.credit.checked_sub(charge(payload.len()))?;
        if self.closed || !link.has_room(HEADER + payload.len()) {
            return None;
        }
        let header = Frame::Eager(transfer.envelope()).encode(payload.len());
        link.write(&[IoSlice::new(&header), IoSlice::new(payload)]).ok()?;
        self.credit = left;
        Some(payload.len())
    }

    /// Writes what the link takes, and tells whether it took anything.
    pub(super) fn pump(&mut self, peer: usize, link: &mut dyn Link, ledger: &mut Ledger) -> bool {
        let mut moved = 0;
        while moved < BUDGET && !self.closed {
            if self.writing.is_none() && !self.receipts.is_in_doubt() {
                self.writing = self.next_frame(ledger);
            }
            let Some(Writing { header, chunk, written, counts }) = &mut self.writing else { break };
            let payload = match chunk {
                Chunk::Of { request, range } => {
                    &ledger.transfer(*request).payload.bytes()[range.clone()]
                }
                Chunk::Kept(bytes) => bytes,
            };
            let slices = [
                IoSlice::new(&header[HEADER.min(*written)..]),
                IoSlice::new(&payload[written.saturating_sub(HEADER)..]),
            ];
            let len = match ready(link.write(&slices)) {
                Ok(Some(len)) => len,
                Ok(None) => break,
                Err(_) => {
                    self.closed = true;
                    break;
                }
            };
            *written += len;
            moved += len;
            self.receipts.count_bytes(len);
            if *written < HEADER + payload.len() {
                break;
            }
            if *counts {
                self.receipts.count_frame();
            }
            if let Some(Writing { chunk: Chunk::Of { request: id, range }, .. }) =
                self.writing.take()
            {
                if range.end == ledger.transfer(id).envelope().len {
                    if link.is_socket() {
                        self.receipts.end_message(ledger.transfer(id).key.group);
                    }
                    ledger.end(id, Ending::Done { peer, len: range.end });
                } else {
                    self.queue.push_front((id, Stage::Begun(range.end)));
                }
            }
        }
        moved > 0
    }

    fn next_frame(&mut self, ledger: &Ledger) -> Option<Writing> {
        if let Some(frame) = self.control_frames.pop_front() {
            return Some(Writing::header_only(frame));
        }
        let (id, stage) = std::iter::from_fn(|| self.queue.pop_front())
            .find(|&(id, _)| !ledger.is_faulted(id))?;
        let envelope = ledger.transfer(id).envelope();
        let (frame, start) = match stage {
            Stage::Fresh if charge(envelope.len) > self.credit => {
                let offer = ledger.requests[id].time;
                self.offered.push(PendingOffer { offer, request: id });
                return Some(Writing::header_only(Frame::Offer(envelope, offer)));
            }
            Stage::Fresh => {
                self.credit -= charge(envelope.len);
                (Frame::Eager(envelope), 0)
            }
            Stage::Accepted(offer) => (Frame::Body(offer), 0),
            Stage::Begun(offset) => (Frame::More, offset),
        };
        let range = start..envelope.len.min(start + CHUNK);
        let header = frame.encode(range.len());
        Some(Writing { header, chunk: Chunk::Of { request: id, range }, written: 0, counts: true })
    }
}
