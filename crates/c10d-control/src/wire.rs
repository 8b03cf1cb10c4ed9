//! The control plane's messages: a little-endian `u32` length, then that much postcard.

use std::io;
use std::time::Duration;

use c10d_core::agreement::{self, Arbiter};
use c10d_core::failure::Cause;
use c10d_core::log::RankStatus;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Room for a few lists of counts of the largest job.
const LIMIT: u32 = 16 << 20;

/// News that every rank passes on to its neighbours, once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// This rank of the job ended without a goodbye.
    Died(usize),
    Failed {
        group: u64,
        cause: Cause,
    },
    /// Some rank has gone on from a group, in the one with this token.
    Replaced {
        group: u64,
        by: u64,
    },
    /// A launcher is about to end the job.
    Cancelled,
    /// A warning of a hang stands for this group's collectives up to this one.
    Warned {
        group: u64,
        seq: u64,
    },
}

/// What travels on a link between two ranks' control planes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// Each side's first message. All the notices that it knows come next.
    Hello,
    Notice(Notice),
    /// The response will have the same number.
    Request(u64, Request),
    Response(u64, Response),
    /// Needs no answer. If the receiver's end of the link is gone, its host resets the link.
    Ping,
    /// The sender dialled this link and no longer needs it. The receiver closes it.
    Hangup,
    /// The sender is leaving the job. The receiver closes the link.
    Goodbye,
    Claim(Claim),
}

/// "I will warn of the hang, unless a lower rank does."
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub rank: usize,
    /// Grows with each claim of that rank, from 1.
    pub serial: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// "Are you there?"
    Presence,
    Status(Question),
    /// "Put this question to that rank, which does not answer me."
    Relay(usize, Question),
    /// "That rank refuses my calls. What do you see of it?"
    Testify(usize),
    /// For an arbiter, about this key.
    Table(String, agreement::Request),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    Present,
    /// `None` if a relayed question got no answer either.
    Status(Option<Answer>),
    Testimony(Testimony),
    Value(Vec<u8>),
}

/// "Which call are you in, and what were your calls up to this one?"
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub group: u64,
    pub upto: u64,
    /// Asks for the last of those calls only. Its stamp shows whether any of them differs.
    pub is_brief: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// `None` if the rank has not joined the group, or has closed it.
    pub status: Option<RankStatus>,
    /// The ranks of the job that its calls, on any group, have been waiting a while for.
    pub blocked_on: Vec<usize>,
    /// The ranks of the job that have left its own questions unanswered.
    pub unheard: Vec<usize>,
    /// The groups that it is shrinking, each with its arbiter and how long it has been there.
    pub shrinking: Vec<(u64, Arbiter, Duration)>,
}

/// What a witness sees of a rank that may have died.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Testimony {
    /// The rank said goodbye.
    Left,
    /// The witness has a link to the rank, or sees its lifeline held.
    Alive,
    /// The rank refuses the witness too, but their data connection has not ended.
    Attached,
    /// The rank refuses the witness too, and all their connections have ended.
    Refused,
    /// The witness cannot reach the rank's host.
    Unsure,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(message).expect("these messages have no unsized sequences");
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

pub async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let len = stream.read_u32_le().await?;
    if len > LIMIT {
        return Err(io::Error::other(format!(
            "a control message of {len} bytes is over the limit of {LIMIT}"
        )));
    }
    postcard::from_bytes(&read_bytes(stream, len.into()).await?).map_err(io::Error::other)
}

/// Writes the one thing that a connection was made to fetch.
pub(crate) async fn write_document(
    stream: &mut (impl AsyncWrite + Unpin),
    bytes: &[u8],
) -> io::Result<()> {
    stream.write_u64(bytes.len() as u64).await?;
    stream.write_all(bytes).await
}

pub(crate) async fn read_document(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let len = stream.read_u64().await?;
    read_bytes(stream, len).await
}

/// Memory grows with the bytes that arrive, not with the length that is claimed.
async fn read_bytes(stream: &mut (impl AsyncRead + Unpin), len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if stream.take(len).read_to_end(&mut bytes).await? as u64 != len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse<T: DeserializeOwned>(mut bytes: &[u8]) -> io::Result<T> {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(read(&mut bytes))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_message_parses_only_when_whole(
            group: u64,
            rank: usize,
            reason in prop::collection::vec(any::<char>(), 0..9),
            cut in 1..8usize,
        ) {
            let cause = Cause::Aborted { rank, reason: String::from_iter(reason) };
            let message = Message::Notice(Notice::Failed { group, cause });
            let bytes = encode(&message);
            prop_assert_eq!(parse::<Message>(&bytes).unwrap(), message);
            prop_assert!(parse::<Message>(&bytes[..bytes.len() - cut]).is_err());
        }

        #[test]
        fn noise_parses_to_no_more_than_itself(
            body in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..60),
        ) {
            let bytes = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
            if let Ok(answer) = parse::<Answer>(&bytes) {
                prop_assert!(encode(&answer).len() <= bytes.len());
            }
        }

        #[test]
        fn an_oversized_claim_is_refused_at_once(len in LIMIT + 1..) {
            let error = parse::<Answer>(&len.to_le_bytes()).unwrap_err();
            prop_assert!(error.to_string().contains("over the limit"));
        }
    }
}
