//! What the tests and the fuzzer need to know of the inside.

use std::collections::{BTreeMap, BTreeSet};

use crate::collectives::{Sizes, candidates, capacity};
use crate::messaging;
use crate::select::{Case, Choices, Kind};

/// Values of `C10D_ALGORITHM` that between them force every algorithm of every collective.
pub fn force_each_algorithm() -> Vec<String> {
    let mut lists = BTreeMap::<&str, Vec<String>>::new();
    for kind in Kind::ALL {
        for candidate in candidates(kind) {
            let item = format!("{}={}", kind.name(), candidate.name);
            lists.entry(candidate.name).or_default().push(item);
        }
    }
    lists.values().map(|items| items.join(",")).collect()
}

/// The buffer sizes at which a group of `ranks` on `hosts` changes algorithm or starts another chunk.
pub fn edges(ranks: usize, hosts: usize) -> Vec<usize> {
    let sizes = if hosts == 1 { Sizes::on_one_host(ranks) } else { Sizes::across_hosts(ranks) };
    let capacity = capacity(ranks, 1);
    let per_rank = [
        capacity / ranks / 64 * 64,
        capacity,
        sizes.piece(ranks),
        sizes.segment,
        messaging::frame::CHUNK,
    ]
    .map(|len| len * ranks);
    let whole = [
        16 << 10,
        64 << 10,
        capacity,
        sizes.least_block,
        sizes.segment,
        messaging::frame::CHUNK,
        sizes.window,
    ];
    let limits = Kind::ALL
        .into_iter()
        .flat_map(candidates)
        .filter_map(|candidate| (candidate.limit)(&Case::new(ranks, 0)));
    let all = limits.chain(per_rank).chain(whole);
    let edges: BTreeSet<_> = all.filter(|&edge| edge > 0 && edge < usize::MAX).collect();
    edges.into_iter().collect()
}

/// Feeds arbitrary bytes to a link's receiving side, for fuzzing.
pub fn parse_frames(bytes: &[u8]) {
    messaging::feed(bytes);
}

/// Takes arbitrary text for `C10D_ALGORITHM`, for fuzzing.
pub fn parse_algorithms(text: &str) {
    let _ = Choices::parse(text, false, 1, candidates);
}
