//! The list at the arbiter to which the ranks of one round add themselves, and what follows from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::selection::ranks_to_drop;

/// How far a rank has come. All members of the new group learn it of each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The last call that it completed in the old group.
    pub completed: u64,
    /// For whoever drives the group, such as an elastic job that counts its steps.
    pub mark: u64,
}

pub type Survivors = BTreeMap<usize, Progress>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Entry {
    Joined(usize),
    /// The rank has checked its links, and these ranks did not answer.
    Checked {
        rank: usize,
        progress: Progress,
        pledges: Vec<Runs>,
        unreached: Runs,
    },
}

/// A set of ranks as the first and the last of each run, since every rank reads every entry.
type Runs = Vec<(usize, usize)>;

fn runs(mut ranks: Vec<usize>) -> Runs {
    ranks.sort_unstable();
    ranks.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect()
}

impl Entry {
    pub(super) fn checked(
        rank: usize,
        progress: Progress,
        pledges: &[Vec<usize>],
        unreached: Vec<usize>,
    ) -> Self {
        let pledges = pledges.iter().cloned().map(runs).collect();
        Self::Checked { rank, progress, pledges, unreached: runs(unreached) }
    }
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("a vector takes any number of bytes");
    bytes
}

/// The values that were appended to a key, up to the first that is not a `T`.
pub(super) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || ciborium::from_reader(&mut bytes).ok())
}

struct Report {
    /// The report's place in the list.
    place: usize,
    progress: Progress,
    unreached: Runs,
}

#[derive(Default)]
pub(super) struct Roll {
    joined: BTreeSet<usize>,
    reports: BTreeMap<usize, Report>,
    pledges: BTreeSet<Runs>,
}

/// Chooses the survivors of a group of `size` from arbitrary bytes, for fuzzing.
pub fn parse_roll(bytes: &[u8], size: usize) -> Survivors {
    let roll = Roll::parse(bytes);
    roll.pledges(size).for_each(drop);
    roll.select(&Vec::from_iter(0..size))
}

impl Roll {
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let mut roll = Self::default();
        for (place, entry) in decode(bytes).enumerate() {
            match entry {
                Entry::Joined(rank) => drop(roll.joined.insert(rank)),
                Entry::Checked { rank, progress, pledges, unreached } => {
                    roll.pledges.extend(pledges);
                    roll.reports.insert(rank, Report { place, progress, unreached });
                }
            }
        }
        roll
    }

    pub(super) fn has_joined(&self, rank: usize) -> bool {
        self.joined.contains(&rank)
    }

    pub(super) fn has_reported(&self, rank: usize) -> bool {
        self.reports.contains_key(&rank)
    }

    /// The ranks of each group that may have formed under an earlier arbiter.
    pub(super) fn pledges(&self, size: usize) -> impl Iterator<Item = Vec<usize>> {
        let ranks = move |&(first, last): &(usize, usize)| first..last.saturating_add(1).min(size);
        self.pledges.iter().map(move |runs| runs.iter().flat_map(ranks).collect())
    }

    /// As many of the `living` as have reported and can all reach each other.
    pub(super) fn select(&self, living: &[usize]) -> Survivors {
        let reports: BTreeMap<usize, &Report> =
            living.iter().filter_map(|&rank| Some((rank, self.reports.get(&rank)?))).collect();
        // Of a pair's two reports the later one counts. The earlier one may be from a time when the
        // other rank was still stopped.
        let cut = reports.iter().flat_map(|(&rank, report)| {
            let unreached = report.unreached.iter().flat_map(|&(first, last)| {
                reports.range(first..).take_while(move |(other, _)| **other <= last)
            });
            unreached
                .filter(|(_, theirs)| theirs.place < report.place)
                .map(move |(&other, _)| (rank, other))
        });
        let dropped = ranks_to_drop(cut);
        let kept = reports.iter().filter(|(rank, _)| !dropped.contains(rank));
        kept.map(|(&rank, report)| (rank, report.progress)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(reports: &[(usize, &[usize])]) -> Vec<usize> {
        let entry = |&(rank, unreached): &(usize, &[usize])| {
            encode(&Entry::checked(rank, Progress::default(), &[], unreached.to_vec()))
        };
        let bytes: Vec<u8> = reports.iter().flat_map(entry).collect();
        Roll::parse(&bytes).select(&[0, 1, 2]).into_keys().collect()
    }

    #[test]
    fn the_later_report_decides_whether_a_link_is_cut() {
        assert_eq!(selected(&[(0, &[2]), (1, &[2]), (2, &[])]), [0, 1, 2]);
        assert_eq!(selected(&[(1, &[]), (2, &[]), (0, &[1, 2])]), [1, 2]);
    }
}
