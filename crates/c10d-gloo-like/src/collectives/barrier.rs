//! Barrier.

use super::{Network, Outcome, distances};

/// ⌈log₂ P⌉ steps. After the step with distance d, a rank has heard from the 2d − 1 before it.
pub(crate) fn dissemination(network: &mut dyn Network) -> Outcome {
    distances(network.size()).try_for_each(|distance| {
        network
            .exchange(&[(network.ahead(distance), &[])], &mut [(network.behind(distance), &mut [])])
    })
}
