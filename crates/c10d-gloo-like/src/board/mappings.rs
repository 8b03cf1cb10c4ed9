//! The `SharedBuffer`s that have been offered at a board, as this process maps them.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use c10d_sys::pages::page_size;
use shm_transport::raw::Segment;

/// A seat, and its id for a buffer.
pub(super) type Key = (usize, u64);

#[derive(Debug)]
pub(super) enum Mapping {
    /// This rank's own buffer, which all the others have mapped.
    Own,
    Mapped(Segment),
    /// Some rank could not map it.
    Refused,
}

/// All ranks learn of a buffer in the same call, and agree on whether it is refused. So each can tell
/// by itself whether an offer needs any rank to map anything.
#[derive(Debug, Default)]
pub(super) struct Mappings {
    known: BTreeMap<Key, Mapping>,
    /// How often a call has had buffers refused.
    refusals: usize,
}

/// Whether its owner still has the buffer. See [`Region`](c10d_sys::pages::Region).
fn is_alive(segment: &Segment) -> bool {
    let mark = segment.at(segment.len().saturating_sub(page_size()), 1);
    // SAFETY: `at` checks the bounds, and no process writes to this byte once it has offered it.
    unsafe { mark.read_volatile() != 0 }
}

impl Mappings {
    pub(super) fn get(&self, key: Key) -> Option<&Mapping> {
        self.known.get(&key)
    }

    /// Whether so many calls had their buffers refused that the board should stage all from now on.
    pub(super) fn are_hopeless(&self) -> bool {
        self.refusals >= 8
    }

    pub(super) fn refuse(&mut self, keys: impl Iterator<Item = Key>) {
        self.refusals += 1;
        self.add(keys.map(|key| (key, Mapping::Refused)));
    }

    /// Adds buffers, and forgets those that have been freed. Nobody offers those again, so ranks need
    /// not agree on when they go.
    pub(super) fn add(&mut self, new: impl Iterator<Item = (Key, Mapping)>) {
        self.known.retain(|&(_, id), mapping| match mapping {
            Mapping::Own => c10d_sys::pages::with_id(id).is_some(),
            Mapping::Mapped(segment) => is_alive(segment),
            Mapping::Refused => true,
        });
        self.known.extend(new);
    }

    /// The addresses here of `len` bytes at an `offset` in another seat's buffer.
    pub(super) fn addresses(&self, key: Key, offset: usize, len: usize) -> Range<usize> {
        let Some(Mapping::Mapped(segment)) = self.get(key) else { return 0..0 };
        let start = segment.at(offset, len).expose_provenance();
        start..start + len
    }
}
