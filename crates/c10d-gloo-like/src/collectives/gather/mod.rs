//! Gather. It moves N(P − 1)/P bytes into the root, and only there is `output` used.
//!
//! There is no hierarchical algorithm: each byte has one destination, so a leader would only add hops.

mod direct;
pub(super) mod shared;
mod tree;
mod zero_copy;

use super::blocks::Blocks;
use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, FEW, KIB, Kind, above};

pub(super) struct Gather;

pub(super) struct Args<'a> {
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
    pub(super) blocks: Blocks<'a>,
    pub(super) root: usize,
}

impl Table for Gather {
    const KIND: Kind = Kind::Gather;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (zero_copy::ALGORITHM, |case| above(16 * KIB, case)),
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
