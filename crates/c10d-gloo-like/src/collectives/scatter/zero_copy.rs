//! Each rank copies its block straight from the root's shared input.

use c10d_core::failure::Fault;

use super::{Args, Scatter};
use crate::collectives::cost::Cost;
use crate::collectives::loans::{Loan, addresses};
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<Scatter> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<Scatter>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    let &mut Args { input, ref mut output, blocks, root } = args;
    let seat = board.seat();
    // Nobody reads the other ranks' outputs. They lend them because a rank that lends nothing could
    // not tell whether to expect a loan from the root.
    let lent = addresses(if seat == root { input } else { &**output });
    board.lend(&Loan::to_others(lent), &mut |_, loans| {
        let block = blocks.of(seat);
        mover.deliver(output, if seat == root { &input[block] } else { loans.read(root, block) });
        Ok(())
    })
}
