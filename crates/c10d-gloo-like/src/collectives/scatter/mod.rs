//! Scatter. It moves N(P − 1)/P bytes out of the root, and only there is `input` used.
//!
//! There is no hierarchical algorithm: each byte has one destination, so a leader would only add hops.

mod direct;
mod shared;
mod tree;
mod zero_copy;

use super::blocks::Blocks;
use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, FEW, KIB, Kind, above};

pub(super) struct Scatter;

pub(super) struct Args<'a> {
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
    pub(super) blocks: Blocks<'a>,
    pub(super) root: usize,
}

impl Table for Scatter {
    const KIND: Kind = Kind::Scatter;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (zero_copy::ALGORITHM, |case| above(64 * KIB, case)),
        (shared::ALGORITHM,    |_| ALWAYS),
        (tree::ALGORITHM,      |case| (case.ranks > FEW).then_some(case.ranks * 4 * KIB)),
        (direct::ALGORITHM,    |_| ALWAYS),
    ];

    type Args<'a> = Args<'a>;

    #[inline(always)]
    fn case(args: &Args<'_>, ranks: usize) -> Case {
        Case::new(ranks, args.blocks.total())
    }
}
