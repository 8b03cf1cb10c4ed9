//! A broadcast within the root's host, one among the leaders, and one within each other host.

use super::{Args, Broadcast};
use crate::collectives::Outcome;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::{Hierarchy, Host, Leaders, Phases};
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch, within_host};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "hierarchical",
    ordered: true,
    scratch: most_scratch::<Broadcast>,
    cost: Cost::hierarchical,
    run: Run::<Broadcast>::Hierarchy(run),
};

fn run(hierarchy: Hierarchy<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let hosts = hierarchy.hosts;
    let (root, root_seat) = (hosts.host_of(args.root), hosts.seat_of(args.root));
    let is_source = hosts.host_of(hierarchy.rank()) == root;
    let share = args.buffer.len() / hosts.smallest();
    let windows = InOut::InPlace(args.buffer).windows(scratch.sizes.window);
    hierarchy.overlap(
        scratch,
        windows,
        Phases {
            staging: 0,
            before: |host: &mut Host<'_>, window: &mut InOut<'_>, _: &mut [u8]| {
                if is_source { broadcast_from(host, root_seat, window.output()) } else { Ok(()) }
            },
            between: async |leaders: Leaders<'_>,
                            window: &mut InOut<'_>,
                            _: &mut [u8],
                            scratch: Scratch<'_>| {
                let args = Args { buffer: window.output(), root };
                among_leaders::<Broadcast>(leaders, share, args, scratch).await
            },
            after: |host: &mut Host<'_>, window: &mut InOut<'_>, _: &mut [u8]| {
                if is_source { Ok(()) } else { broadcast_from(host, host.leader, window.output()) }
            },
        },
    )
}

/// Copies the buffer of the rank at `seat` to the other ranks of its host.
pub(in crate::collectives) fn broadcast_from(
    host: &mut Host<'_>,
    seat: usize,
    buffer: &mut [u8],
) -> Outcome {
    if host.board.is_none() {
        return Ok(());
    }
    within_host::<Broadcast>(host, Args { buffer, root: seat })
}
