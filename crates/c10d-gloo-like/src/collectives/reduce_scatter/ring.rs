//! P − 1 steps between neighbours. Block r is folded from rank r + 1 round to rank r.

use std::mem;

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{Args, ReduceScatter};
use crate::collectives::blocks::clip;
use crate::collectives::buffers::{InOut, Others, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "ring",
    ordered: false,
    scratch: |sizes| widened::scratch(sizes) + 2 * sizes.segment,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.share() },
    run: Run::<ReduceScatter>::Messages(|network, args, scratch| {
        let Args { others, own, reducer } = args;
        widened::scattered(network, others, own, reducer, scratch, run)
    }),
};

pub(in crate::collectives) fn run(
    network: &mut dyn Network,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let next = network.ahead(1);
    let previous = network.behind(1);
    let size = network.size();
    let piece = scratch.sizes.segment;
    let mut partial = scratch.take(piece);
    let mut incoming = scratch.take(piece);
    for window in others.blocks.windows(piece) {
        let mut own = own.slice(clip(&window, own.len()));
        for step in 1..size {
            let [sent, received] = [step, step + 1].map(|distance| network.behind(distance));
            let [sent_len, len] =
                [sent, received].map(|block| others.blocks.piece(block, &window).len());
            let outgoing =
                if step == 1 { others.piece(sent, &window) } else { &partial[..sent_len] };
            network.exchange(&[(next, outgoing)], &mut [(previous, &mut incoming[..len])])?;
            if step + 1 < size {
                let own_share = Bytes(others.piece(received, &window));
                reducer.partial().fold(&mut incoming[..len], [Output, own_share]);
                mem::swap(&mut partial, &mut incoming);
            } else {
                let (output, input) = own.parts();
                reducer.fold(output, [Bytes(&incoming[..len]), input]);
            }
        }
    }
    Ok(())
}
