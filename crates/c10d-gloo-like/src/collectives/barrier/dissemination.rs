//! ⌈log₂ P⌉ steps. After the step with distance d, a rank has heard from the 2d − 1 before it.

use c10d_core::ranks::distances;

use super::Barrier;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<Barrier> = Algorithm {
    name: "dissemination",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.log(), bytes: 0 },
    run: Run::<Barrier>::Messages(|network, (), _| run(network)),
};

pub(crate) fn run(network: &mut dyn Network) -> Outcome {
    for distance in distances(network.size()) {
        let to = network.ahead(distance);
        let from = network.behind(distance);
        network.exchange(&[(to, &[])], &mut [(from, &mut [])])?;
    }
    Ok(())
}
