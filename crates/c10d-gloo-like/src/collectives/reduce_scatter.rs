//! Reduce-scatter. All three move N(P − 1)/P bytes, and write only to this rank's block.

use std::mem;

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};
use smallvec::SmallVec;

use super::blocks::{Blocks, clip};
use super::buffers::{InOut, Others, Scratch};
use super::{Network, Outcome, distances};

pub(super) type Method =
    fn(&mut dyn Network, Others<'_>, InOut<'_>, Reducer, Scratch<'_>) -> Outcome;

/// One step, with a connection to every rank. One fold, in rank order.
pub(super) fn direct(
    network: &mut dyn Network,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let (rank, size) = (network.rank(), network.size());
    let piece = scratch.sizes.piece(size);
    let landing = scratch.take(size * piece.min(own.len()));
    for window in others.blocks.windows(piece) {
        let mut own = own.slice(clip(&window, own.len()));
        let slots = Blocks::equal(own.len(), size);
        let peers = (1..size).map(|distance| network.ahead(distance));
        let sends: SmallVec<[_; 32]> =
            peers.map(|peer| (peer, others.piece(peer, &window))).collect();
        let mut recvs: SmallVec<[_; 32]> =
            slots.split(landing).filter(|(peer, _)| *peer != rank).collect();
        network.exchange(&sends, &mut recvs)?;
        drop(recvs);
        let (output, input) = own.parts();
        reducer.fold(
            output,
            (0..size)
                .map(|peer| if peer == rank { input } else { Bytes(&landing[slots.of(peer)]) }),
        );
    }
    Ok(())
}

/// P − 1 steps between neighbours. Block r is folded from rank r + 1 round to rank r.
pub(super) fn ring(
    network: &mut dyn Network,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let (next, previous, size) = (network.ahead(1), network.behind(1), network.size());
    let piece = scratch.sizes.segment;
    let (mut partial, mut landing) = (scratch.take(piece), scratch.take(piece));
    for window in others.blocks.windows(piece) {
        let mut own = own.slice(clip(&window, own.len()));
        for step in 1..size {
            let [sent, received] = [step, step + 1].map(|distance| network.behind(distance));
            let [sent_len, len] =
                [sent, received].map(|block| others.blocks.piece(block, &window).len());
            let outgoing =
                if step == 1 { others.piece(sent, &window) } else { &partial[..sent_len] };
            network.exchange(&[(next, outgoing)], &mut [(previous, &mut landing[..len])])?;
            if step + 1 < size {
                reducer
                    .partial()
                    .fold(&mut landing[..len], [Output, Bytes(others.piece(received, &window))]);
                mem::swap(&mut partial, &mut landing);
            } else {
                let (output, input) = own.parts();
                reducer.fold(output, [Bytes(&landing[..len]), input]);
            }
        }
    }
    Ok(())
}

/// ⌈log₂ P⌉ steps, each of which halves the run of blocks that a rank holds: Bruck's all-gather
/// backwards. The folds form a binomial tree.
pub(super) fn bruck(
    network: &mut dyn Network,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let size = network.size();
    let piece = scratch.sizes.piece(size);
    let (held, landing) = (scratch.take(size * piece), scratch.take(size * piece));
    for window in others.blocks.windows(piece) {
        let mut own = own.slice(clip(&window, own.len()));
        // Position i holds the piece for the rank i ahead.
        let offsets =
            others.blocks.packed((0..size).map(|distance| network.ahead(distance)), &window);
        let positions = Blocks::Uneven(&offsets);
        for (position, slot) in positions.split(held) {
            slot.copy_from_slice(others.piece_or(&own, network.ahead(position), &window));
        }
        for distance in distances(size).rev() {
            let count = distance.min(size - distance);
            let (kept, sent) =
                (positions.span(0..count), positions.span(distance..distance + count));
            let landing = &mut landing[kept.clone()];
            network.exchange(
                &[(network.ahead(distance), &held[sent])],
                &mut [(network.behind(distance), landing)],
            )?;
            if distance > 1 {
                reducer.partial().fold(&mut held[kept], [Output, Bytes(landing)]);
            } else {
                reducer.fold(own.output(), [Bytes(&held[kept]), Bytes(landing)]);
            }
        }
    }
    Ok(())
}
