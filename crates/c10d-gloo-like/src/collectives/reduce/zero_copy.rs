//! Each rank folds one slice straight from all ranks' shared buffers into the root's.

use c10d_core::failure::Fault;

use super::{Args, Reduce};
use crate::collectives::cost::Cost;
use crate::collectives::elementwise::Elementwise;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<Reduce>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    Elementwise::Reduce(args.reducer, args.root).run(board, mover, &mut args.data)
}
