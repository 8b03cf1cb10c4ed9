//! One step, with a connection to every rank. One fold, in rank order.

use c10d_kernels::Reducer;
use c10d_kernels::Source::Bytes;
use smallvec::SmallVec;

use super::ReduceScatter;
use crate::collectives::blocks::{Blocks, clip};
use crate::collectives::buffers::{InOut, Others, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |sizes| sizes.window,
    cost: |shape| Cost { steps: 1, bytes: shape.share() },
    run: Run::<ReduceScatter>::Messages(|network, args, scratch| {
        run(network, args.others, args.own, args.reducer, scratch)
    }),
};

pub(in crate::collectives) fn run(
    network: &mut dyn Network,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let rank = network.rank();
    let size = network.size();
    let piece = scratch.sizes.piece(size);
    let received = scratch.take(size * piece.min(own.len()));
    for window in others.blocks.windows(piece) {
        let mut own = own.slice(clip(&window, own.len()));
        let slots = Blocks::equal(own.len(), size);
        let peers = (1..size).map(|distance| network.ahead(distance));
        let sends: SmallVec<[_; 32]> =
            peers.map(|peer| (peer, others.piece(peer, &window))).collect();
        let mut recvs: SmallVec<[_; 32]> =
            slots.split(received).filter(|(peer, _)| *peer != rank).collect();
        network.exchange(&sends, &mut recvs)?;
        drop(recvs);
        let (output, input) = own.parts();
        let source = |peer| if peer == rank { input } else { Bytes(&received[slots.of(peer)]) };
        reducer.fold(output, (0..size).map(source));
    }
    Ok(())
}
