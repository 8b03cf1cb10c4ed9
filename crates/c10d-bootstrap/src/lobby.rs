//! Where newcomers wait to be let into a running job: a list of knocks in a store, and a key for the
//! answer to each.
//!
//! The lobby only passes notes. Who is a member is decided elsewhere, so it may be lost, and a job
//! may have several.

use std::time::Duration;

use c10d_core::{Error, Result, Store};
use c10d_sys::secret::Secret;
use serde::{Deserialize, Serialize};

use crate::rendezvous::VERSION;
use crate::roster::RankRecord;

const KNOCKS: &str = "c10d/lobby";
/// Set once the job has finished, and removed by the next job that starts in the store.
const CLOSED: &str = "c10d/lobby/closed";

/// The layout of this struct never changes, so that any release can turn away any other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Knock {
    /// Fresh for each knock.
    pub nonce: u128,
    release: String,
    record: Vec<u8>,
    proof: Vec<u8>,
}

/// The layout of this enum never changes either.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Refusal(String),
    Invitation(Vec<u8>),
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("what is left in the lobby has no unsized sequences")
}

fn release() -> String {
    format!("{} (protocol {VERSION})", env!("CARGO_PKG_VERSION"))
}

fn answer_key(nonce: u128) -> String {
    format!("{KNOCKS}/{nonce:032x}")
}

impl Knock {
    pub fn new(nonce: u128, record: &RankRecord, secret: &Secret) -> Self {
        let record = encode(record);
        let proof = secret.prove(&[b"knock", &nonce.to_le_bytes(), &record]).into();
        Self { nonce, release: release(), record, proof }
    }

    /// The newcomer's record, or why it is to be turned away.
    pub fn open(&self, secret: &Secret) -> Result<RankRecord, String> {
        if self.release != release() {
            return Err(format!(
                "it has release {} of c10d, and the job has {}; use one release",
                self.release,
                release()
            ));
        }
        if !secret.verify(&[b"knock", &self.nonce.to_le_bytes(), &self.record], &self.proof) {
            return Err("it does not have the job's C10D_SECRET".into());
        }
        let record = postcard::from_bytes::<RankRecord>(&self.record).ok();
        record.filter(|it| !it.addresses.is_empty()).ok_or_else(|| "its record is damaged".into())
    }
}

/// The knocks on a list, up to the first that is damaged.
pub fn parse_knocks(mut list: &[u8]) -> Vec<Knock> {
    let next = || postcard::take_from_bytes(list).ok().map(|(knock, rest)| (list = rest, knock).1);
    std::iter::from_fn(next).collect()
}

#[derive(Clone, Copy, Debug)]
pub struct Lobby<'a>(pub &'a dyn Store);

impl Lobby<'_> {
    pub fn knock(self, knock: &Knock) -> Result<()> {
        self.0.append(KNOCKS, &encode(knock))
    }

    /// Oldest first.
    pub fn knocks(self) -> Result<Vec<Knock>> {
        Ok(parse_knocks(&self.0.get(KNOCKS)?.unwrap_or_default()))
    }

    /// Only the first answer to a knock counts.
    pub fn answer(self, nonce: u128, answer: &Answer) -> Result<()> {
        self.0.compare_set(&answer_key(nonce), b"", &encode(answer)).map(drop)
    }

    pub fn await_answer(self, nonce: u128, limit: Duration) -> Result<Option<Answer>> {
        let key = answer_key(nonce);
        let bytes = if self.0.wait(&[&key], limit)? { self.0.get(&key)? } else { None };
        let foreign = |_| Error::config(format!("another program has written to the key {key}"));
        bytes.map(|bytes| postcard::from_bytes(&bytes).map_err(foreign)).transpose()
    }

    /// Removes a knock and its answer.
    pub fn remove(self, nonce: u128) -> Result<()> {
        while let Some(list) = self.0.get(KNOCKS)? {
            let mut knocks = parse_knocks(&list);
            if knocks.extract_if(.., |knock| knock.nonce == nonce).count() == 0 {
                break;
            }
            self.0.compare_set(KNOCKS, &list, &Vec::from_iter(knocks.iter().flat_map(encode)))?;
        }
        self.0.delete(&answer_key(nonce)).map(drop)
    }

    pub fn close(self) -> Result<()> {
        self.0.set(CLOSED, b"")
    }

    pub fn reopen(self) -> Result<()> {
        self.0.delete(CLOSED).map(drop)
    }

    pub fn is_closed(self) -> Result<bool> {
        self.0.check(&[CLOSED])
    }
}
