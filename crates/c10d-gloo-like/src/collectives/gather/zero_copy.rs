//! Each rank copies its block straight into the root's shared output. The root fetches what falls
//! outside that buffer's whole pages.

use c10d_core::failure::Fault;

use super::{Args, Gather};
use crate::collectives::buffers::InOut;
use crate::collectives::cells::other_seats;
use crate::collectives::cost::Cost;
use crate::collectives::loans::Loan;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<Gather> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<Gather>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    let &mut Args { input, ref mut output, blocks, root } = args;
    let seat = board.seat();
    let mut data = InOut::Apart(input, output).keep_output_if(seat == root);
    board.lend(&Loan::of(&mut data), &mut |board, loans| {
        let writable = loans.writable(root);
        // Copies the part of a seat's block that lies between two offsets of the output.
        let mut copy = |from: usize, start: usize, end: usize| {
            let block = blocks.of(from);
            let [start, end] = [start, end].map(|at| at.clamp(block.start, block.end));
            loans.copy(mover, (from, start - block.start..end - block.start), (root, start));
        };
        if seat == root {
            copy(seat, 0, usize::MAX);
            for other in other_seats(seat, board.seats()) {
                copy(other, 0, writable.start);
                copy(other, writable.end, usize::MAX);
            }
        } else {
            copy(seat, writable.start, writable.end);
        }
        Ok(())
    })
}
