//! All-to-all.
//!
//! There is no hierarchical algorithm: each byte has one destination, so a leader would only add hops.

mod bruck;
mod pairwise;
mod shared;
mod zero_copy;

use super::blocks::Blocks;
use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, FEW, KIB, Kind, above};

pub(super) struct AllToAll;

pub(super) struct Args<'a> {
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
    pub(super) send: Blocks<'a>,
    pub(super) recv: Blocks<'a>,
    /// Whether the blocks may differ in length, so that no rank knows the others' counts.
    pub(super) uneven: bool,
}

impl Table for AllToAll {
    const KIND: Kind = Kind::AllToAll;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (zero_copy::ALGORITHM, |case| above(64 * KIB, case)),
        (shared::ALGORITHM,    |_| ALWAYS),
        (bruck::ALGORITHM,     |case| (case.ranks > FEW).then_some(case.ranks * KIB)),
        (pairwise::ALGORITHM,  |_| ALWAYS),
    ];

    const BUFFERS: usize = 2;

    type Args<'a> = Args<'a>;

    #[inline(always)]
    fn case(args: &Args<'_>, ranks: usize) -> Case {
        Case::new(ranks, if args.uneven { 0 } else { args.input.len() })
    }

    fn rows(args: &Args<'_>) -> &'static [Row<Self>] {
        if args.uneven { UNEVEN_ROWS } else { Self::ROWS }
    }
}

/// The ranks' buffers differ in length here, so no row may have a limit.
const UNEVEN_ROWS: &[Row<AllToAll>] = &[
    (zero_copy::ALGORITHM, |_| ALWAYS),
    (shared::ALGORITHM, |_| ALWAYS),
    (pairwise::ALGORITHM, |_| ALWAYS),
];
