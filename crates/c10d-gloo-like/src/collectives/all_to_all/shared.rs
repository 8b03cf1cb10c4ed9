//! Each rank publishes a cell for every other, and copies out the cells that are meant for it. With
//! uneven blocks, the ranks first publish their counts in a separate step.

use super::{AllToAll, Args};
use crate::collectives::blocks::{Blocks, windows};
use crate::collectives::cells::{Cells, other_seats, publish_cells, publish_words, word};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover, Outcome};
use c10d_core::failure::Fault;

pub(super) const ALGORITHM: Algorithm<AllToAll> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<AllToAll>::Board(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: Args<'_>) -> Outcome {
    let Args { input, output, send, recv, uneven } = args;
    let seat = board.seat();
    let seats = board.seats();
    let longest = if uneven { compare_counts(board, send, recv)? } else { send.longest() };
    let cells = Cells::new(board, longest);
    mover.deliver(&mut output[recv.of(seat)], &input[send.of(seat)]);
    for window in windows(longest, cells.len) {
        publish_cells(board, mover, cells, |other| &input[send.piece(other, &window)])?;
        let (_, inboxes) = board.boxes();
        for other in other_seats(seat, seats) {
            let piece = recv.piece(other, &window);
            let cell = cells.at(other, seat, piece.len());
            mover.deliver(&mut output[piece], &inboxes.of(other)[cell]);
        }
    }
    Ok(())
}

/// Checks that each rank sends what this one expects, and returns the longest block of any rank.
fn compare_counts(
    board: &mut dyn Board,
    send: Blocks<'_>,
    recv: Blocks<'_>,
) -> Result<usize, Fault> {
    let seat = board.seat();
    let seats = board.seats();
    // A word for the length of each block, and one for the longest.
    let len = |index| if index < seats { send.of(index).len() } else { send.longest() };
    publish_words(board, (0..seats + 1).map(len))?;

    let mut longest = 0;
    for other in 0..seats {
        let [sent, claimed] = [seat, seats].map(|index| word(board, other, index));
        let expected = recv.of(other).len();
        if sent != expected {
            return Err(board.length_mismatch(other, sent, expected));
        }
        // A false claim does no harm: it only sets the number of steps, and the peer must take part
        // in each of them.
        longest = longest.max(claimed.min(isize::MAX as usize));
    }
    Ok(longest)
}
