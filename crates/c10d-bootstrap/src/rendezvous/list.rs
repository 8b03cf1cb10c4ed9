//! A generation's list of entries, and whether it makes a job.

use std::collections::{BTreeMap, BTreeSet};

use c10d_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{Participant, VERSION, Words};

/// The layout of this struct never changes, so that any two versions can tell that they differ.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) version: u32,
    pub(super) nonce: u128,
    pub(super) rank: usize,
    pub(super) world_size: usize,
    /// Empty if the entries with this nonce are withdrawn.
    pub(super) record: Vec<u8>,
}

/// The entries of a list, up to the first that is damaged.
pub(super) fn entries(mut list: &[u8]) -> Vec<Entry> {
    let mut entries = Vec::new();
    while let Ok((entry, rest)) = postcard::take_from_bytes(list) {
        entries.push(entry);
        list = rest;
    }
    entries
}

fn withdrawn(list: &[Entry]) -> BTreeSet<u128> {
    list.iter().filter(|entry| entry.record.is_empty()).map(|entry| entry.nonce).collect()
}

impl Participant {
    /// The entries in rank order if they make a job, or `None` if missing ranks may still come.
    pub(super) fn validate(&self, list: Vec<Entry>, is_final: bool) -> Result<Option<Vec<Entry>>> {
        let (version, world_size) = list
            .first()
            .map_or((VERSION, self.world_size), |leader| (leader.version, leader.world_size));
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
                return Err(self.words.claimed_twice(rank));
            }
        }
        match absent.is_empty() {
            true => Ok(Some(by_rank.into_values().collect())),
            false if is_final => Err(self.words.missing(absent)),
            false => Ok(None),
        }
    }

    pub(super) fn absent(&self, list: &[Entry]) -> Vec<usize> {
        let withdrawn = withdrawn(list);
        let present: BTreeSet<usize> = list
            .iter()
            .filter(|entry| !withdrawn.contains(&entry.nonce))
            .map(|entry| entry.rank)
            .collect();
        (0..self.world_size).filter(|rank| !present.contains(rank)).collect()
    }
}

/// The parser of a generation's list, for fuzzing. Returns the number of entries.
pub fn parse_entries(list: &[u8]) -> usize {
    entries(list).len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::rendezvous::{RANKS, encode};

    fn entry(rank: usize, nonce: u128, version: u32) -> Entry {
        Entry { version, nonce, rank, world_size: 2, record: vec![rank as u8] }
    }

    fn validate(list: Vec<Entry>) -> Result<Option<Vec<Entry>>> {
        Participant { words: RANKS, rank: 0, world_size: 2, nonce: 0 }.validate(list, true)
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
