//! Folding ranks of which the same can be said.

use std::collections::BTreeMap;

/// Each distinct text with the ranks that have it, which must come in ascending order. The rarest text is
/// first.
pub(crate) fn tally(texts: impl Iterator<Item = (usize, String)>) -> Vec<(Vec<usize>, String)> {
    let mut by_text = BTreeMap::<String, Vec<usize>>::new();
    for (rank, text) in texts {
        let ranks = by_text.entry(text).or_default();
        if ranks.last() != Some(&rank) {
            ranks.push(rank);
        }
    }
    let mut lines = Vec::from_iter(by_text.into_iter().map(|(text, ranks)| (ranks, text)));
    lines.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    lines
}
