//! How an object travels between two ranks: a header on the program's tag, then its bytes in pieces.
//!
//! A blocking receive decodes one piece while the next is on its way, and while it is still in the cache.

use std::io::{self, BufRead, Read};

use super::ProcessGroup;
use crate::buffer::{View, ViewMut};
use crate::call::{Channel, Message, Op, Payload};
use crate::{Error, Result};

const SHORTEST_PIECE: usize = 256 << 10;
/// Each piece has an entry in the flight record, and may take a round trip.
const MOST_PIECES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) len: u64,
    /// The pieces have a tag of their own, so threads that share a tag cannot mix objects up.
    pub(super) tag: u32,
    pub(super) is_cut: bool,
}

impl Header {
    pub(super) fn to_words(self) -> [u64; 2] {
        [self.len, u64::from(self.is_cut) << 32 | u64::from(self.tag)]
    }

    pub(super) fn from_words([len, rest]: [u64; 2]) -> Self {
        Self { len, tag: rest as u32, is_cut: rest >> 32 != 0 }
    }

    /// The length of the piece that begins at byte `start`, which is 0 after the last. The header's
    /// length must have been checked.
    pub(super) fn piece_at(self, start: usize) -> usize {
        let len = self.len as usize;
        let longest = if self.is_cut { len.div_ceil(MOST_PIECES).max(SHORTEST_PIECE) } else { len };
        longest.min(len - start)
    }

    pub(super) fn message<'a>(
        self,
        peer: usize,
        piece: Payload<View<'a>, ViewMut<'a>>,
    ) -> Message<'a> {
        Message { channel: Channel::Object, ..Message::new(Some(peer), self.tag, piece) }
    }
}

/// An object's bytes, of which each piece is received when it is needed.
pub(super) struct Incoming<'a> {
    group: &'a ProcessGroup,
    source: usize,
    header: Header,
    /// The length of all pieces so far.
    received: usize,
    piece: io::Cursor<Vec<u8>>,
    failure: Option<Error>,
}

impl<'a> Incoming<'a> {
    pub(super) fn new(group: &'a ProcessGroup, source: usize, header: Header) -> Self {
        Self { group, source, header, received: 0, piece: io::Cursor::default(), failure: None }
    }

    /// Receives the next piece, and tells whether there was one.
    #[cold]
    fn advance(&mut self) -> bool {
        let len = self.header.piece_at(self.received);
        if len == 0 || self.failure.is_some() {
            return false;
        }
        let mut bytes = std::mem::take(&mut self.piece).into_inner();
        bytes.resize(len, 0);
        let message = self.header.message(self.source, Payload::Recv(ViewMut::plain(&mut bytes)));
        self.failure = self.group.exchange(Op::RecvObject, &mut [message]).err();
        if self.failure.is_none() {
            self.piece = io::Cursor::new(bytes);
            self.received += len;
        }
        self.failure.is_none()
    }

    /// Takes the pieces that were not read, for which the sender may be waiting. It fails if any
    /// piece's receive has.
    pub(super) fn finish(&mut self) -> Result<()> {
        while self.advance() {}
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl Read for Incoming<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.piece.fill_buf()?.is_empty() {
            self.advance();
        }
        self.piece.read(bytes)
    }

    /// The decoder mostly asks for a byte or two.
    #[inline]
    fn read_exact(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        if self.piece.fill_buf()?.len() >= bytes.len() {
            return self.piece.read_exact(bytes);
        }
        // The adapter has the usual loop over `read`.
        self.take(u64::MAX).read_exact(bytes)
    }
}

/// For a `Deserialize` that panics.
impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
