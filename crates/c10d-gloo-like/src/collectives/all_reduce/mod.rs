//! All-reduce.

mod bruck;
mod direct;
mod doubling;
mod hierarchical;
mod one_shot;
mod ring;
mod two_shot;
mod zero_copy;

use c10d_kernels::Reducer;

use super::buffers::InOut;
use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, KIB, Kind, above, few_ranks};

pub(super) struct AllReduce;

pub(super) struct Args<'a> {
    pub(super) data: InOut<'a>,
    pub(super) reducer: Reducer,
}

impl Table for AllReduce {
    const KIND: Kind = Kind::AllReduce;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (zero_copy::ALGORITHM,    |case| above(16 * KIB, case)),
        (one_shot::ALGORITHM,     |case| Some(32 * KIB / case.ranks)),
        (two_shot::ALGORITHM,     |_| ALWAYS),
        (hierarchical::ALGORITHM, |_| ALWAYS),
        (doubling::ALGORITHM,     doubling::limit),
        (direct::ALGORITHM,       few_ranks),
        (bruck::ALGORITHM,        |case| Some(case.ranks * 512 * KIB)),
        (ring::ALGORITHM,         |_| ALWAYS),
    ];

    type Args<'a> = Args<'a>;

    #[inline(always)]
    fn case(args: &Args<'_>, ranks: usize) -> Case {
        Case::new(ranks, args.data.len())
    }
}
