//! The two-shot reduce with no root, so that every rank gets the result.

use super::AllReduce;
use crate::collectives::cost::Cost;
use crate::collectives::reduce;
use crate::collectives::table::{Algorithm, Run};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "two_shot",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<AllReduce>::Board(|board, mover, args| {
        reduce::two_shot::run(board, mover, args.data, args.reducer, None)
    }),
};
