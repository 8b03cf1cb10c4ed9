//! The wire protocol of PyTorch's `TCPStore`.
//!
//! A request is an opcode and its fields; bytes and lists start with a `u64` length, and integers
//! are in host order. There are no error replies: a server that objects closes the connection.
//!
//! A client opens with `VALIDATE` and `PING`. Our extensions begin with what a server may send in
//! place of the ping's echo:
//!
//! - [`CHALLENGE`] and a nonce. The echo follows once the client has proved that it has the secret.
//! - [`REFUSAL`] and a reason.
//! - [`WELCOME`], the server's random id and the connection's number, if the ping was [`HELLO`].
//!
//! PyTorch's client sees a wrong echo in the first two cases, and gives up. It never pings with
//! `HELLO`, which a server without the extension just echoes.
//!
//! On a welcomed connection both sides count the requests that are [changes](is_change). If it
//! breaks, the client sends `SETTLE` and a [`Ticket`] on a new one, and gets an [`outcome`].

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::table::{KEY_COUNT_LIMIT, KEY_LIMIT, OVERHEAD, Refusal, VALUE_LIMIT, within};

pub(super) const MAGIC: u32 = 0x3C85_F7CE;
pub(super) const CHALLENGE: [u8; 4] = *b"c10?";
pub(super) const REFUSAL: [u8; 4] = *b"c10!";
/// PyTorch's client pings with its process id, and none is as large as this.
pub(super) const HELLO: [u8; 4] = *b"c10+";
pub(super) const WELCOME: [u8; 4] = *b"c10=";
/// Sets the store's proofs apart from those of other handshakes.
pub(super) const PROOF_LABEL: &[u8] = b"c10d store client";

/// A value that no key holds. A compare-and-set from it to itself reads a key and changes nothing.
pub(super) const PROBE: &[u8] = b"\0c10d: no value\0";

/// One-byte replies.
pub(super) const READY: u8 = 0;
pub(super) const NOT_READY: u8 = 1;
pub(super) const CANCELLED: u8 = 1;

pub(super) mod op {
    pub(crate) const VALIDATE: u8 = 0;
    pub(crate) const SET: u8 = 1;
    pub(crate) const COMPARE_SET: u8 = 2;
    pub(crate) const GET: u8 = 3;
    pub(crate) const ADD: u8 = 4;
    pub(crate) const CHECK: u8 = 5;
    pub(crate) const WAIT: u8 = 6;
    pub(crate) const NUM_KEYS: u8 = 7;
    pub(crate) const DELETE: u8 = 8;
    pub(crate) const APPEND: u8 = 9;
    pub(crate) const MULTI_GET: u8 = 10;
    pub(crate) const MULTI_SET: u8 = 11;
    pub(crate) const CANCEL_WAIT: u8 = 12;
    pub(crate) const PING: u8 = 13;
    pub(crate) const QUEUE_PUSH: u8 = 14;
    pub(crate) const QUEUE_POP: u8 = 15;
    pub(crate) const QUEUE_LEN: u8 = 16;
    pub(crate) const LIST_KEYS: u8 = 17;
    pub(crate) const BARRIER: u8 = 18;
    /// Ours, and far from the numbers that PyTorch will use next.
    pub(crate) const SETTLE: u8 = 200;
}

/// The first byte of the reply to `SETTLE`.
pub(super) mod outcome {
    /// The request has not run, and never will.
    pub(crate) const NOT_RUN: u8 = 0;
    /// The request's own reply follows. A barrier goes on waiting on the new connection.
    pub(crate) const RAN: u8 = 1;
    /// The server hung up on the request. The reason follows.
    pub(crate) const REFUSED: u8 = 2;
    pub(crate) const FORGOTTEN: u8 = 3;
}

/// Whether a request may change the store, so that running it twice is not the same as once. That
/// holds for `SET` too: a second run could undo what another client has written in between.
pub(super) fn is_change(opcode: u8) -> bool {
    use op::*;
    !is_answered(opcode) || matches!(opcode, COMPARE_SET | ADD | DELETE | QUEUE_POP | BARRIER)
}

/// Whether a request has a reply.
pub(super) fn is_answered(opcode: u8) -> bool {
    !matches!(opcode, op::SET | op::MULTI_SET | op::APPEND | op::QUEUE_PUSH)
}

/// Names a request that was sent on a welcomed connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    pub(super) connection: u64,
    /// How many changes came before it there. With `u64::MAX` it names no change, and asks only
    /// whether the server hung up.
    pub(super) changes_before: u64,
}

type Bytes = Vec<u8>;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Command {
    Set(Vec<(Bytes, Bytes)>),
    Get(Vec<Bytes>),
    CompareSet { key: Bytes, expected: Bytes, desired: Bytes },
    Add(Bytes, i64),
    Check(Vec<Bytes>),
    Wait(Vec<Bytes>),
    CancelWait,
    NumKeys,
    ListKeys,
    Delete(Bytes),
    Append(Bytes, Bytes),
    Ping([u8; 4]),
    QueuePush(Bytes, Bytes),
    QueuePop(Bytes),
    QueueLen(Bytes),
    Barrier(Bytes, i64),
}

#[derive(Debug)]
pub(super) enum Request {
    Command { opcode: u8, command: Command },
    Settle(Ticket),
}

pub(super) fn put_bytes(message: &mut Vec<u8>, bytes: &[u8]) {
    message.extend((bytes.len() as u64).to_ne_bytes());
    message.extend(bytes);
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        io::Error::new(io::ErrorKind::InvalidData, refusal.to_string())
    }
}

/// Reads the fields of one request. Memory grows with the bytes that arrive, not with the lengths
/// that the client claims.
struct Fields<'a, R> {
    reader: &'a mut R,
    taken: usize,
    capacity: usize,
}

impl<R: AsyncRead + Unpin> Fields<'_, R> {
    async fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.reader.read_exact(&mut array).await?;
        Ok(array)
    }

    async fn integer(&mut self) -> io::Result<i64> {
        self.array().await.map(i64::from_ne_bytes)
    }

    async fn length(&mut self, what: &'static str, limit: usize) -> io::Result<usize> {
        Ok(within(what, u64::from_ne_bytes(self.array().await?), limit)?)
    }

    async fn bytes(&mut self, what: &'static str, limit: usize) -> io::Result<Bytes> {
        let len = self.length(what, limit).await?;
        self.taken =
            within("a request's size", (self.taken + len + OVERHEAD) as u64, self.capacity)?;
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let arrived = bytes.len();
            let step = (len - arrived).min(arrived.max(KEY_LIMIT));
            bytes.reserve_exact(step);
            bytes.resize(arrived + step, 0);
            self.reader.read_exact(&mut bytes[arrived..]).await?;
        }
        Ok(bytes)
    }

    async fn key(&mut self) -> io::Result<Bytes> {
        self.bytes("a key's length", KEY_LIMIT).await
    }

    async fn value(&mut self) -> io::Result<Bytes> {
        self.bytes("a value's length", VALUE_LIMIT).await
    }

    async fn keys(&mut self) -> io::Result<Vec<Bytes>> {
        let mut keys = Vec::new();
        for _ in 0..self.length("the number of keys", KEY_COUNT_LIMIT).await? {
            keys.push(self.key().await?);
        }
        Ok(keys)
    }

    async fn pairs(&mut self) -> io::Result<Vec<(Bytes, Bytes)>> {
        let mut pairs = Vec::new();
        for _ in 0..self.length("the number of keys", KEY_COUNT_LIMIT).await? {
            pairs.push((self.key().await?, self.value().await?));
        }
        Ok(pairs)
    }
}

impl Request {
    /// Reads a request that is no larger than the store's `capacity`.
    pub(super) async fn read(
        reader: &mut (impl AsyncRead + Unpin),
        capacity: usize,
    ) -> io::Result<Self> {
        let mut fields = Fields { reader, taken: 0, capacity };
        let [opcode] = fields.array().await?;
        if opcode == op::SETTLE {
            let connection = u64::from_ne_bytes(fields.array().await?);
            let changes_before = u64::from_ne_bytes(fields.array().await?);
            return Ok(Self::Settle(Ticket { connection, changes_before }));
        }
        Ok(Self::Command { opcode, command: Command::read(opcode, fields).await? })
    }
}

impl Command {
    async fn read(opcode: u8, mut fields: Fields<'_, impl AsyncRead + Unpin>) -> io::Result<Self> {
        Ok(match opcode {
            op::SET => Self::Set(vec![(fields.key().await?, fields.value().await?)]),
            op::MULTI_SET => Self::Set(fields.pairs().await?),
            op::GET => Self::Get(vec![fields.key().await?]),
            op::MULTI_GET => Self::Get(fields.keys().await?),
            op::COMPARE_SET => Self::CompareSet {
                key: fields.key().await?,
                expected: fields.value().await?,
                desired: fields.value().await?,
            },
            op::ADD => Self::Add(fields.key().await?, fields.integer().await?),
            op::CHECK => Self::Check(fields.keys().await?),
            op::WAIT => Self::Wait(fields.keys().await?),
            op::CANCEL_WAIT => Self::CancelWait,
            op::NUM_KEYS => Self::NumKeys,
            op::LIST_KEYS => Self::ListKeys,
            op::DELETE => Self::Delete(fields.key().await?),
            op::APPEND => Self::Append(fields.key().await?, fields.value().await?),
            op::PING => Self::Ping(fields.array().await?),
            op::QUEUE_PUSH => Self::QueuePush(fields.key().await?, fields.value().await?),
            op::QUEUE_POP => Self::QueuePop(fields.key().await?),
            op::QUEUE_LEN => Self::QueueLen(fields.key().await?),
            op::BARRIER => Self::Barrier(fields.key().await?, fields.integer().await?),
            _ => {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("unknown opcode {opcode}"),
                ));
            }
        })
    }
}

/// Feeds arbitrary bytes to the request parser, and returns how many requests they held.
pub(super) fn parse_all(mut bytes: &[u8]) -> usize {
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    let mut next = || std::pin::pin!(Request::read(&mut bytes, 1 << 20)).poll(&mut context);
    let mut count = 0;
    while matches!(next(), std::task::Poll::Ready(Ok(_))) {
        count += 1;
    }
    count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_request_parses_only_when_whole(key: Vec<u8>, value: Vec<u8>, cut in 1..18usize) {
            let mut request = vec![op::APPEND];
            put_bytes(&mut request, &key);
            put_bytes(&mut request, &value);
            prop_assert_eq!(parse_all(&request.repeat(2)), 2);
            prop_assert_eq!(parse_all(&request[..request.len() - cut]), 0);
        }

        #[test]
        fn no_claimed_length_is_believed(opcode in prop::sample::select(&[1u8, 2, 3, 4, 5, 6, 8, 9, 10, 11, 14, 15, 16, 18][..]), claim in 200u64.., rest: Vec<u8>) {
            prop_assert_eq!(parse_all(&[&[opcode][..], &claim.to_ne_bytes(), &rest].concat()), 0);
        }
    }
}
