//! Each rank copies the others' blocks straight from their shared inputs.

use c10d_core::failure::Fault;

use super::{AllGather, Args};
use crate::collectives::buffers::InOut;
use crate::collectives::cells::other_seats;
use crate::collectives::cost::Cost;
use crate::collectives::loans::{Loan, addresses};
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<AllGather>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    let Args { data, blocks } = args;
    let seat = board.seat();
    let own = match data {
        InOut::InPlace(buffer) => &buffer[blocks.of(seat)],
        _ => data.input(),
    };
    board.lend(&Loan::to_others(addresses(own)), &mut |board, loans| {
        if let InOut::Apart(input, output) = data {
            mover.deliver(&mut output[blocks.of(seat)], input);
        }
        for other in other_seats(seat, board.seats()) {
            let block = &mut data.output()[blocks.of(other)];
            mover.deliver(block, loans.read(other, 0..block.len()));
        }
        Ok(())
    })
}
