//! How the ranks of one `init` find each other in a store that may hold leftovers of earlier ones.
//!
//! Rank 0 announces a fresh generation. The others append an entry with a fresh nonce to that
//! generation's list, and rank 0 closes the list with a cutoff. A rank that read a stale
//! announcement finds its nonce in no closed list, and so waits for the next announcement.
//!
//! The load on the store grows linearly with the job. Only a few ranks read the list there, and
//! the others get it through a [`Relay`]. Waiting ranks look less often the more there are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use c10d_core::{Error, Result, Store};
use c10d_sys::countdown::Countdown;
use c10d_sys::wait_notice;
use c10d_sys::wait_notice::WaitNotice;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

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

/// The layout of this struct never changes, so that any two versions can tell that they differ.
#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    version: u32,
    nonce: u128,
    rank: usize,
    world_size: usize,
    /// Empty if the entries with this nonce are withdrawn.
    record: Vec<u8>,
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

/// The entries of a list, up to the first that is damaged.
fn entries(mut list: &[u8]) -> Vec<Entry> {
    let mut entries = Vec::new();
    while let Ok((entry, rest)) = postcard::take_from_bytes(list) {
        entries.push(entry);
        list = rest;
    }
    entries
}

/// What the participants are called in messages.
#[derive(Debug)]
pub struct Words {
    occasion: &'static str,
    member: &'static str,
    size: &'static str,
    rank_setting: &'static str,
    size_setting: &'static str,
}

/// The wording for a meeting of a job's ranks.
pub const RANKS: &Words = &Words {
    occasion: "init",
    member: "rank",
    size: "world size",
    rank_setting: "RANK",
    size_setting: "WORLD_SIZE",
};
/// The wording for a meeting of a job's launchers, one on each node.
pub const NODES: &Words = &Words {
    occasion: "launch",
    member: "node",
    size: "node count",
    rank_setting: "--node-rank",
    size_setting: "--nnodes",
};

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
    Participant { words, rank, world_size, nonce }: Participant,
    record: &R,
    relay: Option<&dyn Relay>,
    timeout: Duration,
    is_still_on: impl Fn() -> Result<()>,
) -> Result<Roster<R>>
where
    R: Serialize + DeserializeOwned,
{
    let own = Entry { version: VERSION, nonce, rank, world_size, record: encode(record)? };
    let meeting = Meeting { store, words, own, relay, countdown: Countdown::start(timeout) };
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
pub fn withdraw(
    store: &dyn Store,
    Participant { words, rank, world_size, nonce }: Participant,
) -> Result<()> {
    let own = Entry { version: VERSION, nonce, rank, world_size, record: Vec::new() };
    let meeting =
        Meeting { store, words, own, relay: None, countdown: Countdown::start(Duration::ZERO) };
    if let Some(generation) = meeting.announced()? {
        meeting.join(generation)?;
    }
    Ok(())
}

fn withdrawn(list: &[Entry]) -> BTreeSet<u128> {
    list.iter().filter(|entry| entry.record.is_empty()).map(|entry| entry.nonce).collect()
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
    words: &'static Words,
    own: Entry,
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
        self.time_left().min(POLL * self.own.world_size.div_ceil(RANKS_PER_POLL) as u32)
    }

    fn is_parent(&self) -> bool {
        self.relay.is_some() && relay::parents(self.own.world_size).contains(&self.own.rank)
    }

    /// The relay and the rank that this one gets the list from, unless that is the store.
    fn parent(&self) -> Option<(&dyn Relay, usize)> {
        self.relay.zip(relay::parent(self.own.rank))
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
            self.store.set(&relay_key(generation, self.own.rank), &relay.address())?;
        }
        self.store.append(&key(generation, "entries"), &encode(&self.own)?)?;
        if self.store.add(&key(generation, "count"), 1)? >= self.own.world_size as i64 {
            self.store.set(&key(generation, "full"), b"")?;
        }
        Ok(())
    }

    fn lead(&self, is_still_on: impl Fn() -> Result<()>) -> Result<Closed> {
        let generation = self.own.nonce;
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
                return Err(self.claimed_twice(0));
            }
            let bytes = self.list(generation)?;
            let list = entries(&bytes);
            notice.tick(|| self.names(&self.absent(&list)));
            let count = list.len();
            if let Some(outcome) = self.validate(list, self.time_left().is_zero()).transpose() {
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
                    let absent = list.map(|list| self.absent(&entries(&list)));
                    self.names(&absent.filter(|absent| !absent.is_empty()).unwrap_or(vec![0]))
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
                    return Err(self.missing(vec![0]));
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
                if list.iter().any(|entry| entry.nonce == self.own.nonce) {
                    // Errors are ignored: rank 0 may close its store as soon as it sees the count.
                    let _ = self.store.add(&key(generation, "told"), 1);
                    let entries = self.validate(list, true)?.unwrap_or_default();
                    return Ok(Closed { generation, list: bytes, entries });
                }
                if expired {
                    return Err(self.missing(vec![0]));
                }
                thread::sleep(self.pause() / 10);
            } else if expired {
                self.validate(entries(&self.list(generation)?), true)?;
                // Every rank is listed, so the fault is that rank 0 has not closed the list.
                return Err(self.missing(vec![0]));
            }
        }
    }

    /// The entries in rank order if they make a job, or `None` if missing ranks may still come.
    fn validate(&self, list: Vec<Entry>, is_final: bool) -> Result<Option<Vec<Entry>>> {
        let (version, world_size) = list
            .first()
            .map_or((VERSION, self.own.world_size), |leader| (leader.version, leader.world_size));
        let Words { occasion, member, size, size_setting, .. } = self.words;
        let absent = self.absent(&list);
        let mut by_rank = BTreeMap::new();
        let withdrawn = withdrawn(&list);
        for entry in list.into_iter().filter(|entry| !withdrawn.contains(&entry.nonce)) {
            let rank = entry.rank;
            if by_rank.get(&rank).is_some_and(|known: &Entry| known.nonce == entry.nonce) {
                continue;
            }
            if entry.version != version {
                return Err(Error::config(format!(
                    "{occasion}: {member} {rank} speaks version {} of the protocol and {member} 0 version {version}; use one release of c10d",
                    entry.version
                )));
            }
            if entry.world_size != world_size || rank >= world_size {
                return Err(Error::config(format!(
                    "{occasion}: {member} {rank} has {size} {} and {member} 0 has {world_size}; check {size_setting}",
                    entry.world_size
                )));
            }
            if by_rank.insert(rank, entry).is_some() {
                return Err(self.claimed_twice(rank));
            }
        }
        match absent.is_empty() {
            true => Ok(Some(by_rank.into_values().collect())),
            false if is_final => Err(self.missing(absent)),
            false => Ok(None),
        }
    }

    fn absent(&self, list: &[Entry]) -> Vec<usize> {
        let withdrawn = withdrawn(list);
        let present: BTreeSet<usize> = list
            .iter()
            .filter(|entry| !withdrawn.contains(&entry.nonce))
            .map(|entry| entry.rank)
            .collect();
        (0..self.own.world_size).filter(|rank| !present.contains(rank)).collect()
    }

    fn names(&self, ranks: &[usize]) -> String {
        wait_notice::names(self.words.member, ranks)
    }

    fn claimed_twice(&self, rank: usize) -> Error {
        let Words { occasion, member, rank_setting, .. } = self.words;
        Error::config(format!(
            "{occasion}: two processes claim {member} {rank}; give each its own {rank_setting}, and each job its own store"
        ))
    }

    fn missing(&self, ranks: Vec<usize>) -> Error {
        let Words { occasion, member, .. } = self.words;
        let message = format!(
            "{occasion} timed out waiting for {}; check that every {member} was started, with the same store and job id",
            self.names(&ranks)
        );
        Error::timeout(ranks, message)
    }
}

/// The parser of a generation's list, for fuzzing. Returns the number of entries.
pub fn parse_entries(list: &[u8]) -> usize {
    entries(list).len()
}

#[cfg(test)]
mod tests {
    use c10d_store::MemoryStore;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn entry(rank: usize, nonce: u128, version: u32) -> Entry {
        Entry { version, nonce, rank, world_size: 2, record: vec![rank as u8] }
    }

    fn validate(list: Vec<Entry>) -> Result<Option<Vec<Entry>>> {
        let meeting = Meeting {
            store: &MemoryStore::new(),
            words: RANKS,
            own: entry(0, 0, VERSION),
            relay: None,
            countdown: Countdown::start(Duration::ZERO),
        };
        meeting.validate(list, true)
    }

    #[test]
    fn a_rank_that_tried_twice_counts_once() {
        let list = vec![entry(0, 5, VERSION), entry(1, 6, VERSION), entry(1, 6, VERSION)];
        assert_eq!(validate(list).unwrap().unwrap().len(), 2);
    }

    #[test]
    fn another_version_is_named() {
        let error = validate(vec![entry(0, 5, VERSION), entry(1, 6, 9)]).unwrap_err();
        assert!(error.to_string().contains("rank 1 speaks version 9"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn noise_after_a_list_spoils_no_entry_and_never_makes_a_larger_job(
            noise in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..60),
        ) {
            let list = entries(&[encode(&entry(0, 5, VERSION)).unwrap(), noise].concat());
            prop_assert_eq!(list[0].nonce, 5);
            prop_assert!(validate(list).ok().flatten().is_none_or(|job| job.len() == 2));
        }
    }
}
