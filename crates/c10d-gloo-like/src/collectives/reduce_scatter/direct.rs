//! One step, with a connection to every rank. One fold, in rank order.

use c10d_kernels::Reducer;
use c10d_kernels::Source::Bytes;

use super::{Args, ReduceScatter};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |sizes| sizes.window,
    cost: |shape| Cost { steps: 1, bytes: shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { others, own, reducer } = args;
    let pieces = own.pieces(others.blocks, scratch.sizes.piece(lane.size()));
    pipeline(lane, scratch, pieces, async |lane, (window, own), scratch| {
        let sends = lane.others().map(|peer| (peer, others.piece(peer, &window)));
        fold_all(lane, sends, own, reducer, scratch).await
    })
    .await
}

/// Makes the `sends`, while it receives a piece from every other rank. Then it folds those with
/// `own`.
pub(in crate::collectives) async fn fold_all(
    lane: Lane<'_>,
    sends: impl Iterator<Item = (usize, &[u8])>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let rank = lane.rank();
    let slots = Blocks::equal(own.len(), lane.size());
    let received = scratch.take(slots.total());
    lane.exchange(sends, slots.split(received).filter(|&(peer, _)| peer != rank)).await?;
    let (output, input) = own.parts();
    let source = |peer| if peer == rank { input } else { Bytes(&received[slots.of(peer)]) };
    reducer.fold(output, (0..lane.size()).map(source));
    Ok(())
}
