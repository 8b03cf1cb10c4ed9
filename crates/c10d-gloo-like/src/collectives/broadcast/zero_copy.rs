//! Each rank, the root too, copies one slice of the root's shared buffer into all the others'.

use c10d_core::failure::Fault;

use super::{Args, Broadcast};
use crate::collectives::buffers::InOut;
use crate::collectives::cost::Cost;
use crate::collectives::elementwise::Elementwise;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<Broadcast>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    let mut data = InOut::InPlace(args.buffer).keep_output_if(board.seat() != args.root);
    Elementwise::Broadcast(args.root).run(board, mover, &mut data)
}
