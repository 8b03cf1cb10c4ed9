//! Barrier.

use super::{Outcome, Transport, distances};

/// ⌈log₂ P⌉ steps. After the step with distance d, a rank has heard from the 2d − 1 before it.
pub(crate) fn dissemination(transport: &mut dyn Transport) -> Outcome {
    distances(transport.size()).try_for_each(|distance| {
        transport.exchange(
            &[(transport.ahead(distance), &[])],
            &mut [(transport.behind(distance), &mut [])],
        )
    })
}
