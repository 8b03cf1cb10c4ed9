//! The root publishes the buffer, and the others copy it out.

use c10d_kernels::copy;

use super::{Args, Broadcast};
use crate::collectives::blocks::windows;
use crate::collectives::cells::stride;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Outcome};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<Broadcast>::Board(run),
};

fn run(board: &mut dyn Board, args: Args<'_>) -> Outcome {
    let Args { buffer, root } = args;
    for window in windows(buffer.len(), stride(board, buffer.len())) {
        let chunk = &mut buffer[window];
        let is_root = board.seat() == root;
        if is_root {
            copy(board.outbox(chunk.len())?, chunk);
        }
        board.step()?;
        if !is_root {
            copy(chunk, &board.boxes().1.of(root)[..chunk.len()]);
        }
    }
    Ok(())
}
