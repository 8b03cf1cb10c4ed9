//! The sending half of a link.

mod turns;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use self::turns::Turns;
use super::credit::charge;
use super::frame::{CHUNK, Frame, Header};
use super::ledger::Ledger;
use super::receipts::Receipts;
use super::request::{Ending, Request, Stage, Transfer};
use crate::links::{Link, ready};

/// The most bytes moved on one link in one direction before others get a turn.
pub(super) const BUDGET: usize = 1 << 20;

#[derive(Debug)]
enum Chunk {
    /// A range of a request's buffer.
    Of { request: usize, range: Range<usize> },
    /// Nothing, or the rest of a frame whose request was withdrawn.
    Kept(Vec<u8>),
}

/// The frame that is being written.
#[derive(Debug)]
struct Writing {
    header: Header,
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
    turns: Turns,
    writing: Option<Writing>,
    /// The requests whose offers the peer has yet to accept, by their messages' ids.
    offered: BTreeMap<u64, usize>,
    credit: usize,
    /// A write has failed. The peer's last messages may still be there to read.
    closed: bool,
    /// Why the ring could not grow for the last write. The engine ends the link with it.
    pub(super) shortage: Option<io::Error>,
    pub(super) receipts: Receipts,
}

impl Outbound {
    pub(super) fn new(credit: usize) -> Self {
        Self {
            control_frames: VecDeque::new(),
            turns: Turns::default(),
            writing: None,
            offered: BTreeMap::new(),
            credit,
            closed: false,
            shortage: None,
            receipts: Receipts::default(),
        }
    }

    pub(super) fn push(&mut self, id: usize, ledger: &mut Ledger) {
        ledger.requests[id].stage = Stage::Queued;
        self.turns.push(id, ledger);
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
    pub(super) fn accept(&mut self, offer: u64, ledger: &mut Ledger) {
        if let Some(id) = self.offered.remove(&offer) {
            ledger.requests[id].stage = Stage::Sending(0);
            self.turns.push(id, ledger);
        }
    }

    /// Forgets a socket that broke. The sends that had begun on it must have been withdrawn.
    pub(super) fn break_off(&mut self) {
        self.writing = None;
        self.closed = false;
        self.receipts.note_break();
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

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        let has_queued = || !self.control_frames.is_empty() || !self.turns.is_empty();
        !self.closed && (self.writing.is_some() || (has_queued() && !self.receipts.is_in_doubt()))
    }

    /// Whether a send depends on what the peer says: an answer to an offer, credit that may be
    /// waiting to be read, what it read of a broken socket, or the end of the link.
    pub(super) fn needs_input(&self, ledger: &Ledger) -> bool {
        let is_short = |send: &Request| {
            send.stage == Stage::Queued && charge(send.transfer.envelope().len) > self.credit
        };
        self.closed
            || self.receipts.is_in_doubt()
            || !self.offered.is_empty()
            || self.turns.peek(ledger).is_some_and(is_short)
    }

    /// Lets go of a request and its buffer. The peer never completes the message.
    pub(super) fn withdraw(&mut self, id: usize, ledger: &Ledger) {
        self.turns.release(id, ledger);
        self.offered.remove(&ledger.requests[id].time);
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
        let header = transfer.envelope().brief()?;
        if self.closed || !link.has_room(header.len() + payload.len()) {
            return None;
        }
        link.write([&header, payload]).ok()?;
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
            let rest = [
                &header[header.len().min(*written)..],
                &payload[written.saturating_sub(header.len())..],
            ];
            let len = match ready(link.write(rest)) {
                Ok(Some(len)) => len,
                Ok(None) => break,
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && !link.is_socket() => {
                    self.shortage = Some(error);
                    break;
                }
                Err(_) => {
                    self.closed = true;
                    break;
                }
            };
            *written += len;
            moved += len;
            self.receipts.count_bytes(len);
            if *written < header.len() + payload.len() {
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
                    self.turns.release(id, ledger);
                    ledger.end(id, Ending::Done { peer, len: range.end });
                } else {
                    self.turns.push_again(id, ledger);
                }
            }
        }
        moved > 0
    }

    fn next_frame(&mut self, ledger: &mut Ledger) -> Option<Writing> {
        if let Some(frame) = self.control_frames.pop_front() {
            return Some(Writing::header_only(frame));
        }
        let id = self.turns.pop(ledger)?;
        let Request { transfer, time, stage, .. } = &mut ledger.requests[id];
        let envelope = transfer.envelope();
        let (frame, start) = match *stage {
            Stage::Sending(offset) => (Frame::Data(*time), offset),
            _ if charge(envelope.len) <= self.credit => {
                self.credit -= charge(envelope.len);
                (Frame::Eager(envelope, *time), 0)
            }
            _ => {
                *stage = Stage::Offered;
                self.offered.insert(*time, id);
                let offer = Frame::Offer(envelope, *time);
                self.turns.release(id, ledger);
                return Some(Writing::header_only(offer));
            }
        };
        let range = start..envelope.len.min(start + CHUNK);
        *stage = Stage::Sending(range.end);
        let header = frame.encode(range.len());
        Some(Writing { header, chunk: Chunk::Of { request: id, range }, written: 0, counts: true })
    }
}
