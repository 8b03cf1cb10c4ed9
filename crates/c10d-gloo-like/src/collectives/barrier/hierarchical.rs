//! Each host's ranks meet, then the leaders do, and each leader lets its host go on.

use super::Barrier;
use crate::collectives::Outcome;
use crate::collectives::broadcast::hierarchical::broadcast_from_leader;
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::Hierarchy;
use crate::collectives::table::{Algorithm, Run, among_leaders};

pub(super) const ALGORITHM: Algorithm<Barrier> = Algorithm {
    name: "hierarchical",
    ordered: true,
    scratch: |_| 0,
    cost: Cost::hierarchical,
    run: Run::<Barrier>::Hierarchy(run),
};

fn run(mut hierarchy: Hierarchy<'_>, (): (), scratch: Scratch<'_>) -> Outcome {
    if let Some(board) = hierarchy.board() {
        board.step()?;
    }
    among_leaders::<Barrier>(&mut hierarchy, (), scratch)?;
    broadcast_from_leader(&mut hierarchy, &mut [])
}
