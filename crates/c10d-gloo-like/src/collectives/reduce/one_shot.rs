//! All publish everything, and whoever wants the result folds it. A rank publishes N bytes, and one
//! that folds reads N(P − 1).

use c10d_kernels::Reducer;

use super::Reduce;
use crate::collectives::blocks::windows;
use crate::collectives::buffers::InOut;
use crate::collectives::cells::{longest_step, stride};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover, Outcome};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "one_shot",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<Reduce>::Board(|board, mover, args| {
        run(board, mover, args.data, args.reducer, Some(args.root))
    }),
};

/// With no `root`, every rank gets the result.
#[inline(always)]
pub(in crate::collectives) fn run(
    board: &mut dyn Board,
    mover: Mover<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
    root: Option<usize>,
) -> Outcome {
    let is_root = root.is_some_and(|root| root == board.seat());
    let step =
        if root.is_some() { stride(board, mover, data.len()) } else { longest_step(board, mover) };
    for window in windows(data.len(), step) {
        let mut data = data.slice(window);
        if is_root {
            board.step()?;
        } else {
            board.publish(mover, data.input())?;
        }
        if is_root || root.is_none() {
            let (output, input) = data.parts();
            board.fold(mover, &reducer, output, input);
        }
    }
    Ok(())
}
