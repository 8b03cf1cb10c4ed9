//! Recursive doubling: ⌊log₂ P⌋ steps of N bytes. Ranks beyond the largest power of two hand
//! their data to a partner first and get the result last, in two more steps.
//!
//! Both ranks of a pair put the lower one's data first, so they compute the same bits.

use c10d_core::ranks::distances;
use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::AllReduce;
use crate::collectives::blocks::windows;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome, widened};
use crate::select::{Case, KIB};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "doubling",
    ordered: false,
    scratch: |sizes| widened::scratch(sizes) + sizes.segment,
    cost: |shape| Cost {
        steps: shape.ranks.ilog2() as usize + if shape.ranks.is_power_of_two() { 0 } else { 2 },
        bytes: shape.bytes * shape.log(),
    },
    run: Run::<AllReduce>::Messages(|network, args, scratch| {
        widened::whole(network, args.data, args.reducer, scratch, run)
    }),
};

/// Against a reduce-scatter followed by an all-gather, doubling saves L = log₂ P steps and sends
/// (L − 2 + 2/P) N bytes more. Two ranks send no more, but fold twice as much.
pub(super) fn limit(&Case { ranks, .. }: &Case) -> Option<usize> {
    if ranks <= 2 {
        return Some(512 * KIB);
    }
    let steps = ranks.next_power_of_two().ilog2() as usize;
    Some(64 * KIB * steps * ranks / ((steps - 2) * ranks + 2))
}

fn run(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let rank = network.rank();
    let size = network.size();
    let power_of_two = 1 << size.ilog2();
    let received = scratch.take(scratch.sizes.segment);
    for window in windows(data.len(), received.len()) {
        let received = &mut received[..window.len()];
        let mut data = data.slice(window);
        if rank >= power_of_two {
            network.send(rank - power_of_two, data.input())?;
            network.recv(rank - power_of_two, data.output())?;
            continue;
        }
        // The rank beyond the power of two that hands its data to this one.
        let extra = Some(rank + power_of_two).filter(|&extra| extra < size);
        let partners = distances(power_of_two).map(|distance| rank ^ distance);
        let mut folded = false;
        for partner in extra.into_iter().chain(partners) {
            let current = if folded { data.output() } else { data.input() };
            // The extra rank only sends now, and gets the result at the end.
            let send = (partner < power_of_two).then_some((partner, current));
            network.exchange(send.as_slice(), &mut [(partner, received)])?;
            let (output, input) = data.parts();
            let (ours, theirs) = (if folded { Output } else { input }, Bytes(received));
            let reducer =
                if partner == rank ^ (power_of_two / 2) { reducer } else { reducer.partial() };
            reducer.fold(output, if rank < partner { [ours, theirs] } else { [theirs, ours] });
            folded = true;
        }
        if let Some(extra) = extra {
            network.send(extra, data.output())?;
        }
    }
    Ok(())
}
