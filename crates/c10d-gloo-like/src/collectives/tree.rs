//! The shape that the tree algorithms share.

use std::ops::Range;

use c10d_core::ranks::distances;

use super::Lane;

/// A binomial tree. Positions count from the root, so each subtree is a run of positions.
#[derive(Clone, Copy)]
pub(super) struct Tree {
    root: usize,
    pub(super) size: usize,
    pub(super) position: usize,
}

impl Tree {
    pub(super) fn new(lane: Lane<'_>, root: usize) -> Self {
        Self { root, size: lane.size(), position: lane.behind(root) }
    }

    pub(super) fn rank_at(&self, position: usize) -> usize {
        (self.root + position) % self.size
    }

    pub(super) fn parent(&self) -> Option<usize> {
        (self.position > 0).then(|| self.rank_at(self.position & (self.position - 1)))
    }

    /// The positions under `position`, itself included.
    pub(super) fn subtree(&self, position: usize) -> Range<usize> {
        if position == 0 {
            return 0..self.size;
        }
        position..self.size.min(position + (1 << position.trailing_zeros()))
    }

    /// The children's positions, smallest subtree first.
    pub(super) fn children(self) -> impl DoubleEndedIterator<Item = usize> {
        distances(self.subtree(self.position).len()).map(move |distance| self.position + distance)
    }
}
