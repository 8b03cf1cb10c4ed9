//! From rank to rank: P − 1 steps, and N bytes.

use super::{Args, Broadcast};
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "chain",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.bytes },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { buffer, root } = args;
    let segments = InOut::InPlace(buffer).windows(scratch.sizes.segment);
    pipeline(lane, scratch, segments, async |lane, mut segment, _| {
        if lane.rank() != root {
            lane.recv(lane.behind(1), segment.output()).await?;
        }
        if lane.ahead(1) != root {
            lane.send(lane.ahead(1), segment.input()).await?;
        }
        Ok(())
    })
    .await
}
