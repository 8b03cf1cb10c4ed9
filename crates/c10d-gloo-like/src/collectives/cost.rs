//! What an algorithm says it costs. The `simulation` checks the claim.

use c10d_core::ranks::distances;

/// A call that fits one window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) ranks: usize,
    pub(super) hosts: usize,
    /// The length of the full buffer.
    pub(super) bytes: usize,
}

impl Shape {
    /// ⌈log₂ P⌉.
    pub(super) fn log(self) -> usize {
        distances(self.ranks).count()
    }

    /// N(P − 1)/P: the blocks of all ranks but one.
    pub(super) fn share(self) -> usize {
        self.bytes / self.ranks * (self.ranks - 1)
    }
}

/// The work of the busiest rank. It is exact if P is a power of two, and otherwise a bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cost {
    /// The longest chain of exchanges and board steps.
    pub(super) steps: usize,
    /// Bytes in messages, in the busier direction.
    pub(super) bytes: usize,
}

impl Cost {
    /// A bound for small buffers: up to four steps at the board, around a logarithmic algorithm
    /// among the leaders.
    pub(super) fn hierarchical(shape: Shape) -> Self {
        let log = distances(shape.hosts).count();
        Self { steps: 4 + log, bytes: shape.bytes * log }
    }
}
