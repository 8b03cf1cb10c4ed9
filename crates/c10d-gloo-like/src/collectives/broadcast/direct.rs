//! The root sends a block to each other rank, which passes it on to the rest: two steps and about N
//! bytes, with a connection to every rank. The root sends a small buffer to all by itself.

use smallvec::SmallVec;

use super::{Args, Broadcast};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost {
        steps: shape.log().min(2),
        bytes: shape.bytes.max(shape.bytes.div_ceil(shape.ranks - 1) * (shape.ranks - 2)),
    },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { buffer, root } = args;
    let sizes = scratch.sizes;
    let relays = lane.size() - 1;
    if buffer.len() < sizes.least_block {
        return match lane.rank() == root {
            true => lane.exchange(lane.others().map(|peer| (peer, &*buffer)), None).await,
            false => lane.recv(root, buffer).await,
        };
    }
    let windows = InOut::InPlace(buffer).windows(relays * sizes.piece(relays));
    pipeline(lane, scratch, windows, async |lane, mut window, _| {
        let blocks = Blocks::share_out(window.len(), 1, relays, sizes.least_block);
        let blocks = blocks.split(window.output());
        let blocks = blocks.map(|(index, block)| ((root + 1 + index) % lane.size(), block));
        if lane.rank() == root {
            return lane.exchange(blocks.map(|(relay, block)| (relay, &*block)), None).await;
        }
        let mut blocks: SmallVec<[_; 32]> = blocks.collect();
        let mut own = blocks
            .iter()
            .position(|&(relay, _)| relay == lane.rank())
            .map(|index| blocks.remove(index).1);
        if let Some(own) = &mut own {
            lane.recv(root, own).await?;
        }
        let rest = lane.others().filter(|&peer| peer != root);
        lane.exchange(rest.filter_map(|peer| Some((peer, own.as_deref()?))), blocks.drain(..)).await
    })
    .await
}
