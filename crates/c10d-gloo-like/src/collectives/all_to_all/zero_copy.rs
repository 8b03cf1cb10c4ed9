//! Each rank copies the blocks that are meant for it straight from the others' shared inputs. With
//! uneven blocks, one more step tells it where they lie.

use c10d_core::failure::Fault;

use super::{AllToAll, Args};
use crate::collectives::blocks::{Blocks, Offsets, offsets};
use crate::collectives::cells::{other_seats, publish_words, word};
use crate::collectives::cost::Cost;
use crate::collectives::loans::{Loan, addresses};
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover};

pub(super) const ALGORITHM: Algorithm<AllToAll> = Algorithm {
    name: "zero_copy",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<AllToAll>::Lending(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: &mut Args<'_>) -> Result<bool, Fault> {
    let &mut Args { input, ref mut output, send, recv, uneven } = args;
    let seat = board.seat();
    board.lend(&Loan::to_others(addresses(input)), &mut |board, loans| {
        let starts = if uneven { Some(find_blocks(board, send, recv)?) } else { None };
        mover.deliver(&mut output[recv.of(seat)], &input[send.of(seat)]);
        for other in other_seats(seat, board.seats()) {
            let start = starts.as_ref().map_or(send.of(seat).start, |starts| starts[other]);
            let block = &mut output[recv.of(other)];
            mover.deliver(block, loans.read(other, start..start + block.len()));
        }
        Ok(())
    })
}

/// Checks that each rank sends what this one expects, and returns where that starts in its input.
fn find_blocks(
    board: &mut dyn Board,
    send: Blocks<'_>,
    recv: Blocks<'_>,
) -> Result<Offsets, Fault> {
    let (seat, seats) = (board.seat(), board.seats());
    publish_words(board, offsets((0..seats).map(|other| send.of(other).len())).into_iter())?;
    let start = |other| {
        let [start, end] = [seat, seat + 1].map(|index| word(board, other, index));
        match (end.wrapping_sub(start), recv.of(other).len()) {
            (sent, expected) if sent == expected => Ok(start),
            (sent, expected) => Err(board.length_mismatch(other, sent, expected)),
        }
    };
    (0..seats).map(start).collect()
}
