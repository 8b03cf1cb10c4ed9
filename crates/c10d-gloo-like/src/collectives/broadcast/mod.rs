//! Broadcast.

mod chain;
mod direct;
pub(super) mod hierarchical;
mod shared;
mod tree;
mod zero_copy;

use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, KIB, Kind, above, few_ranks};

pub(super) struct Broadcast;

pub(super) struct Args<'a> {
    pub(super) buffer: &'a mut [u8],
    pub(super) root: usize,
}

impl Table for Broadcast {
    const KIND: Kind = Kind::Broadcast;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (zero_copy::ALGORITHM,    |case| above(256 * KIB, case)),
        (shared::ALGORITHM,       |_| ALWAYS),
        (hierarchical::ALGORITHM, |_| ALWAYS),
        (direct::ALGORITHM,       few_ranks),
        (tree::ALGORITHM,         |case| Some(case.ranks * 192 * KIB)),
        (chain::ALGORITHM,        |_| ALWAYS),
    ];

    type Args<'a> = Args<'a>;

    #[inline(always)]
    fn case(args: &Args<'_>, ranks: usize) -> Case {
        Case::new(ranks, args.buffer.len())
    }
}
