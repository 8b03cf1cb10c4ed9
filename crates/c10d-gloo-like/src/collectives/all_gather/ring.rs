//! P − 1 steps between neighbours.

use std::mem;

use smallvec::SmallVec;

use super::{AllGather, Args};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "ring",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.share() },
    run: by_messages!(run),
};

/// A piece of each rank's block.
type Pieces<'a> = SmallVec<[&'a mut [u8]; 16]>;

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let (buffer, blocks) = args.into_output(lane.rank());
    let mut rest: Pieces<'_> = blocks.split(buffer).map(|(_, block)| block).collect();
    let windows = blocks.windows(scratch.sizes.segment).map(|window| {
        let pieces =
            rest.iter_mut().flat_map(|block| block.split_off_mut(..window.len().min(block.len())));
        pieces.collect()
    });
    pipeline(lane, scratch, windows, async |lane, pieces, _| window(lane, pieces).await).await
}

/// This rank's piece must be in its place.
pub(in crate::collectives) async fn window(lane: Lane<'_>, mut pieces: Pieces<'_>) -> Outcome {
    for step in 0..lane.size() - 1 {
        let outgoing = mem::take(&mut pieces[lane.behind(step)]);
        let incoming = &mut *pieces[lane.behind(step + 1)];
        lane.exchange([(lane.ahead(1), &*outgoing)], [(lane.behind(1), incoming)]).await?;
    }
    Ok(())
}
