//! Each rank folds one slice of every chunk and publishes it. A rank publishes N bytes and reads
//! 2N(P − 1)/P, in one step more than there are chunks.
//!
//! A rank's own cell carries its result for one chunk while the other cells carry its input for
//! the next.

use c10d_kernels::Reducer;
use c10d_kernels::Source::Bytes;

use super::Reduce;
use crate::collectives::blocks::{clip, windows};
use crate::collectives::buffers::InOut;
use crate::collectives::cells::{Cells, other_seats, publish_cells};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Board, Mover, Outcome};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "two_shot",
    ordered: true,
    scratch: |_| 0,
    cost: |_| Cost { steps: 2, bytes: 0 },
    run: Run::<Reduce>::Board(|board, mover, args| {
        run(board, mover, args.data, args.reducer, Some(args.root))
    }),
};

/// With no `root`, every rank gets the result.
pub(in crate::collectives) fn run(
    board: &mut dyn Board,
    mover: Mover<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
    root: Option<usize>,
) -> Outcome {
    let seat = board.seat();
    let seats = board.seats();
    let len = data.len();
    let wants_result = root.is_none_or(|root| root == seat);
    let cells = Cells::new(board, len.div_ceil(seats));
    let slice = |chunk: usize, seat: usize| {
        let start = (chunk * seats + seat) * cells.len;
        clip(&(start..start + cells.len), len)
    };
    let chunks = windows(len, cells.total()).count();

    for chunk in 0..=chunks {
        publish_cells(board, mover, cells, |other| &data.input()[slice(chunk, other)])?;

        let (outbox, inboxes) = board.boxes();
        let mut own = data.slice(slice(chunk, seat));
        let own_len = own.len();
        let own_cell = &mut outbox[cells.at(seat, seat, own_len)];
        let sent_by = |other| Bytes(&inboxes.of(other)[cells.at(other, seat, own_len)]);
        let sources =
            |input| (0..seats).map(move |other| if other == seat { input } else { sent_by(other) });
        if wants_result {
            let (output, input) = own.parts();
            mover.fold(&reducer, output, root.is_none().then_some(own_cell), sources(input));
        } else {
            mover.fold(&reducer, own_cell, None, sources(Bytes(own.input())));
        }
        if wants_result && chunk > 0 {
            for other in other_seats(seat, seats) {
                let output = &mut data.output()[slice(chunk - 1, other)];
                mover.copy(output, &inboxes.of(other)[cells.at(other, other, output.len())]);
            }
        }
    }
    Ok(())
}
