//! The collectives. Each is written once, against [`Network`] or [`Board`], and works on bytes.
//!
//! Costs in the docs are for the busiest rank, with P ranks and N bytes in the full buffer, per
//! window of scratch memory. `simulation` checks them. Every algorithm exchanges something even for
//! an empty buffer, because that is what carries the call's stamp.

mod all_gather;
mod all_reduce;
mod all_to_all;
mod barrier;
mod blocks;
mod broadcast;
mod buffers;
mod dispatch;
mod gather;
mod hierarchical;
mod phases;
mod reduce;
mod reduce_scatter;
mod scatter;
mod select;
mod shared;
#[cfg(test)]
mod simulation;
mod widened;

use c10d_core::failure::Fault;

pub(crate) use self::all_gather::bruck as all_gather_bruck;
pub(crate) use self::barrier::dissemination;
pub(crate) use self::blocks::Blocks;
pub(crate) use self::buffers::{InOut, Sizes};
pub(crate) use self::dispatch::Runner;
pub(crate) use self::hierarchical::Hosts;
pub use self::select::Choices;

pub(crate) type Outcome = Result<(), Fault>;

/// Messages between the ranks of a group, in order for each pair.
pub(crate) trait Network {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;

    /// One step: runs all transfers at once, and returns when they are complete.
    fn exchange(&mut self, sends: &[(usize, &[u8])], recvs: &mut [(usize, &mut [u8])]) -> Outcome;

    fn send(&mut self, to: usize, bytes: &[u8]) -> Outcome {
        self.exchange(&[(to, bytes)], &mut [])
    }

    fn recv(&mut self, from: usize, bytes: &mut [u8]) -> Outcome {
        self.exchange(&[], &mut [(from, bytes)])
    }

    /// The rank `distance` after this one, round the group.
    fn ahead(&self, distance: usize) -> usize {
        (self.rank() + distance) % self.size()
    }

    /// The rank `distance` before this one, which is at most the group's size.
    fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size() - distance)
    }
}

/// Memory that the ranks of one host share. Their seats at it are in rank order.
pub(crate) trait Board {
    fn seat(&self) -> usize;
    fn seats(&self) -> usize;

    /// The most bytes that a rank can publish in one step.
    fn capacity(&self) -> usize;

    /// The first `len` bytes of what this rank will publish next.
    fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault>;

    /// Publishes the outbox, and waits until every rank has.
    fn step(&mut self) -> Outcome;

    /// The next outbox, and what each seat published in the last step.
    fn boxes<'a>(&'a mut self) -> (&'a mut [u8], impl Fn(usize) -> &'a [u8]);

    /// The fault for a seat that `sent` another number of bytes than this rank `expected`.
    fn length_mismatch(&self, seat: usize, sent: usize, expected: usize) -> Fault;
}

/// 1, 2, 4 and so on, below `size`.
fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit)
}

/// A binomial tree. Positions count from the root, so each subtree is a run of positions.
#[derive(Clone, Copy)]
struct Tree {
    root: usize,
    size: usize,
    position: usize,
}

impl Tree {
    fn new(network: &dyn Network, root: usize) -> Self {
        Self { root, size: network.size(), position: network.behind(root) }
    }

    fn rank_at(&self, position: usize) -> usize {
        (self.root + position) % self.size
    }

    fn parent(&self) -> Option<usize> {
        (self.position > 0).then(|| self.rank_at(self.position & (self.position - 1)))
    }

    /// The positions under `position`, itself included.
    fn subtree(&self, position: usize) -> std::ops::Range<usize> {
        position..if position == 0 {
            self.size
        } else {
            self.size.min(position + (1 << position.trailing_zeros()))
        }
    }

    /// The children's positions, smallest subtree first.
    fn children(self) -> impl DoubleEndedIterator<Item = usize> {
        distances(self.subtree(self.position).len()).map(move |distance| self.position + distance)
    }
}
