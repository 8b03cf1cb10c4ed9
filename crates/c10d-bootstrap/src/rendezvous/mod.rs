//! How the ranks of one `init` find each other in a store that may hold leftovers of earlier ones.
//!
//! Rank 0 announces a fresh generation. The others append an entry with a fresh nonce to that
//! generation's list, and rank 0 closes the list with a cutoff. A rank that read a stale
//! announcement finds its nonce in no closed list, and so waits for the next announcement.
//!
//! The load on the store grows linearly with the job. Only a few ranks read the list there, and
//! the others get it through a [`Relay`]. Waiting ranks look less often the more there are.

mod list;
mod words;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use c10d_core::{Error, Result, Store};
use c10d_sys::countdown::Countdown;
use c10d_sys::wait_notice::WaitNotice;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::list::parse_entries;
use self::list::{Entry, entries};
pub use self::words::{NODES, RANKS, Words};
use crate::relay::{self, Relay};

/// The version of the entries, and of the records in them.
pub(crate) const VERSION: u32 = 4;
const ANNOUNCEMENT: &str = "c10d/generation";
/// How often a waiting rank looks for a newer announcement, or rank 0 at the list, for every
/// [`RANKS_PER_POLL`] in the job.
const POLL: Duration = Duration::from_millis(250);
const RANKS_PER_POLL: usize = 250;
/// How long rank 0 stays after a failure, so that a store it hosts can pass on the cutoff.
/// A rank needs up to a dozen round trips to read it. Rank 0 leaves as soon as all have.
const LINGER_LIMIT: Duration = Duration::from_secs(3);

/// Every rank's record, and the number that sets this meeting apart from all others.
#[derive(Debug)]
pub struct Roster<R> {
    pub generation: u128,
    pub records: Vec<R>,
    /// The closed list, if other ranks will fetch it from this one.
    pub relayed: Option<Arc<[u8]>>,
}

/// Closes a generation's list, under the key `verdict`: only this many entries count. Every rank
/// draws the same conclusion from them.
#[derive(Debug, Serialize, Deserialize)]
struct Cutoff {
    entries: usize,
    /// If they make no job, no rank will start, and so none relays the list.
    is_job: bool,
}

/// The prefix of a generation's keys.
pub fn prefix(generation: u128) -> String {
    format!("c10d/{generation:032x}")
}

fn key(generation: u128, name: &str) -> String {
    format!("{}/{name}", prefix(generation))
}

fn relay_key(generation: u128, parent: usize) -> String {
    key(generation, &format!("relay/{parent}"))
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value)
        .map_err(|error| Error::invalid_argument(format!("init: cannot encode a record: {error}")))
}

/// One participant of a meeting.
#[derive(Clone, Copy, Debug)]
pub struct Participant {
    pub words: &'static Words,
    pub rank: usize,
    pub world_size: usize,
    /// Fresh for each meeting. A rank that lost the store may try again with the same one.
    pub nonce: u128,
}

/// Publishes `record`, and waits for those of all other ranks, unless `is_still_on` fails.
pub fn meet<R>(
    store: &dyn Store,
    who: Participant,
    record: &R,
    relay: Option<&dyn Relay>,
    timeout: Duration,
    is_still_on: impl Fn() -> Result<()>,
) -> Result<Roster<R>>
where
    R: Serialize + DeserializeOwned,
{
    let Participant { words, rank, .. } = who;
    let record = encode(record)?;
    let meeting = Meeting { store, who, record, relay, countdown: Countdown::start(timeout) };
    let Closed { generation, list, entries } =
        if rank == 0 { meeting.lead(is_still_on)? } else { meeting.follow(is_still_on)? };
    let decode = |entry: Entry| {
        postcard::from_bytes(&entry.record).map_err(|_| {
            Error::config(format!(
                "{}: the record of {} {} is damaged",
                words.occasion, words.member, entry.rank
            ))
        })
    };
    let records = entries.into_iter().map(decode).collect::<Result<_>>()?;
    Ok(Roster { generation, records, relayed: meeting.is_parent().then_some(list) })
}

/// Withdraws a participant from the meeting under way, so that another process can take its rank.
pub fn withdraw(store: &dyn Store, who: Participant) -> Result<()> {
    let countdown = Countdown::start(Duration::ZERO);
    let meeting = Meeting { store, who, record: Vec::new(), relay: None, countdown };
    if let Some(generation) = meeting.announced()? {
        meeting.join(generation)?;
    }
    Ok(())
}

/// For rank 0 when `init` fails: waits briefly until the others of the `ranks` that came have read
/// the list, so that they find the same fault, and not a store that has gone.
pub fn linger(store: &dyn Store, generation: u128, ranks: usize) {
    let countdown = Countdown::start(LINGER_LIMIT);
    let told_key = key(generation, "told");
    let has_readers_left = || store.add(&told_key, 0).is_ok_and(|told| told + 1 < ranks as i64);
    while has_readers_left() && !countdown.is_over() {
        thread::sleep(Duration::from_millis(10));
    }
}

/// Removes a meeting's keys. For rank 0, once it knows that all ranks have the roster.
pub fn tidy(store: &dyn Store, generation: u128, world_size: usize) -> Result<()> {
    for parent in relay::parents(world_size) {
        store.delete(&relay_key(generation, parent))?;
    }
    for name in ["entries", "count", "full", "verdict", "told"] {
        store.delete(&key(generation, name))?;
    }
    Ok(())
}

struct Meeting<'a> {
    store: &'a dyn Store,
    who: Participant,
    /// Empty for a participant that withdraws.
    record: Vec<u8>,
    relay: Option<&'a dyn Relay>,
    countdown: Countdown,
}

/// A list that makes a job.
struct Closed {
    generation: u128,
    list: Arc<[u8]>,
    /// In rank order.
    entries: Vec<Entry>,
}

impl Meeting<'_> {
    fn time_left(&self) -> Duration {
        self.countdown.left()
    }

    fn announced(&self) -> Result<Option<u128>> {
        let bytes = self.store.get(ANNOUNCEMENT)?;
        Ok(bytes.and_then(|bytes| bytes.try_into().ok()).map(u128::from_le_bytes))
    }

    /// The longest wait before this rank looks at the store again.
    fn pause(&self) -> Duration {
        self.time_left().min(POLL * self.who.world_size.div_ceil(RANKS_PER_POLL) as u32)
    }

    fn is_parent(&self) -> bool {
        self.relay.is_some() && relay::parents(self.who.world_size).contains(&self.who.rank)
    }

    /// The relay and the rank that this one gets the list from, unless that is the store.
    fn parent(&self) -> Option<(&dyn Relay, usize)> {
        self.relay.zip(relay::parent(self.who.rank))
    }

    fn list(&self, generation: u128) -> Result<Arc<[u8]>> {
        Ok(self.store.get(&key(generation, "entries"))?.unwrap_or_default().into())
    }

    /// A list that is closed. If the parent cannot give it, the store still can.
    fn closed_list(&self, generation: u128) -> Result<Arc<[u8]>> {
        if let Some((relay, parent)) = self.parent()
            && let Some(address) = self.store.get(&relay_key(generation, parent))?
            && let Some(list) = relay.fetch(generation, parent, &address)
        {
            return Ok(list);
        }
        self.list(generation)
    }

    fn join(&self, generation: u128) -> Result<()> {
        if let Some(relay) = self.relay.filter(|_| self.is_parent()) {
            self.store.set(&relay_key(generation, self.who.rank), &relay.address())?;
        }
        let Participant { nonce, rank, world_size, .. } = self.who;
        let own = Entry { version: VERSION, nonce, rank, world_size, record: self.record.clone() };
        self.store.append(&key(generation, "entries"), &encode(&own)?)?;
        if self.store.add(&key(generation, "count"), 1)? >= self.who.world_size as i64 {
            self.store.set(&key(generation, "full"), b"")?;
        }
        Ok(())
    }

    fn lead(&self, is_still_on: impl Fn() -> Result<()>) -> Result<Closed> {
        let generation = self.who.nonce;
        self.join(generation)?;
        self.store.set(ANNOUNCEMENT, &generation.to_le_bytes())?;
        let mut notice = WaitNotice::start();
        let (mut cutoff, outcome) = loop {
            is_still_on()?;
            let seems_full = self.store.wait(&[&key(generation, "full")], self.pause())?;
            let announced = self.announced()?;
            if announced != Some(generation) {
                // Another process claims rank 0. A second entry for rank 0 on its list shows the
                // clash to that process and its followers too.
                if let Some(rival) = announced {
                    self.join(rival)?;
                }
                return Err(self.who.words.claimed_twice(0));
            }
            let bytes = self.list(generation)?;
            let list = entries(&bytes);
            notice.tick(|| self.who.words.names(&self.who.absent(&list)));
            let count = list.len();
            if let Some(outcome) = self.who.validate(list, self.time_left().is_zero()).transpose() {
                let cutoff = Cutoff { entries: count, is_job: outcome.is_ok() };
                break (cutoff, outcome.map(|entries| Closed { generation, list: bytes, entries }));
            }
            if seems_full {
                thread::sleep(self.pause() / 10);
            }
        };
        if matches!(outcome, Err(Error::Config { .. })) {
            // Ranks that followed another rank 0, or are just arriving, should learn the cause too.
            // The faulty entry comes before theirs, so they do not change the outcome.
            thread::sleep(self.time_left().min(POLL * 4));
            cutoff.entries = entries(&self.list(generation)?).len();
        }
        // The announcement goes before the cutoff is set, so that a rank that goes straight on to
        // another `init` waits for a new announcement.
        self.store.delete(ANNOUNCEMENT)?;
        self.store.set(&key(generation, "verdict"), &encode(&cutoff)?)?;
        if outcome.is_err() {
            linger(self.store, generation, cutoff.entries);
        }
        outcome
    }

    fn follow(&self, is_still_on: impl Fn() -> Result<()>) -> Result<Closed> {
        let mut joined = None;
        let mut notice = WaitNotice::start();
        loop {
            // Naming the absent takes the list, so in a large job only a few ranks do that.
            if joined.is_none() || self.parent().is_none() {
                notice.tick(|| {
                    let list = joined.and_then(|generation| self.list(generation).ok());
                    let absent = list.map(|list| self.who.absent(&entries(&list)));
                    self.who
                        .words
                        .names(&absent.filter(|absent| !absent.is_empty()).unwrap_or(vec![0]))
                });
            }
            is_still_on()?;
            let expired = self.time_left().is_zero();
            if let Some(generation) = self.announced()?
                && Some(generation) != joined
            {
                self.join(generation)?;
                joined = Some(generation);
            }
            let Some(generation) = joined else {
                if expired {
                    return Err(self.who.words.missing(vec![0]));
                }
                if self.store.wait(&[ANNOUNCEMENT], self.time_left().min(self.pause() * 4))?
                    && self.announced()?.is_none()
                {
                    thread::sleep(self.pause() / 10);
                }
                continue;
            };
            let cutoff_key = key(generation, "verdict");
            if self.store.wait(&[&cutoff_key], self.pause())? {
                let cutoff = self
                    .store
                    .get(&cutoff_key)?
                    .and_then(|bytes| postcard::from_bytes::<Cutoff>(&bytes).ok());
                let is_job = cutoff.as_ref().is_some_and(|cutoff| cutoff.is_job);
                let bytes =
                    if is_job { self.closed_list(generation) } else { self.list(generation) }?;
                let mut list = entries(&bytes);
                list.truncate(cutoff.as_ref().map_or(0, |cutoff| cutoff.entries));
                if list.iter().any(|entry| entry.nonce == self.who.nonce) {
                    // Errors are ignored: rank 0 may close its store as soon as it sees the count.
                    let _ = self.store.add(&key(generation, "told"), 1);
                    let entries = self.who.validate(list, true)?.unwrap_or_default();
                    return Ok(Closed { generation, list: bytes, entries });
                }
                if expired {
                    return Err(self.who.words.missing(vec![0]));
                }
                thread::sleep(self.pause() / 10);
            } else if expired {
                self.who.validate(entries(&self.list(generation)?), true)?;
                // Every rank is listed, so the fault is that rank 0 has not closed the list.
                return Err(self.who.words.missing(vec![0]));
            }
        }
    }
}
