//! All-gather. Every algorithm over messages moves N(P − 1)/P bytes.

pub(crate) mod bruck;
pub(super) mod direct;
mod hierarchical;
pub(super) mod ring;
mod shared;
mod zero_copy;

use super::blocks::Blocks;
use super::buffers::InOut;
use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, KIB, Kind, above, few_ranks};

pub(super) struct AllGather;

pub(super) struct Args<'a> {
    /// In place, this rank's input is its block of the buffer.
    pub(super) data: InOut<'a>,
    pub(super) blocks: Blocks<'a>,
}

impl Table for AllGather {
    const KIND: Kind = Kind::AllGather;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (zero_copy::ALGORITHM,    |case| above(64 * KIB, case)),
        (shared::ALGORITHM,       |_| ALWAYS),
        (hierarchical::ALGORITHM, |_| ALWAYS),
        (direct::ALGORITHM,       few_ranks),
        (bruck::ALGORITHM,        |case| Some(case.ranks * 512 * KIB)),
        (ring::ALGORITHM,         |_| ALWAYS),
    ];

    type Args<'a> = Args<'a>;

    #[inline(always)]
    fn case(args: &Args<'_>, ranks: usize) -> Case {
        Case::new(ranks, args.blocks.total())
    }
}

impl<'a> Args<'a> {
    /// Copies the input to the block of this rank, `rank`, and returns the output and its blocks.
    fn into_output(self, rank: usize) -> (&'a mut [u8], Blocks<'a>) {
        (self.data.into_output(self.blocks.of(rank)), self.blocks)
    }
}
