//! For equal blocks: ⌈log₂ P⌉ steps of at most N/2 bytes. A block that must go d ranks ahead makes
//! one hop for each bit of d.

use c10d_core::ranks::distances;

use super::{AllToAll, Args};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<AllToAll> = Algorithm {
    name: "bruck",
    ordered: true,
    scratch: |sizes| 2 * sizes.window,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.bytes / 2 * shape.log() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let Args { input, output, send: blocks, .. } = args;
    let size = lane.size();
    let piece = scratch.sizes.piece(size);
    let held = scratch.take(size * piece);
    let outgoing = scratch.take(size / 2 * piece);
    let incoming = scratch.take(size / 2 * piece);
    for window in blocks.windows(piece) {
        let slots = Blocks::equal(window.len(), size);
        for (position, slot) in slots.split(held) {
            slot.copy_from_slice(&input[blocks.piece(lane.ahead(position), &window)]);
        }
        for distance in distances(size) {
            let hopping = || (0..size).filter(|position| position & distance != 0).enumerate();
            for (index, position) in hopping() {
                outgoing[slots.of(index)].copy_from_slice(&held[slots.of(position)]);
            }
            let len = hopping().count() * window.len();
            lane.exchange(
                [(lane.ahead(distance), &outgoing[..len])],
                [(lane.behind(distance), &mut incoming[..len])],
            )
            .await?;
            for (index, position) in hopping() {
                held[slots.of(position)].copy_from_slice(&incoming[slots.of(index)]);
            }
        }
        for (position, slot) in slots.split(held) {
            output[blocks.piece(lane.behind(position), &window)].copy_from_slice(slot);
        }
    }
    Ok(())
}
