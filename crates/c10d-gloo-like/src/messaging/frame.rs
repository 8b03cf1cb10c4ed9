//! The frames on a link: a header of seven little-endian words, then up to [`CHUNK`] bytes.
//!
//! | Word | Holds |
//! |---|---|
//! | 0 | kind (8 bits), channel (2), chunk length (22), tag (32) |
//! | 1 | group id |
//! | 2 | message length, or credit |
//! | 3 | message id, or number of frames |
//! | 4 to 6 | stamp |
//!
//! A program's own message that fits one frame has a brief header, of words 0, 1 and 4. A tiny one
//! then fits a cache line together with the position of its ring.

use std::io;
use std::ops::Deref;

use c10d_core::call::{Channel, Stamp};

pub(crate) const HEADER: usize = 56;
pub(crate) const BRIEF_HEADER: usize = 24;
/// The kind of a brief header.
const BRIEF: u8 = 11;
/// The longest payload of one frame, and so the most that a message sends before others get their
/// turn. A sender that gives up on a message must finish the frame it has begun, and copies that.
pub(crate) const CHUNK: usize = 1 << 20;

/// What a receive matches, besides the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MatchKey {
    pub(crate) group: u64,
    pub(crate) channel: Channel,
    pub(crate) tag: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) key: MatchKey,
    pub(crate) stamp: Stamp,
    pub(crate) len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// A message, the sender's id for it, and its first chunk.
    Eager(Envelope, u64),
    /// A message whose payload stays with the sender until the offer is accepted.
    Offer(Envelope, u64),
    Accept(u64),
    /// The next chunk of the message with this id.
    Data(u64),
    /// The receiver has room for this many more bytes.
    Credit(usize),
    /// Asks whether the peer still has this group open.
    Probe(u64),
    /// The sender of this frame does not have the group open. The frame follows all that was sent
    /// for the group, so nothing more will come.
    Closed(u64),
    /// The first frame on every link. It tells how many frames came whole over the sockets that
    /// broke before it, and how much credit the peer has.
    Resume {
        frames: u64,
        credit: usize,
    },
    /// Asks for any frame in return, which carries the acknowledgement that TCP would delay.
    Nudge,
    /// The last frame: the sender has closed all its groups. A socket that ends without it broke.
    Finished,
}

pub(crate) fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// A header as it is sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    bytes: [u8; HEADER],
    len: usize,
}

impl Deref for Header {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Envelope {
    /// The first word of a header, without the length of its chunk.
    #[inline]
    fn first_word(&self, kind: u8) -> u64 {
        u64::from(kind) | (self.key.channel as u64) << 8 | u64::from(self.key.tag) << 32
    }

    /// The header for the whole of this message, if it may be brief.
    #[inline]
    pub(crate) fn brief(&self) -> Option<[u8; BRIEF_HEADER]> {
        let Stamp([call, 0, 0]) = self.stamp else { return None };
        let words = [self.first_word(BRIEF) | (self.len as u64) << 10, self.key.group, call];
        (self.len <= CHUNK).then(|| bytemuck::cast(words.map(u64::to_le)))
    }
}

impl Frame {
    /// Whether [`Resume`](Self::Resume) counts this frame. Those that do not may be sent before the
    /// two sides have agreed on the count.
    #[inline]
    pub(crate) fn counts(self) -> bool {
        !matches!(self, Self::Resume { .. } | Self::Nudge)
    }

    #[inline]
    pub(crate) fn encode(self, chunk: usize) -> Header {
        if let Self::Eager(message, _) = self
            && let Some(brief) = message.brief().filter(|_| chunk == message.len)
        {
            let mut bytes = [0; HEADER];
            bytes[..BRIEF_HEADER].copy_from_slice(&brief);
            return Header { bytes, len: BRIEF_HEADER };
        }
        let envelope = |kind, message: Envelope, id| {
            let Stamp([a, b, c]) = message.stamp;
            [message.first_word(kind), message.key.group, message.len as u64, id, a, b, c]
        };
        let mut words = match self {
            Self::Eager(message, id) => envelope(1, message, id),
            Self::Offer(message, id) => envelope(2, message, id),
            Self::Accept(id) => [3, 0, 0, id, 0, 0, 0],
            Self::Data(id) => [4, 0, 0, id, 0, 0, 0],
            Self::Credit(bytes) => [5, 0, bytes as u64, 0, 0, 0, 0],
            Self::Probe(group) => [6, group, 0, 0, 0, 0, 0],
            Self::Closed(group) => [7, group, 0, 0, 0, 0, 0],
            Self::Resume { frames, credit } => [8, 0, credit as u64, frames, 0, 0, 0],
            Self::Nudge => [9, 0, 0, 0, 0, 0, 0],
            Self::Finished => [10, 0, 0, 0, 0, 0, 0],
        };
        words[0] |= (chunk as u64) << 10;
        Header { bytes: bytemuck::cast(words.map(u64::to_le)), len: HEADER }
    }

    /// The header that `bytes` start with, if all of it is there.
    #[inline]
    pub(crate) fn header(bytes: &[u8]) -> Option<&[u8]> {
        bytes.get(..if *bytes.first()? == BRIEF { BRIEF_HEADER } else { HEADER })
    }

    /// The frame with this [`header`](Self::header), and the length of the chunk that follows.
    #[inline]
    pub(crate) fn decode(header: &[u8]) -> io::Result<(Self, usize)> {
        let word = |index: usize| u64::from_le_bytes(header.as_chunks().0[index]);
        let chunk = word(0) as u32 as usize >> 10;
        let [first, group, len, id, a, b, c] = match header[0] {
            // A message of one frame needs no id.
            BRIEF => [word(0), word(1), chunk as u64, 0, word(2), 0, 0],
            _ => std::array::from_fn(word),
        };
        let channel = [Channel::Collective, Channel::Setup, Channel::User, Channel::Object]
            [first as usize >> 8 & 3];
        let len = isize::try_from(len).map_err(|_| violation("an impossible length"))? as usize;
        let envelope = Envelope {
            key: MatchKey { group, channel, tag: (first >> 32) as u32 },
            stamp: Stamp([a, b, c]),
            len,
        };
        let (frame, longest) = match first as u8 {
            1 | BRIEF => (Self::Eager(envelope, id), CHUNK),
            2 => (Self::Offer(envelope, id), 0),
            3 => (Self::Accept(id), 0),
            4 => (Self::Data(id), CHUNK),
            5 => (Self::Credit(len), 0),
            6 => (Self::Probe(group), 0),
            7 => (Self::Closed(group), 0),
            8 => (Self::Resume { frames: id, credit: len }, 0),
            9 => (Self::Nudge, 0),
            10 => (Self::Finished, 0),
            _ => return Err(violation("an unknown kind of frame")),
        };
        if chunk <= longest {
            Ok((frame, chunk))
        } else {
            Err(violation("a chunk that is too long"))
        }
    }
}
