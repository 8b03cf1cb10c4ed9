//! One step, with a connection to every rank. One fold, in rank order.

use super::{Args, ReduceScatter};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::fan_in::fold_all;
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
