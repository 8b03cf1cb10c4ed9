//! Reduce.

mod chain;
mod direct;
pub(super) mod hierarchical;
pub(super) mod one_shot;
mod tree;
pub(super) mod two_shot;
mod zero_copy;

use c10d_kernels::Reducer;

use super::buffers::InOut;
use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, KIB, Kind, above, few_ranks};

pub(super) struct Reduce;

pub(super) struct Args<'a> {
    /// It has an output only on the root.
    pub(super) data: InOut<'a>,
    pub(super) reducer: Reducer,
    pub(super) root: usize,
    /// Whether the ranks must be folded in their order.
    pub(super) ordered: bool,
}

impl Table for Reduce {
    const KIND: Kind = Kind::Reduce;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (zero_copy::ALGORITHM,    |case| above(256 * KIB, case)),
        (one_shot::ALGORITHM,     |case| if case.ranks <= 3 { ALWAYS } else { Some(32 * KIB / case.ranks) }),
        (two_shot::ALGORITHM,     |_| ALWAYS),
        (hierarchical::ALGORITHM, |_| ALWAYS),
        (direct::ALGORITHM,       few_ranks),
        (tree::ALGORITHM,         |case| Some(case.ranks * 192 * KIB)),
        (chain::ALGORITHM,        |_| ALWAYS),
    ];

    type Args<'a> = Args<'a>;

    #[inline(always)]
    fn case(args: &Args<'_>, ranks: usize) -> Case {
        Case::new(ranks, args.data.len())
    }
}
