//! Running a reduction of 16-bit floats in `f32`.
//!
//! An algorithm that folds at every hop would round at every hop. Widened, it moves twice the bytes
//! and rounds once.

use c10d_kernels::Reducer;

use super::Outcome;
use super::blocks::{Blocks, clip, offsets, windows};
use super::buffers::{InOut, Others, Scratch};

/// Runs an all-reduce or a reduce, widened if the reducer needs it.
pub(super) fn whole(
    mut data: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
    mut run: impl FnMut(InOut<'_>, Reducer, Scratch<'_>) -> Outcome,
) -> Outcome {
    let Some(wide) = reducer.widened() else { return run(data, reducer, scratch) };
    let staged = scratch.take(scratch.sizes.window);
    for window in windows(data.len(), staged.len() / 2) {
        let (staged, mut data) = (&mut staged[..2 * window.len()], data.slice(window));
        reducer.widen(staged, data.input());
        run(InOut::InPlace(staged).keep_output_if(data.has_output()), wide, scratch.rest())?;
        reducer.narrow(data.output(), staged);
    }
    Ok(())
}

/// Runs a reduce-scatter, widened if the reducer needs it.
pub(super) fn scattered(
    rank: usize,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
    mut run: impl FnMut(Others<'_>, InOut<'_>, Reducer, Scratch<'_>) -> Outcome,
) -> Outcome {
    let Some(wide) = reducer.widened() else { return run(others, own, reducer, scratch) };
    let size = others.blocks.ranks();
    let (piece, staged) = (scratch.sizes.piece(size) / 2, scratch.take(scratch.sizes.window));
    for window in others.blocks.windows(piece) {
        let mut own = own.slice(clip(&window, own.len()));
        let offsets = offsets((0..size).map(|rank| 2 * others.blocks.piece(rank, &window).len()));
        let blocks = Blocks::Uneven(&offsets);
        blocks
            .split(staged)
            .for_each(|(rank, slot)| reducer.widen(slot, others.piece_or(&own, rank, &window)));
        let (wide_others, wide_own) =
            InOut::InPlace(&mut staged[..blocks.total()]).split(blocks, rank);
        run(wide_others, wide_own, wide, scratch.rest())?;
        reducer.narrow(own.output(), &staged[blocks.of(rank)]);
    }
    Ok(())
}
