//! The sending half of a link.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use super::frame::{CHUNK, Frame, HEADER};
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
    Fresh,
    Accepted(u64),
    /// Sent up to this offset.
    Begun(usize),
}

#[derive(Debug)]
enum Chunk {
    Of(usize, Range<usize>),
    /// Nothing, or the rest of a frame whose request was withdrawn.
    Kept(Vec<u8>),
}

#[derive(Debug)]
struct Writing {
    header: [u8; HEADER],
    chunk: Chunk,
    written: usize,
}

#[derive(Debug)]
pub(super) struct Outbound {
    /// Frames without payload, which overtake messages.
    notes: VecDeque<Frame>,
    queue: VecDeque<(usize, Stage)>,
    writing: Option<Writing>,
    /// Offers that the peer has not accepted yet, with their requests.
    offered: Vec<(u64, usize)>,
    credit: usize,
    /// A write has failed. The peer's last messages may still be there to read.
    closed: bool,
}

impl Outbound {
    pub(super) fn new(credit: usize) -> Self {
        Self {
            notes: VecDeque::new(),
            queue: VecDeque::new(),
            writing: None,
            offered: Vec::new(),
            credit,
            closed: false,
        }
    }

    pub(super) fn push(&mut self, id: usize) {
        self.queue.push_back((id, Stage::Fresh));
    }

    pub(super) fn note(&mut self, frame: Frame) {
        let is_repeat =
            matches!(frame, Frame::Probe(_) | Frame::Closed(_)) && self.notes.contains(&frame);
        if !is_repeat && !self.closed {
            self.notes.push_back(frame);
        }
    }

    pub(super) fn grant(&mut self, credit: usize) {
        self.credit = self.credit.saturating_add(credit);
    }

    /// An offer that was withdrawn meanwhile is ignored.
    pub(super) fn accept(&mut self, offer: u64) {
        if let Some(index) = self.offered.iter().position(|&(known, _)| known == offer) {
            self.queue.push_back((self.offered.remove(index).1, Stage::Accepted(offer)));
        }
    }

    pub(super) fn has_output(&self) -> bool {
        !self.closed && (self.writing.is_some() || !self.notes.is_empty() || !self.queue.is_empty())
    }

    /// Whether a send depends on what the peer says: an answer to an offer, credit that may be
    /// waiting to be read, or the end of the link.
    pub(super) fn needs_input(&self, ledger: &Ledger) -> bool {
        let is_short = |&(id, stage): &(usize, Stage)| {
            matches!(stage, Stage::Fresh)
                && charge(ledger.transfer(id).envelope().len) > self.credit
        };
        self.closed || !self.offered.is_empty() || self.queue.front().is_some_and(is_short)
    }

    /// Every request that is not complete.
    pub(super) fn requests(&self) -> impl Iterator<Item = usize> {
        let writing = self
            .writing
            .as_ref()
            .and_then(|writing| if let Chunk::Of(id, _) = writing.chunk { Some(id) } else { None });
        self.queue
            .iter()
            .map(|&(id, _)| id)
            .chain(self.offered.iter().map(|&(_, id)| id))
            .chain(writing)
    }

    /// Lets go of a request and its buffer. The peer never completes the message.
    pub(super) fn withdraw(&mut self, id: usize, ledger: &Ledger) {
        self.queue.retain(|&(queued, _)| queued != id);
        self.offered.retain(|&(_, offered)| offered != id);
        if let Some(writing) = &mut self.writing
            && let Chunk::Of(owner, range) = &writing.chunk
            && *owner == id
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
            if self.writing.is_none() {
                self.writing = self.next_frame(ledger);
            }
            let Some(Writing { header, chunk, written }) = &mut self.writing else { break };
            let payload = match chunk {
                Chunk::Of(id, range) => &ledger.transfer(*id).payload.bytes()[range.clone()],
                Chunk::Kept(bytes) => bytes,
            };
            let slices = [
                IoSlice::new(&header[HEADER.min(*written)..]),
                IoSlice::new(&payload[written.saturating_sub(HEADER)..]),
            ];
            let Ok(outcome) = ready(link.write(&slices)).inspect_err(|_| self.closed = true) else {
                break;
            };
            let Some(len) = outcome else { break };
            (*written, moved) = (*written + len, moved + len);
            if *written < HEADER + payload.len() {
                break;
            }
            if let Some(Writing { chunk: Chunk::Of(id, range), .. }) = self.writing.take() {
                if range.end == ledger.transfer(id).envelope().len {
                    ledger.end(id, Ending::Done { peer, len: range.end });
                } else {
                    self.queue.push_front((id, Stage::Begun(range.end)));
                }
            }
        }
        moved > 0
    }

    fn next_frame(&mut self, ledger: &Ledger) -> Option<Writing> {
        let bare = |frame: Frame| {
            Some(Writing { header: frame.encode(0), chunk: Chunk::Kept(Vec::new()), written: 0 })
        };
        if let Some(note) = self.notes.pop_front() {
            return bare(note);
        }
        let (id, stage) = std::iter::from_fn(|| self.queue.pop_front())
            .find(|&(id, _)| !ledger.is_faulted(id))?;
        let envelope = ledger.transfer(id).envelope();
        let (frame, start) = match stage {
            Stage::Fresh if charge(envelope.len) > self.credit => {
                let offer = ledger.requests[id].time;
                self.offered.push((offer, id));
                return bare(Frame::Offer(envelope, offer));
            }
            Stage::Fresh => {
                self.credit -= charge(envelope.len);
                (Frame::Eager(envelope), 0)
            }
            Stage::Accepted(offer) => (Frame::Body(offer), 0),
            Stage::Begun(offset) => (Frame::More, offset),
        };
        let range = start..envelope.len.min(start + CHUNK);
        Some(Writing { header: frame.encode(range.len()), chunk: Chunk::Of(id, range), written: 0 })
    }
}
