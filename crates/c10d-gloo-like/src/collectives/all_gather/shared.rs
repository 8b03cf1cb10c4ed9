//! A gather at the board in which every rank copies the blocks out.

use super::AllGather;
use crate::collectives::cost::Cost;
use crate::collectives::gather;
use crate::collectives::table::{Algorithm, Run};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<AllGather>::Board(|board, mover, args| {
        gather::shared::run(board, mover, args.data, args.blocks, None)
    }),
};
