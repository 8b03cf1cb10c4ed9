//! The root publishes the buffer, and the others copy it out.

use super::{Args, Broadcast};
use crate::collectives::blocks::windows;
use crate::collectives::cells::stride;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover, Outcome};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<Broadcast>::Board(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: Args<'_>) -> Outcome {
    let Args { buffer, root } = args;
    for window in windows(buffer.len(), stride(board, mover, buffer.len())) {
        let chunk = &mut buffer[window];
        if board.seat() == root {
            board.publish(mover, chunk)?;
        } else {
            board.step()?;
            mover.deliver(chunk, &board.inbox(root)[..chunk.len()]);
        }
    }
    Ok(())
}
