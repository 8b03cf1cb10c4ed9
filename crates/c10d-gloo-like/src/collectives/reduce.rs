//! Reduce. Only the root has an output.

use std::mem;

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};
use smallvec::SmallVec;

use super::blocks::{clip, windows};
use super::buffers::{InOut, Scratch};
use super::{Network, Outcome, Tree};

/// Up a binomial tree: ⌈log₂ P⌉ steps, and N⌈log₂ P⌉ bytes into the root.
pub(super) fn tree(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    root: usize,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let (tree, segment) = (Tree::new(network, root), scratch.sizes.segment);
    let (partial, landing) = (scratch.take(segment), scratch.take(segment));
    for window in windows(data.len(), segment) {
        let (partial, landing) = (&mut partial[..window.len()], &mut landing[..window.len()]);
        let mut data = data.slice(window);
        let last = tree.children().next_back();
        for (index, child) in tree.children().enumerate() {
            network.recv(tree.rank_at(child), landing)?;
            if tree.parent().is_none() && Some(child) == last {
                let (output, input) = data.parts();
                reducer.fold(
                    output,
                    [if index == 0 { input } else { Bytes(partial) }, Bytes(landing)],
                );
            } else {
                reducer.partial().fold(
                    partial,
                    [if index == 0 { Bytes(data.input()) } else { Output }, Bytes(landing)],
                );
            }
        }
        if let Some(parent) = tree.parent() {
            network.send(parent, if last.is_some() { partial } else { data.input() })?;
        }
    }
    Ok(())
}

/// From rank to rank in a pipeline: at most P − 1 steps more than there are segments, and N bytes.
///
/// The fold starts at rank `first` and goes round the group. Unless it ends at the root, the last
/// rank forwards the result there.
pub(super) fn chain(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    (first, root): (usize, usize),
    mut scratch: Scratch<'_>,
) -> Outcome {
    let (rank, size, segment, len) =
        (network.rank(), network.size(), scratch.sizes.segment, data.len());
    let (position, last) = (network.behind(first), (first + size - 1) % size);
    let next = if rank == last { root } else { network.ahead(1) };
    let (mut partial, mut landing, result) =
        (scratch.take(segment), scratch.take(segment), scratch.take(segment));
    let count = windows(len, segment).count();

    for tick in 0..count + size {
        // The segment that leaves a position in this tick.
        let leaving = |position: usize| {
            let index = tick.checked_sub(position).filter(|&index| index < count)?;
            Some(clip(&(index * segment..(index + 1) * segment), len))
        };
        let outgoing = leaving(position).filter(|_| next != rank);
        let incoming = position.checked_sub(1).and_then(leaving);
        let finished = leaving(size - 1).filter(|_| rank == root && rank != last);

        let send = outgoing.map(|range| {
            (next, if position == 0 { &data.input()[range] } else { &partial[..range.len()] })
        });
        let mut recvs = SmallVec::<[_; 2]>::new();
        recvs.extend(
            incoming.as_ref().map(|range| (network.behind(1), &mut landing[..range.len()])),
        );
        recvs.extend(finished.as_ref().map(|range| (last, &mut result[..range.len()])));
        if send.is_some() || !recvs.is_empty() {
            network.exchange(send.as_slice(), &mut recvs)?;
        }
        drop(recvs);

        if let Some(range) = incoming {
            let (arrived, mut data) = (&mut landing[..range.len()], data.slice(range));
            if next == rank {
                let (output, input) = data.parts();
                reducer.fold(output, [Bytes(arrived), input]);
            } else {
                let reducer = if rank == last { reducer } else { reducer.partial() };
                reducer.fold(arrived, [Output, Bytes(data.input())]);
                mem::swap(&mut partial, &mut landing);
            }
        }
        if let Some(range) = finished {
            data.output()[range.clone()].copy_from_slice(&result[..range.len()]);
        }
    }
    Ok(())
}
