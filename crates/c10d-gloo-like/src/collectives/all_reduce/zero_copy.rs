//! Each rank folds one slice straight from all ranks' shared buffers, and writes it into them.

use c10d_core::failure::Fault;

use super::{AllReduce, Args};
use crate::collectives::cost::Cost;
use crate::collectives::elementwise::Elementwise;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<AllReduce>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    Elementwise::AllReduce(args.reducer).run(board, mover, &mut args.data)
}
