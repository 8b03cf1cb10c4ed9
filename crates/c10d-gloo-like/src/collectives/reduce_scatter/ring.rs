//! P − 1 steps between neighbours. Block r is folded from rank r + 1 round to rank r.
//!
//! It widens one piece at a time, so that its messages are as long for many ranks as for few.

use std::mem;
use std::ops::Range;

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{Args, ReduceScatter};
use crate::collectives::buffers::{InOut, Others, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "ring",
    ordered: false,
    scratch: |sizes| 3 * sizes.segment,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { others, own, reducer } = args;
    let len = widened::fitting(lane, reducer, scratch.sizes.segment);
    pipeline(lane, scratch, own.pieces(others.blocks, len), async |lane, piece, scratch| {
        window(lane, others, piece, reducer, scratch).await
    })
    .await
}

pub(in crate::collectives) async fn window(
    lane: Lane<'_>,
    others: Others<'_>,
    (window, mut own): (Range<usize>, InOut<'_>),
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let (next, previous) = (lane.ahead(1), lane.behind(1));
    let wide = widened::wide_reducer(lane, reducer);
    let widening = if wide.is_some() { 2 } else { 1 };
    let [mut partial, mut incoming, staged] =
        [(); 3].map(|()| scratch.take(widening * window.len()));
    for step in 1..lane.size() {
        let [sent, received] = [step, step + 1].map(|distance| lane.behind(distance));
        let [sent_len, len] =
            [sent, received].map(|block| widening * others.blocks.piece(block, &window).len());
        let outgoing = match step {
            1 => as_folded(wide, reducer, others.piece(sent, &window), staged),
            _ => &partial[..sent_len],
        };
        let arrived = &mut incoming[..len];
        lane.exchange([(next, outgoing)], [(previous, &mut *arrived)]).await?;
        if step + 1 < lane.size() {
            let share = as_folded(wide, reducer, others.piece(received, &window), staged);
            wide.unwrap_or(reducer).partial().fold(arrived, [Output, Bytes(share)]);
            mem::swap(&mut partial, &mut incoming);
        } else if let Some(wide) = wide {
            wide.fold(
                arrived,
                [Output, Bytes(as_folded(Some(wide), reducer, own.input(), staged))],
            );
            reducer.narrow(own.output(), arrived);
        } else {
            let (output, input) = own.parts();
            reducer.fold(output, [Bytes(arrived), input]);
        }
    }
    Ok(())
}

/// A piece of the input, widened into `staged` if there is a `wide` reducer.
fn as_folded<'a>(
    wide: Option<Reducer>,
    reducer: Reducer,
    piece: &'a [u8],
    staged: &'a mut [u8],
) -> &'a [u8] {
    if wide.is_none() {
        return piece;
    }
    let staged = &mut staged[..2 * piece.len()];
    reducer.widen(staged, piece);
    staged
}
