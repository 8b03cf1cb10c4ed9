//! What travels on the wire: a header, and perhaps bytes of a message.

use bytemuck::{CheckedBitPattern, NoUninit};
use c10d_core::call::Stamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub(super) enum Kind {
    /// A whole message of `count` elements, with its bytes.
    Eager,
    /// Request to send: announces a message of `count` elements. Its bytes wait for a `Cts`.
    Rts,
    /// Clear to send: asks for the bytes of the message `transfer`.
    Cts,
    /// The next bytes of the message `transfer`.
    Data,
    /// Eager messages that cost `count` in all were received, so the sender may spend that again.
    Credit,
    /// A message that a receive has given back. Its bytes are among the mailbox's data, or on their way.
    /// Never sent.
    Returned,
}

#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(super) struct Header {
    pub(super) mailbox: u64,
    pub(super) kind: Kind,
    pub(super) tag: u32,
    pub(super) channel: u64,
    /// The sender's number for the message.
    pub(super) transfer: u64,
    pub(super) count: u64,
    pub(super) stamp: [u64; 3],
}

impl Header {
    pub(super) fn new(mailbox: u64, kind: Kind, Stamp(stamp): Stamp) -> Self {
        Self { mailbox, kind, tag: 0, channel: 0, transfer: 0, count: 0, stamp }
    }

    pub(super) fn pack(&self, payload: &[u8]) -> Vec<u8> {
        [bytemuck::bytes_of(self), payload].concat()
    }
}

pub(super) struct Packet {
    pub(super) sender: usize,
    pub(super) header: Header,
    bytes: Vec<u8>,
    /// Its place among the packets of its mailbox.
    pub(super) arrival: u64,
}

impl Packet {
    pub(super) fn unpack(sender: usize, bytes: Vec<u8>) -> Option<Self> {
        let header_bytes = bytes.get(..size_of::<Header>())?;
        let header = bytemuck::checked::try_pod_read_unaligned(header_bytes).ok()?;
        Some(Self { sender, header, bytes, arrival: 0 })
    }

    /// A packet that has not come over the wire.
    pub(super) fn new(sender: usize, header: Header, payload: &[u8], arrival: u64) -> Self {
        Self { sender, header, bytes: header.pack(payload), arrival }
    }

    pub(super) fn payload(&self) -> &[u8] {
        &self.bytes[size_of::<Header>()..]
    }
}
