//! Up a binomial tree: ⌈log₂ P⌉ steps, and N⌈log₂ P⌉ bytes into the root.

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{Args, Reduce};
use crate::collectives::blocks::windows;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::tree::Tree;
use crate::collectives::{Network, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "tree",
    ordered: false,
    scratch: |sizes| widened::scratch(sizes) + 2 * sizes.segment,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.bytes * shape.log() },
    run: Run::<Reduce>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    widened::whole(network, args.data, args.reducer, scratch, |network, data, reducer, scratch| {
        reduce_to_root(network, data, reducer, args.root, scratch)
    })
}

fn reduce_to_root(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    root: usize,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let tree = Tree::new(network, root);
    let segment = scratch.sizes.segment;
    let partial = scratch.take(segment);
    let received = scratch.take(segment);
    for window in windows(data.len(), segment) {
        let partial = &mut partial[..window.len()];
        let received = &mut received[..window.len()];
        let mut data = data.slice(window);
        let last = tree.children().next_back();
        for (index, child) in tree.children().enumerate() {
            network.recv(tree.rank_at(child), received)?;
            if tree.parent().is_none() && Some(child) == last {
                let (output, input) = data.parts();
                let so_far = if index == 0 { input } else { Bytes(partial) };
                reducer.fold(output, [so_far, Bytes(received)]);
            } else {
                let so_far = if index == 0 { Bytes(data.input()) } else { Output };
                reducer.partial().fold(partial, [so_far, Bytes(received)]);
            }
        }
        if let Some(parent) = tree.parent() {
            network.send(parent, if last.is_some() { partial } else { data.input() })?;
        }
    }
    Ok(())
}
