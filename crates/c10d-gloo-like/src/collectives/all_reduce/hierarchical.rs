//! Each host reduces into a leader, the leaders all-reduce, and each hands the result out.

use super::{AllReduce, Args};
use crate::collectives::Outcome;
use crate::collectives::broadcast::hierarchical::broadcast_from;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::{Hierarchy, Host, Leaders, Phases};
use crate::collectives::reduce::hierarchical::reduce_to_leader;
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "hierarchical",
    ordered: false,
    scratch: most_scratch::<AllReduce>,
    cost: Cost::hierarchical,
    run: Run::<AllReduce>::Hierarchy(run),
};

fn run(hierarchy: Hierarchy<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer } = args;
    let hosts = hierarchy.hosts;
    let (within, reducer) = reducer.in_two_stages(hosts.largest());
    let share = data.len() / hosts.smallest();
    let windows = data.windows(hosts.count() * scratch.sizes.segment);
    hierarchy.overlap(
        scratch,
        windows,
        Phases {
            staging: 0,
            before: |host: &mut Host<'_>, data: &mut InOut<'_>, _: &mut [u8]| {
                reduce_to_leader(host, data.slice(0..data.len()), within)
            },
            between: async |leaders: Leaders<'_>,
                            data: &mut InOut<'_>,
                            _: &mut [u8],
                            scratch: Scratch<'_>| {
                let args = Args { data: InOut::InPlace(data.output()), reducer };
                among_leaders::<AllReduce>(leaders, share, args, scratch).await
            },
            after: |host: &mut Host<'_>, data: &mut InOut<'_>, _: &mut [u8]| {
                broadcast_from(host, host.leader, data.output())
            },
        },
    )
}
