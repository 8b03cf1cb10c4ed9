//! Choosing as many ranks as possible that can all reach each other.

use std::collections::{BTreeMap, BTreeSet};

/// Up to this many ranks with a cut link, every choice is tried.
const EXHAUSTIVE_LIMIT: usize = 16;

/// For each rank that has a cut link, the ranks at the other ends.
type Cuts = BTreeMap<usize, BTreeSet<usize>>;

/// The ranks to drop so that none of the `cut` links is left. Lower ranks are kept for preference.
pub(super) fn ranks_to_drop(cut: impl IntoIterator<Item = (usize, usize)>) -> BTreeSet<usize> {
    let mut cuts = Cuts::new();
    for (a, b) in cut {
        cuts.entry(a).or_default().insert(b);
        cuts.entry(b).or_default().insert(a);
    }
    // Finding the fewest takes exponential time. Dropping the rank with the most cuts finds them
    // too where the job has split into sides, or where single ranks are cut off.
    let mut dropped = BTreeSet::new();
    while cuts.len() > EXHAUSTIVE_LIMIT
        && let Some((&worst, _)) = cuts.iter().max_by_key(|(_, others)| others.len())
    {
        cuts.remove(&worst);
        cuts.retain(|_, others| !(others.remove(&worst) && others.is_empty()));
        dropped.insert(worst);
    }
    dropped.extend(fewest_to_drop(&cuts));
    dropped
}

fn fewest_to_drop(cuts: &Cuts) -> Vec<usize> {
    // A set of ranks is a mask, in which lower ranks have higher bits.
    let bits: BTreeMap<usize, u32> =
        cuts.keys().rev().zip(0..).map(|(&rank, bit)| (rank, 1 << bit)).collect();
    let masks: Vec<(u32, u32)> = cuts
        .iter()
        .map(|(rank, others)| (bits[rank], others.iter().map(|other| bits[other]).sum()))
        .collect();
    let is_whole =
        |kept: &u32| masks.iter().all(|(rank, others)| kept & rank == 0 || kept & others == 0);
    let kept =
        (0..1 << cuts.len()).filter(is_whole).max_by_key(|kept| kept.count_ones()).unwrap_or(0);
    bits.into_iter().filter(|(_, bit)| kept & bit == 0).map(|(rank, _)| rank).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dropped(cut: impl IntoIterator<Item = (usize, usize)>) -> Vec<usize> {
        Vec::from_iter(ranks_to_drop(cut))
    }

    #[test]
    fn one_cut_link_costs_its_higher_end() {
        assert!(dropped([]).is_empty());
        assert_eq!(dropped([(3, 1)]), [3]);
    }

    #[test]
    fn the_rank_with_the_most_cuts_stays_if_that_keeps_more() {
        assert_eq!(dropped([(0, 1), (0, 2), (0, 3), (1, 4), (2, 5), (3, 6)]), [1, 2, 3]);
    }

    #[test]
    fn of_a_split_job_the_largest_side_stays_or_else_the_lowest() {
        let split = |side: fn(usize) -> usize| {
            let pairs = (0..100).flat_map(|a| (0..a).map(move |b| (a, b)));
            dropped(pairs.filter(|&(a, b)| side(a) != side(b)))
        };
        assert_eq!(split(|rank| rank / 50), Vec::from_iter(50..100));
        assert_eq!(split(|rank| usize::from(rank < 49)), Vec::from_iter(0..49));
        let thirds = split(|rank| [0, 1, 2, 2][rank / 25]);
        assert_eq!(thirds, Vec::from_iter(0..50));
    }
}
