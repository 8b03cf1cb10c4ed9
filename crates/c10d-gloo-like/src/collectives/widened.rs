//! Running a reduction of 16-bit floats in `f32`.
//!
//! An algorithm that folds at every hop would round at every hop. Widened, it moves twice the bytes
//! and rounds once.

use std::ops::Range;

use c10d_kernels::Reducer;

use super::blocks::{Blocks, offsets};
use super::buffers::{InOut, Others, Scratch};
use super::pipeline::pipeline;
use super::{Lane, Outcome};

/// The reducer to run instead of `reducer`, if any. Two ranks fold only once, whatever the algorithm.
pub(super) fn wide_reducer(lane: Lane<'_>, reducer: Reducer) -> Option<Reducer> {
    if lane.size() > 2 { reducer.widened() } else { None }
}

/// How many bytes of the caller's take `len` bytes when they are folded.
pub(super) fn fitting(lane: Lane<'_>, reducer: Reducer, len: usize) -> usize {
    if wide_reducer(lane, reducer).is_some() { len / 2 } else { len }
}

/// Runs an all-reduce or a reduce as a pipeline, on windows of `len` bytes as they are folded. Each
/// is widened into scratch memory if the reducer needs it.
pub(super) async fn whole(
    lane: Lane<'_>,
    data: InOut<'_>,
    reducer: Reducer,
    len: usize,
    scratch: Scratch<'_>,
    run: impl AsyncFn(Lane<'_>, InOut<'_>, Reducer, Scratch<'_>) -> Outcome,
) -> Outcome {
    let windows = data.windows(fitting(lane, reducer, len));
    pipeline(lane, scratch, windows, async |lane, mut data, mut scratch| {
        let Some(wide) = wide_reducer(lane, reducer) else {
            return run(lane, data, reducer, scratch).await;
        };
        let staged = scratch.take(2 * data.len());
        reducer.widen(staged, data.input());
        run(lane, InOut::InPlace(staged).keep_output_if(data.has_output()), wide, scratch).await?;
        reducer.narrow(data.output(), staged);
        Ok(())
    })
    .await
}

/// Runs a reduce-scatter of one `window`, widened likewise. `own` is cut to the window.
pub(super) async fn scattered(
    lane: Lane<'_>,
    others: Others<'_>,
    (window, mut own): (Range<usize>, InOut<'_>),
    reducer: Reducer,
    mut scratch: Scratch<'_>,
    run: impl AsyncFn(Lane<'_>, Others<'_>, (Range<usize>, InOut<'_>), Reducer, Scratch<'_>) -> Outcome,
) -> Outcome {
    let Some(wide) = wide_reducer(lane, reducer) else {
        return run(lane, others, (window, own), reducer, scratch).await;
    };
    let offsets =
        offsets((0..lane.size()).map(|rank| 2 * others.blocks.piece(rank, &window).len()));
    let blocks = Blocks::Uneven(&offsets);
    let staged = scratch.take(blocks.total());
    for (rank, slot) in blocks.split(staged) {
        reducer.widen(slot, others.piece_or(&own, rank, &window));
    }
    let (wide_others, wide_own) = InOut::InPlace(staged).split(blocks, lane.rank());
    run(lane, wide_others, (0..blocks.longest(), wide_own), wide, scratch).await?;
    reducer.narrow(own.output(), &staged[blocks.of(lane.rank())]);
    Ok(())
}
