//! Each rank publishes a cell for every other, and folds the cells that are meant for it.

use c10d_kernels::Source::Bytes;

use super::{Args, ReduceScatter};
use crate::collectives::blocks::clip;
use crate::collectives::cells::{Cells, publish_cells};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover, Outcome};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "shared",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 1, bytes: 0 },
    run: Run::<ReduceScatter>::Board(run),
};

fn run(board: &mut dyn Board, mover: Mover<'_>, args: Args<'_>) -> Outcome {
    let Args { others, mut own, reducer } = args;
    let seat = board.seat();
    let seats = board.seats();
    let cells = Cells::new(board, others.blocks.longest());
    for window in others.blocks.windows(cells.len) {
        publish_cells(board, mover, cells, |other| others.piece(other, &window))?;
        let mut own = own.slice(clip(&window, own.len()));
        let len = own.len();
        let (output, input) = own.parts();
        let (_, inboxes) = board.boxes();
        let sent_by = |other| Bytes(&inboxes.of(other)[cells.at(other, seat, len)]);
        let source = |other| if other == seat { input } else { sent_by(other) };
        mover.fold(&reducer, output, None, (0..seats).map(source));
    }
    Ok(())
}
