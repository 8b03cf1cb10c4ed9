//! Down a binomial tree: ⌈log₂ P⌉ steps, and N⌈log₂ P⌉ bytes from the root.

use super::{Args, Broadcast};
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::tree::Tree;
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "tree",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.bytes * shape.log() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let tree = Tree::new(lane, args.root);
    let segments = InOut::InPlace(args.buffer).windows(scratch.sizes.segment);
    pipeline(lane, scratch, segments, async |lane, mut segment, _| {
        if let Some(parent) = tree.parent() {
            lane.recv(parent, segment.output()).await?;
        }
        for child in tree.children().rev() {
            lane.send(tree.rank_at(child), segment.input()).await?;
        }
        Ok(())
    })
    .await
}
