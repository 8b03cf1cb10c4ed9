//! Each rank folds its block straight from all ranks' shared inputs.

use c10d_core::failure::Fault;
use c10d_kernels::Source::Bytes;

use super::{Args, ReduceScatter};
use crate::collectives::cost::Cost;
use crate::collectives::loans::Loan;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<ReduceScatter>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    let Args { others, own, reducer } = args;
    let seat = board.seat();
    board.lend(&Loan::to_others(others.addresses()), &mut |board, loans| {
        let (output, input) = own.parts();
        let lent_by = |other| Bytes(loans.read(other, others.blocks.of(seat)));
        let source = |other| if other == seat { input } else { lent_by(other) };
        mover.fold(reducer, output, None, (0..board.seats()).map(source));
        Ok(())
    })
}
