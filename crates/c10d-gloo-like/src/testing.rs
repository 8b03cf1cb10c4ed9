//! What the tests and the fuzzer need to know of the inside.

use std::collections::BTreeSet;

use crate::collectives::{Choices, Sizes};
use crate::{messaging, shm};

/// The buffer sizes at which a group of `ranks` changes algorithm or starts another chunk.
pub fn edges(ranks: usize) -> Vec<usize> {
    let (sizes, capacity) = (Sizes::for_group(ranks), shm::capacity(ranks));
    let per_rank = [
        capacity / ranks / 64 * 64,
        capacity,
        sizes.piece(ranks),
        sizes.segment,
        messaging::frame::CHUNK,
    ]
    .map(|len| len * ranks);
    let whole =
        [16 << 10, 64 << 10, capacity, sizes.segment, messaging::frame::CHUNK, sizes.window];
    Choices::thresholds(ranks)
        .chain(per_rank)
        .chain(whole)
        .filter(|&edge| edge > 0)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

/// Feeds arbitrary bytes to a link's receiving side, for fuzzing.
pub fn parse_frames(bytes: &[u8]) {
    messaging::feed(bytes);
}
