//! How a thread waits on the engine.
//!
//! A waiting thread drives the engine for everyone. When it is time to sleep, one thread sleeps in
//! the poller and the others on a condition variable; whoever changes something wakes both kinds.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::backend::MAX_SLEEP;
use c10d_core::failure::Fault;
use c10d_sys::process;
use mio::{Events, Poll, Token};
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::{Endpoint, Locked, State};

/// The token of the endpoint's waker. A link's token is its peer's rank.
pub(super) const WAKER: Token = Token(usize::MAX);
/// A thread that never gets to sleep still checks its deadline after this many rounds. Each may
/// move a megabyte per link, and a long gap between checks would pass for a suspension.
const ROUNDS_PER_CHECK: u32 = 16;

/// The most links that one sleep reports. The rest are reported by the next.
pub(super) const EVENTS: usize = 64;

pub(super) enum Poller {
    /// No thread has the poller. The next one to sleep takes it.
    Free(Poll, Events),
    /// A thread has the poller, and sleeps in it.
    Asleep,
    /// The thread that has the poller has been woken, and has yet to put it back.
    Woken,
}

impl Endpoint {
    /// Drives the engine until `outcome` returns a result. `check` tells how long a sleep may last.
    pub(super) fn wait(
        self: &Arc<Self>,
        state: &mut Locked<'_>,
        mut outcome: impl FnMut(&mut State) -> Option<Result<(), Fault>>,
        mut check: impl FnMut(&mut State) -> Result<Duration, Fault>,
    ) -> Result<(), Fault> {
        let mut backoff = self.rank.wait_policy.backoff();
        let mut should_sleep = false;
        let mut rounds = 0u32;
        loop {
            let moved = state.engine.progress();
            self.run_deferred(state);
            if let Some(outcome) = outcome(state) {
                return outcome;
            }
            if moved {
                backoff = self.rank.wait_policy.backoff();
                should_sleep = false;
                rounds = rounds.wrapping_add(1);
                if rounds.is_multiple_of(ROUNDS_PER_CHECK) {
                    check(state)?;
                }
                MutexGuard::bump(state);
            } else if should_sleep {
                // The lock has been held since `outcome` ran, so no wake-up can be lost.
                let limit = check(state)?;
                if !state.engine.ledger.changed {
                    self.sleep(state, Some(limit));
                    if let Some(hook) = process::after_sleep() {
                        MutexGuard::unlocked(state, hook);
                    }
                }
            } else {
                should_sleep = !MutexGuard::unlocked(state, || backoff.snooze());
            }
        }
    }

    /// Sleeps until something happens on a link or another thread changes something.
    pub(super) fn sleep(&self, state: &mut Locked<'_>, limit: Option<Duration>) {
        let (mut poll, mut events) = match mem::replace(&mut state.poller, Poller::Asleep) {
            Poller::Free(poll, events) => (poll, events),
            taken @ (Poller::Asleep | Poller::Woken) => {
                state.poller = taken;
                self.followers.wait_for(state, limit.unwrap_or(MAX_SLEEP));
                return;
            }
        };
        // If a link has work already, still poll, but without waiting. Otherwise a busy ring could
        // keep the sockets from ever being read.
        let is_idle = state.engine.arm_wakeup();
        let timeout =
            if is_idle { limit.map(|limit| limit.min(MAX_SLEEP)) } else { Some(Duration::ZERO) };
        // A signal ends the sleep early with no events, and the caller loops.
        let _ = MutexGuard::unlocked(state, || poll.poll(&mut events, timeout));
        let ready: SmallVec<[Token; EVENTS]> = events.iter().map(|event| event.token()).collect();
        state.poller = Poller::Free(poll, events);
        state.engine.sweep(|rank| ready.contains(&Token(rank)));
        self.followers.notify_all();
    }

    /// Does what is left to the endpoint: mail, dials, reports, wake-ups and completions.
    ///
    /// It releases the lock to run completions, and then looks again. So when it returns, nothing
    /// is left to do and the lock has been held since that was checked.
    pub(super) fn run_deferred(self: &Arc<Self>, state: &mut Locked<'_>) {
        loop {
            if self.mailbox.has_mail() {
                self.read_mail(state);
            }
            while let Some((rank, wanted)) = state.engine.to_dial.pop() {
                self.dial(rank, wanted);
            }
            while let Some((group, peer)) = state.engine.ledger.severed.pop() {
                self.report_severed(group, peer);
            }
            state.collect_ended();
            if mem::take(&mut state.engine.ledger.changed) {
                self.followers.notify_all();
                if matches!(state.poller, Poller::Asleep) && self.mailbox.waker.wake().is_ok() {
                    state.poller = Poller::Woken;
                }
            }
            if state.finished.is_empty() {
                return;
            }
            let finished = mem::take(&mut state.finished);
            MutexGuard::unlocked(state, || {
                for (posted, outcome) in finished {
                    posted.complete(outcome);
                }
            });
        }
    }
}
