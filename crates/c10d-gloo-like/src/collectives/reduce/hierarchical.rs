//! Each host reduces into a leader, and the leaders into the one that hands the result to the root.

use c10d_kernels::{Reducer, copy};

use super::{Args, Reduce};
use crate::collectives::Outcome;
use crate::collectives::broadcast::hierarchical::broadcast_from;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::{Hierarchy, Host, Leaders, Phases};
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch, within_host};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "hierarchical",
    ordered: false,
    scratch: |sizes| sizes.window + most_scratch::<Reduce>(sizes),
    cost: Cost::hierarchical,
    run: Run::<Reduce>::Hierarchy(run),
};

fn run(hierarchy: Hierarchy<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer, root, ordered } = args;
    let hosts = hierarchy.hosts;
    let (within, reducer) = reducer.in_two_stages(hosts.largest());
    let (root, root_seat) = (hosts.host_of(root), hosts.seat_of(root));
    let is_sink = hosts.host_of(hierarchy.rank()) == root;
    let share = data.len() / hosts.smallest();
    let staging = scratch.sizes.window;
    hierarchy.overlap(
        scratch,
        data.windows(staging),
        Phases {
            staging,
            before: |host: &mut Host<'_>, data: &mut InOut<'_>, staged: &mut [u8]| {
                reduce_to_leader(
                    host,
                    InOut::Apart(data.input(), &mut staged[..data.len()]),
                    within,
                )
            },
            between: async |leaders: Leaders<'_>,
                            data: &mut InOut<'_>,
                            staged: &mut [u8],
                            scratch: Scratch<'_>| {
                let data = InOut::InPlace(&mut staged[..data.len()]).keep_output_if(is_sink);
                among_leaders::<Reduce>(
                    leaders,
                    share,
                    Args { data, reducer, root, ordered },
                    scratch,
                )
                .await
            },
            after: |host: &mut Host<'_>, data: &mut InOut<'_>, staged: &mut [u8]| {
                let result = &mut staged[..data.len()];
                if is_sink && host.leader != root_seat {
                    broadcast_from(host, host.leader, result)?;
                }
                if data.has_output() {
                    copy(data.output(), result);
                }
                Ok(())
            },
        },
    )
}

/// Reduces the inputs of a host's ranks, in their order, into its leader's output.
pub(in crate::collectives) fn reduce_to_leader(
    host: &mut Host<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
) -> Outcome {
    if host.board.is_none() {
        let (output, input) = data.parts();
        reducer.fold(output, [input]);
        return Ok(());
    }
    within_host::<Reduce>(host, Args { data, reducer, root: host.leader, ordered: true })
}
