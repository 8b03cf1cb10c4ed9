//! From rank to rank in a pipeline: at most P − 1 steps more than there are segments, and N bytes.

use std::mem;

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};
use smallvec::SmallVec;

use super::{Args, Reduce};
use crate::collectives::blocks::{clip, windows};
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "chain",
    ordered: true,
    scratch: |sizes| widened::scratch(sizes) + 3 * sizes.segment,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.bytes },
    run: Run::<Reduce>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer, root, ordered } = args;
    let first = if ordered { 0 } else { (root + 1) % network.size() };
    widened::whole(network, data, reducer, scratch, |network, data, reducer, scratch| {
        pipeline(network, data, reducer, first, root, scratch)
    })
}

/// The fold starts at rank `first` and goes round the group. Unless it ends at the root, the last
/// rank forwards the result there.
fn pipeline(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    first: usize,
    root: usize,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let rank = network.rank();
    let size = network.size();
    let segment = scratch.sizes.segment;
    let len = data.len();
    let position = network.behind(first);
    let last = (first + size - 1) % size;
    let next = if rank == last { root } else { network.ahead(1) };
    let mut partial = scratch.take(segment);
    let mut received = scratch.take(segment);
    let result = scratch.take(segment);
    let count = windows(len, segment).count();

    for step in 0..count + size {
        // The segment that leaves a position in this step.
        let leaving = |position: usize| {
            let index = step.checked_sub(position).filter(|&index| index < count)?;
            Some(clip(&(index * segment..(index + 1) * segment), len))
        };
        let outgoing = leaving(position).filter(|_| next != rank);
        let incoming = position.checked_sub(1).and_then(leaving);
        let finished = leaving(size - 1).filter(|_| rank == root && rank != last);

        let send = outgoing.map(|range| {
            (next, if position == 0 { &data.input()[range] } else { &partial[..range.len()] })
        });
        let mut recvs = SmallVec::<[_; 2]>::new();
        if let Some(range) = &incoming {
            recvs.push((network.behind(1), &mut received[..range.len()]));
        }
        if let Some(range) = &finished {
            recvs.push((last, &mut result[..range.len()]));
        }
        if send.is_some() || !recvs.is_empty() {
            network.exchange(send.as_slice(), &mut recvs)?;
        }
        drop(recvs);

        if let Some(range) = incoming {
            let arrived = &mut received[..range.len()];
            let mut data = data.slice(range);
            if next == rank {
                let (output, input) = data.parts();
                reducer.fold(output, [Bytes(arrived), input]);
            } else {
                let reducer = if rank == last { reducer } else { reducer.partial() };
                reducer.fold(arrived, [Output, Bytes(data.input())]);
                mem::swap(&mut partial, &mut received);
            }
        }
        if let Some(range) = finished {
            data.output()[range.clone()].copy_from_slice(&result[..range.len()]);
        }
    }
    Ok(())
}
