//! Barrier.

pub(crate) mod dissemination;
mod hierarchical;
mod shared;

use super::table::{Row, Table};
use crate::select::{ALWAYS, Case, Kind};

pub(super) struct Barrier;

impl Table for Barrier {
    const KIND: Kind = Kind::Barrier;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (shared::ALGORITHM,        |_| ALWAYS),
        (hierarchical::ALGORITHM,  |_| ALWAYS),
        (dissemination::ALGORITHM, |_| ALWAYS),
    ];

    type Args<'a> = ();

    #[inline(always)]
    fn case(_: &(), ranks: usize) -> Case {
        Case::new(ranks, 0)
    }
}
