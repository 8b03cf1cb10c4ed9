//! A broadcast among the leaders, and then one within each host.

use super::{Args, Broadcast};
use crate::collectives::Outcome;
use crate::collectives::blocks::windows;
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::Hierarchy;
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch, within_host};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "hierarchical",
    ordered: true,
    scratch: most_scratch::<Broadcast>,
    cost: Cost::hierarchical,
    run: Run::<Broadcast>::Hierarchy(run),
};

fn run(hierarchy: Hierarchy<'_>, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let mut hierarchy = hierarchy.rooted_at(args.root);
    let root = hierarchy.hosts.host_of(args.root);
    for window in windows(args.buffer.len(), scratch.sizes.window) {
        let buffer = &mut args.buffer[window];
        among_leaders::<Broadcast>(&mut hierarchy, Args { buffer, root }, scratch.rest())?;
        broadcast_from_leader(&mut hierarchy, buffer)?;
    }
    Ok(())
}

/// Copies the leader's buffer to the other ranks of its host.
pub(in crate::collectives) fn broadcast_from_leader(
    hierarchy: &mut Hierarchy<'_>,
    buffer: &mut [u8],
) -> Outcome {
    if hierarchy.is_alone() {
        return Ok(());
    }
    let root = hierarchy.leader_seat();
    within_host::<Broadcast>(hierarchy, Args { buffer, root })
}
