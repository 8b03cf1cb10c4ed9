//! What a polling wait keeps track of: whether anything moves, and whether a peer has left.

use std::time::{Duration, Instant};

use c10d_core::backend::GroupState;
use c10d_core::failure::{Fault, Suspicion};
use c10d_sys::wait::pause;

use super::Mailbox;

/// How long nothing must arrive from a rank that is gone, before nothing more is expected of it.
const QUIET_PERIOD: Duration = Duration::from_secs(1);

/// The ranks that could end a transfer with this peer.
pub(crate) fn awaited(group: &GroupState, peer: Option<usize>) -> impl Iterator<Item = usize> {
    peer.into_iter().chain(group.others().take_while(move |_| peer.is_none()))
}

/// Slows a polling loop down while nothing moves.
pub(crate) struct Backoff {
    seen: u64,
    since: Instant,
}

impl Backoff {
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

/// Ends a wait for a rank that has left.
///
/// MPI does not say that a rank has left, and the control plane's news of that may overtake the
/// rank's last packets. So the wait ends only once the rank has also been quiet for a while.
#[derive(Default)]
pub(crate) struct DepartureCheck {
    gone: Option<usize>,
    any_will_do: bool,
    quiet: Option<Quiet>,
}

/// A span of time in which no packet has come from the rank that is gone.
#[derive(Clone, Copy)]
struct Quiet {
    /// How many had come before.
    packets: u64,
    since: Instant,
}

impl DepartureCheck {
    /// Notes whether one of the awaited `ranks` is gone, and returns them unchanged. If
    /// `any_will_do`, that counts only when all of them are gone.
    pub(crate) fn note(
        &mut self,
        group: &GroupState,
        ranks: Vec<usize>,
        any_will_do: bool,
    ) -> Vec<usize> {
        let is_gone = |rank: &usize| group.is_gone(*rank);
        self.any_will_do = any_will_do;
        self.gone = ranks.iter().copied().find(is_gone);
        if self.gone.is_some() && any_will_do && !ranks.iter().all(is_gone) {
            self.gone = None;
        }
        ranks
    }

    pub(crate) fn check(&mut self, group: &GroupState, mailbox: &Mailbox) -> Result<(), Fault> {
        let Some(rank) = self.gone else {
            self.quiet = None;
            return Ok(());
        };
        let packets = mailbox.received_from(group.identity.members[rank]);
        match self.quiet {
            Some(quiet) if quiet.packets == packets => {
                if quiet.since.elapsed() >= group.control.allow_for_delay(QUIET_PERIOD) {
                    let suspicion =
                        if self.any_will_do { Suspicion::AllGone } else { Suspicion::Gone(rank) };
                    return Err(suspicion.into());
                }
            }
            _ => self.quiet = Some(Quiet { packets, since: Instant::now() }),
        }
        Ok(())
    }
}
