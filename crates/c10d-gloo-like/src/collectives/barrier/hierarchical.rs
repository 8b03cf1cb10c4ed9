//! Each host's ranks meet, then the leaders do, and each leader lets its host go on.

use super::Barrier;
use crate::collectives::Outcome;
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::{Hierarchy, Host, Leaders, Phases};
use crate::collectives::table::{Algorithm, Run, among_leaders};

pub(super) const ALGORITHM: Algorithm<Barrier> = Algorithm {
    name: "hierarchical",
    ordered: true,
    scratch: |_| 0,
    cost: Cost::hierarchical,
    run: Run::<Barrier>::Hierarchy(run),
};

fn run(hierarchy: Hierarchy<'_>, (): (), scratch: Scratch<'_>) -> Outcome {
    let meet = |host: &mut Host<'_>, (): &mut (), _: &mut [u8]| {
        host.board.as_mut().map_or(Ok(()), |board| board.step())
    };
    let between = async |leaders: Leaders<'_>, (): &mut (), _: &mut [u8], scratch: Scratch<'_>| {
        among_leaders::<Barrier>(leaders, 0, (), scratch).await
    };
    hierarchy.overlap(
        scratch,
        [()].into_iter(),
        Phases { staging: 0, before: meet, between, after: meet },
    )
}
