//! Running a reduction of 16-bit floats in `f32`.
//!
//! An algorithm that folds at every hop would round at every hop. Widened, it moves twice the bytes
//! and rounds once.

use c10d_kernels::Reducer;

use super::blocks::{Blocks, clip, offsets, windows};
use super::buffers::{InOut, Others, Scratch, Sizes};
use super::{Network, Outcome};

/// What widening takes of the scratch memory, beside the algorithm's own share.
pub(super) fn scratch(sizes: Sizes) -> usize {
    sizes.window
}

/// The reducer to run instead of `reducer`, if any. Two ranks fold only once, whatever the algorithm.
fn wide_reducer(network: &dyn Network, reducer: Reducer) -> Option<Reducer> {
    if network.size() > 2 { reducer.widened() } else { None }
}

/// Runs an all-reduce or a reduce, widened if the reducer needs it.
pub(super) fn whole(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
    run: impl Fn(&mut dyn Network, InOut<'_>, Reducer, Scratch<'_>) -> Outcome,
) -> Outcome {
    let Some(wide) = wide_reducer(network, reducer) else {
        return run(network, data, reducer, scratch);
    };
    let staged = scratch.take(scratch.sizes.window);
    for window in windows(data.len(), staged.len() / 2) {
        let staged = &mut staged[..2 * window.len()];
        let mut data = data.slice(window);
        reducer.widen(staged, data.input());
        let wide_data = InOut::InPlace(staged).keep_output_if(data.has_output());
        run(network, wide_data, wide, scratch.rest())?;
        reducer.narrow(data.output(), staged);
    }
    Ok(())
}

/// Runs a reduce-scatter, widened if the reducer needs it.
pub(super) fn scattered(
    network: &mut dyn Network,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
    run: impl Fn(&mut dyn Network, Others<'_>, InOut<'_>, Reducer, Scratch<'_>) -> Outcome,
) -> Outcome {
    let Some(wide) = wide_reducer(network, reducer) else {
        return run(network, others, own, reducer, scratch);
    };
    let rank = network.rank();
    let size = network.size();
    let staged = scratch.take(scratch.sizes.window);
    for window in others.blocks.windows(scratch.sizes.piece(size) / 2) {
        let mut own = own.slice(clip(&window, own.len()));
        let offsets = offsets((0..size).map(|rank| 2 * others.blocks.piece(rank, &window).len()));
        let blocks = Blocks::Uneven(&offsets);
        for (rank, slot) in blocks.split(staged) {
            reducer.widen(slot, others.piece_or(&own, rank, &window));
        }
        let (wide_others, wide_own) =
            InOut::InPlace(&mut staged[..blocks.total()]).split(blocks, rank);
        run(network, wide_others, wide_own, wide, scratch.rest())?;
        reducer.narrow(own.output(), &staged[blocks.of(rank)]);
    }
    Ok(())
}
