//! What a polling wait keeps track of: whether anything moves, and whether a peer has left.

use std::time::{Duration, Instant};

use c10d_core::backend::GroupState;
use c10d_core::failure::{Fault, Suspicion};
use c10d_sys::wait::pause;

use crate::messaging::Mailbox;

/// How long nothing must arrive from a rank that is gone, before nothing more is expected of it.
const LAST_ARRIVAL: Duration = Duration::from_secs(1);

/// The ranks that could end a transfer with this peer.
pub(crate) fn awaited(group: &GroupState, peer: Option<usize>) -> impl Iterator<Item = usize> {
    peer.into_iter().chain(group.others().take_while(move |_| peer.is_none()))
}

/// Slows a polling loop down while nothing moves.
pub(crate) struct Pace {
    seen: u64,
    since: Instant,
}

impl Pace {
    pub(crate) fn new() -> Self {
        Self { seen: 0, since: Instant::now() }
    }

    /// Pauses, unless the count of `progress` has changed since the last call.
    pub(crate) fn pause(&mut self, progress: u64, at_most: Duration) {
        if progress == self.seen {
            pause(self.since, at_most);
        } else {
            *self = Self { seen: progress, since: Instant::now() };
        }
    }
}

/// MPI does not say that a rank has left, and the control plane's news of it may overtake what the
/// rank last sent.
#[derive(Default)]
pub(crate) struct Absences {
    gone: Option<usize>,
    /// How many packets that rank has sent, and since when.
    quiet: Option<(u64, Instant)>,
}

impl Absences {
    /// Looks at the ranks that a wait lacks, and passes them on. If `any_will_do`, all must be gone.
    pub(crate) fn note(
        &mut self,
        group: &GroupState,
        ranks: Vec<usize>,
        any_will_do: bool,
    ) -> Vec<usize> {
        let is_gone = |rank: &usize| {
            group.has_left(*rank) || group.control.is_gone(group.identity.members[*rank])
        };
        self.gone = ranks
            .iter()
            .copied()
            .find(is_gone)
            .filter(|_| !any_will_do || ranks.iter().all(is_gone));
        ranks
    }

    pub(crate) fn check(&mut self, group: &GroupState, mailbox: &Mailbox) -> Result<(), Fault> {
        let progress = self.gone.map_or(0, |rank| mailbox.heard_from(group.identity.members[rank]));
        match (self.gone, self.quiet) {
            (None, _) => self.quiet = None,
            (Some(rank), Some((seen, since)))
                if seen == progress && since.elapsed() >= LAST_ARRIVAL =>
            {
                return Err(Suspicion::Gone(rank).into());
            }
            (Some(_), Some((seen, _))) if seen == progress => {}
            (Some(_), _) => self.quiet = Some((progress, Instant::now())),
        }
        Ok(())
    }
}
