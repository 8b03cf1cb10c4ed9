//! Reduce-scatter. Every algorithm over messages moves N(P − 1)/P bytes, and all write only to this
//! rank's block.

pub(super) mod bruck;
mod direct;
mod hierarchical;
pub(super) mod ring;
mod shared;
mod zero_copy;

use c10d_kernels::Reducer;

use super::buffers::{InOut, Others};
use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, KIB, Kind, above, few_ranks};

pub(super) struct ReduceScatter;

pub(super) struct Args<'a> {
    pub(super) others: Others<'a>,
    /// This rank's block of the input, and the output.
    pub(super) own: InOut<'a>,
    pub(super) reducer: Reducer,
}

impl Table for ReduceScatter {
    const KIND: Kind = Kind::ReduceScatter;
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
        Case::new(ranks, args.others.blocks.total())
    }
}
