//! One step at the board, with nothing in it.

use super::Barrier;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};

pub(super) const ALGORITHM: Algorithm<Barrier> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<Barrier>::Board(|board, _, ()| board.step()),
};
