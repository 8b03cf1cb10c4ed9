//! The root publishes each rank's block in a cell of its own.

use super::{Args, Scatter};
use crate::collectives::blocks::clip;
use crate::collectives::cells::{Cells, publish_cells};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover, Outcome};

pub(super) const ALGORITHM: Algorithm<Scatter> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<Scatter>::Board(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: Args<'_>) -> Outcome {
    let Args { input, output, blocks, root } = args;
    let seat = board.seat();
    let cells = Cells::new(board, blocks.longest());
    for window in blocks.windows(cells.len) {
        let own = clip(&window, output.len());
        if seat == root {
            publish_cells(board, mover, cells, |other| &input[blocks.piece(other, &window)])?;
            mover.deliver(&mut output[own], &input[blocks.piece(seat, &window)]);
        } else {
            board.step()?;
            let (_, inboxes) = board.boxes();
            let cell = cells.at(root, seat, own.len());
            mover.deliver(&mut output[own], &inboxes.of(root)[cell]);
        }
    }
    Ok(())
}
