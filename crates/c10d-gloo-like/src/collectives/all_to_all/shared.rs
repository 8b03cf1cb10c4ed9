//! Each rank publishes a cell for every other, and copies out the cells that are meant for it. With
//! uneven blocks, the ranks first publish their counts in a separate step.

use c10d_core::failure::Fault;
use c10d_kernels::copy;

use super::{AllToAll, Args};
use crate::collectives::blocks::{Blocks, windows};
use crate::collectives::cells::{Cells, other_seats, publish_cells};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Outcome};

pub(super) const ALGORITHM: Algorithm<AllToAll> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<AllToAll>::Board(run),
};

fn run(board: &mut dyn Board, args: Args<'_>) -> Outcome {
    let Args { input, output, send, recv, uneven } = args;
    let seat = board.seat();
    let seats = board.seats();
    let longest = if uneven { compare_counts(board, send, recv)? } else { send.longest() };
    let cells = Cells::new(board, longest);
    copy(&mut output[recv.of(seat)], &input[send.of(seat)]);
    for window in windows(longest, cells.len) {
        publish_cells(board, cells, |other| &input[send.piece(other, &window)])?;
        let (_, inboxes) = board.boxes();
        for other in other_seats(seat, seats) {
            let piece = recv.piece(other, &window);
            let cell = cells.at(other, seat, piece.len());
            copy(&mut output[piece], &inboxes.of(other)[cell]);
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
    const WORD: usize = size_of::<usize>();
    let seat = board.seat();
    let seats = board.seats();
    // A word for the length of each block, and one for the longest.
    let lens = (0..seats).map(|other| send.of(other).len()).chain([send.longest()]);
    let (words, _) = board.outbox((seats + 1) * WORD)?.as_chunks_mut();
    for (word, len) in words.iter_mut().zip(lens) {
        *word = len.to_ne_bytes();
    }
    board.step()?;

    let mut longest = 0;
    for other in 0..seats {
        let (words, _) = board.boxes().1.of(other).as_chunks();
        let sent = usize::from_ne_bytes(words[seat]);
        let claimed = usize::from_ne_bytes(words[seats]);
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
