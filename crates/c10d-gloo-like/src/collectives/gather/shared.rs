//! Each rank publishes its block, and whoever wants them copies them out.

use super::{Args, Gather};
use crate::collectives::blocks::{Blocks, clip};
use crate::collectives::buffers::InOut;
use crate::collectives::cells::{longest_step, other_seats, stride};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover, Outcome};

pub(super) const ALGORITHM: Algorithm<Gather> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<Gather>::Board(|board, mover, Args { input, output, blocks, root }| {
        let data = InOut::Apart(input, output).keep_output_if(board.seat() == root);
        run(board, mover, data, blocks, Some(root))
    }),
};

/// With no `root`, every rank gets the result. In place, this rank's input is its block.
pub(in crate::collectives) fn run(
    board: &mut dyn Board,
    mover: Mover<'_>,
    mut data: InOut<'_>,
    blocks: Blocks<'_>,
    root: Option<usize>,
) -> Outcome {
    let seat = board.seat();
    let seats = board.seats();
    let step = if root.is_some() {
        stride(board, mover, blocks.longest())
    } else {
        longest_step(board, mover)
    };
    for window in blocks.windows(step) {
        let own = blocks.piece(seat, &window);
        let input = match &mut data {
            InOut::InPlace(buffer) => &buffer[own],
            InOut::Input(input) => &input[clip(&window, input.len())],
            InOut::Apart(input, output) => {
                let input = &input[clip(&window, input.len())];
                mover.deliver(&mut output[own], input);
                input
            }
        };
        board.publish(mover, if root == Some(seat) { &[] } else { input })?;
        if root.is_none_or(|root| root == seat) {
            let (_, inboxes) = board.boxes();
            for other in other_seats(seat, seats) {
                let piece = blocks.piece(other, &window);
                mover.deliver(&mut data.output()[piece.clone()], &inboxes.of(other)[..piece.len()]);
            }
        }
    }
    Ok(())
}
