//! ⌈log₂ P⌉ steps. After the step with distance d, a rank has heard from the 2d − 1 before it.

use c10d_core::ranks::distances;

use super::Barrier;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Barrier> = Algorithm {
    name: "dissemination",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.log(), bytes: 0 },
    run: by_messages!(|lane, (), _| run(lane)),
};

pub(crate) async fn run(lane: Lane<'_>) -> Outcome {
    for distance in distances(lane.size()) {
        lane.exchange([(lane.ahead(distance), &[][..])], [(lane.behind(distance), &mut [][..])])
            .await?;
    }
    Ok(())
}
