//! The tree down which the ranks of a large job pass the roster.
//!
//! The store is its root, and serves the first `FAN_OUT` ranks. Rank 0 serves the next as many,
//! then rank 1, and so on.

use std::ops::Range;
use std::sync::Arc;

const FAN_OUT: usize = 32;

/// How a rank reaches the one above it.
pub trait Relay {
    /// What the ranks below need to reach this one.
    fn address(&self) -> Vec<u8>;

    /// Fetches a generation's list from rank `parent`, which has that `address`.
    fn fetch(&self, generation: u128, parent: usize, address: &[u8]) -> Option<Arc<[u8]>>;
}

pub(crate) fn parent(rank: usize) -> Option<usize> {
    (rank / FAN_OUT).checked_sub(1)
}

/// The ranks that have others below them.
pub(crate) fn parents(world_size: usize) -> Range<usize> {
    0..world_size.saturating_sub(1) / FAN_OUT
}
