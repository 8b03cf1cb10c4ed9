//! What a group's members agree through: the store, or a member that stands in for it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Result, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arbiter {
    Store,
    /// The control thread of this rank of the job.
    Member(usize),
}

/// What the agreement asks of an arbiter. The reply is the key's value, or empty if it has none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Get,
    /// It does no harm if it runs twice. The reply is empty.
    Append(Vec<u8>),
    /// Sets the key unless it is set.
    Propose(Vec<u8>),
    Delete,
    /// Waits for at most this long until the key is set.
    Await(Duration),
}

impl Request {
    pub(crate) fn run_on(self, store: &dyn Store, key: &str) -> Result<Vec<u8>> {
        match self {
            Self::Await(limit) if !store.wait(&[key], limit)? => Ok(Vec::new()),
            Self::Get | Self::Await(_) => store.get(key).map(Option::unwrap_or_default),
            Self::Append(value) => store.append(key, &value).map(|()| Vec::new()),
            Self::Propose(value) => store.compare_set(key, b"", &value),
            Self::Delete => store.delete(key).map(|_| Vec::new()),
        }
    }
}

/// The keys of a member that is an arbiter.
#[derive(Debug, Default)]
pub struct Table(pub BTreeMap<String, Vec<u8>>);

impl Table {
    /// It does not wait: that is left to the caller.
    pub fn serve(&mut self, key: &str, request: Request) -> Vec<u8> {
        match request {
            Request::Get | Request::Await(_) => {
                return self.0.get(key).cloned().unwrap_or_default();
            }
            Request::Propose(value) => return self.0.entry(key.into()).or_insert(value).clone(),
            Request::Append(value) => self.0.entry(key.into()).or_default().extend(value),
            Request::Delete => drop(self.0.remove(key)),
        }
        Vec::new()
    }
}
