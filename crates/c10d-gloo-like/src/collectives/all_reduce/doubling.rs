//! Recursive doubling: ⌊log₂ P⌋ steps of N bytes. Ranks beyond the largest power of two hand
//! their data to a partner first and get the result last, in two more steps.
//!
//! Both ranks of a pair put the lower one's data first, so they compute the same bits.

use c10d_core::ranks::distances;
use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{AllReduce, Args};
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome, widened};
use crate::select::{Case, FEW, KIB};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "doubling",
    ordered: false,
    scratch: |sizes| 2 * sizes.segment,
    cost: |shape| Cost {
        steps: shape.ranks.ilog2() as usize + if shape.ranks.is_power_of_two() { 0 } else { 2 },
        bytes: shape.bytes * shape.log(),
    },
    run: by_messages!(run),
};

/// Against a reduce-scatter followed by an all-gather, doubling saves L = log₂ P steps and sends
/// (L − 2 + 2/P) N bytes more. Two ranks send no more, but fold twice as much. Among few ranks it
/// must not take more than the two steps of `direct`.
pub(super) fn limit(&Case { ranks, .. }: &Case) -> Option<usize> {
    let steps = ranks.next_power_of_two().ilog2() as usize;
    match ranks {
        ..=2 => Some(512 * KIB),
        3 | 5..=FEW => None,
        _ => Some(64 * KIB * steps * ranks / ((steps - 2) * ranks + 2)),
    }
}

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer } = args;
    let len = scratch.sizes.segment;
    widened::whole(lane, data, reducer, len, scratch, window).await
}

async fn window(
    lane: Lane<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let rank = lane.rank();
    let size = lane.size();
    let power_of_two = 1 << size.ilog2();
    if rank >= power_of_two {
        lane.send(rank - power_of_two, data.input()).await?;
        return lane.recv(rank - power_of_two, data.output()).await;
    }
    let received = scratch.take(data.len());
    // The rank beyond the power of two that hands its data to this one.
    let extra = Some(rank + power_of_two).filter(|&extra| extra < size);
    let partners = distances(power_of_two).map(|distance| rank ^ distance);
    let mut folded = false;
    for partner in extra.into_iter().chain(partners) {
        let current = if folded { data.output() } else { data.input() };
        // The extra rank only sends now, and gets the result at the end.
        let send = (partner < power_of_two).then_some((partner, current));
        lane.exchange(send, [(partner, &mut *received)]).await?;
        let (output, input) = data.parts();
        let (ours, theirs) = (if folded { Output } else { input }, Bytes(received));
        let reducer =
            if partner == rank ^ (power_of_two / 2) { reducer } else { reducer.partial() };
        reducer.fold(output, if rank < partner { [ours, theirs] } else { [theirs, ours] });
        folded = true;
    }
    if let Some(extra) = extra {
        lane.send(extra, data.output()).await?;
    }
    Ok(())
}
