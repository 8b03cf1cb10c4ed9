//! A call's deadline, and what the call does while it waits.

use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use c10d_sys::clock::CoarseInstant;
use c10d_sys::wait_notice;

use super::GroupState;
use crate::call::{CallId, Op};
use crate::failure::{Fault, Suspicion};

/// The longest that a waiting call sleeps before it looks around.
pub const MAX_SLEEP: Duration = Duration::from_millis(100);
/// The longest gap between two probes of a peer. A mismatch must be found within a second.
const SLOWEST_PROBE: Duration = Duration::from_millis(400);

/// The moment from which a deadline counts. Until it is set, there is none.
pub type Start = Arc<OnceLock<Instant>>;

/// Accompanies one call. A backend consults it before every sleep.
#[derive(Debug)]
pub struct Deadline {
    pub call_id: CallId,
    /// Whether a timeout should ask every rank, so as to name all that are missing.
    pub roll_call: bool,
    timeout: Duration,
    started: CoarseInstant,
    /// Takes the place of `started` for the deadline.
    deferred: Option<Start>,
    next_probe: Duration,
    /// Whether a thread is stuck in the call. A posted transfer holds nobody up.
    blocking: bool,
    has_given_notice: bool,
    /// The group from which this one is being formed; its failure ends the wait too.
    parent: Option<Arc<GroupState>>,
}

impl Deadline {
    #[inline]
    pub fn new(call_id: CallId, timeout: Duration) -> Self {
        Self {
            call_id,
            roll_call: false,
            timeout,
            started: CoarseInstant::now(),
            deferred: None,
            next_probe: MAX_SLEEP,
            blocking: true,
            has_given_notice: false,
            parent: None,
        }
    }

    pub(crate) fn posted(self) -> Self {
        Self { blocking: false, ..self }
    }

    pub(crate) fn counted_from(self, deferred: Option<Start>) -> Self {
        Self { deferred, ..self }
    }

    /// For a part of the call that goes on after the call has returned. Its time starts now.
    pub fn detached(&self) -> Self {
        Self { roll_call: self.roll_call, ..Self::new(self.call_id, self.timeout).posted() }
    }

    /// Counts the deadline from now, for a call that had to let earlier ones end.
    pub fn restart(&mut self) {
        self.started = CoarseInstant::now();
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn forming_from(self, parent: Option<Arc<GroupState>>) -> Self {
        Self { parent, ..self }
    }

    /// The time until the deadline.
    pub fn remaining(&self) -> Duration {
        match &self.deferred {
            None => self.timeout.saturating_sub(self.started.elapsed()),
            Some(start) => {
                start.get().map_or(Duration::MAX, |at| self.timeout.saturating_sub(at.elapsed()))
            }
        }
    }

    /// Tells how long the call may sleep, or why it must stop.
    ///
    /// `waiting_on` lists the ranks that the call lacks something from. It is called only at the
    /// deadline and when a probe is due, a few times a second.
    pub fn check(
        &mut self,
        group: &Arc<GroupState>,
        waiting_on: impl FnOnce() -> Vec<usize>,
    ) -> Result<Duration, Fault> {
        if group.failure().is_some()
            || self.parent.as_ref().is_some_and(|parent| parent.failure().is_some())
        {
            return Err(Fault::Poisoned);
        }
        let (elapsed, remaining) = (self.started.elapsed(), self.remaining());
        if remaining.is_zero() {
            let waiting_on = waiting_on();
            self.publish(group, &waiting_on);
            return Err(Suspicion::Expired {
                timeout: self.timeout,
                waiting_on,
                roll_call: self.roll_call,
            }
            .into());
        }
        if elapsed >= self.next_probe {
            self.next_probe = elapsed + elapsed.min(SLOWEST_PROBE);
            let waiting_on = waiting_on();
            self.publish(group, &waiting_on);
            if self.call_id.op == Op::Init
                && elapsed >= wait_notice::FIRST
                && !mem::replace(&mut self.has_given_notice, true)
            {
                wait_notice::say(
                    elapsed,
                    &format!("a connection to {}", wait_notice::names("rank", &waiting_on)),
                );
            }
            // One probe is enough: ranks that agree never wait for each other in a circle, so
            // some waiter's first suspect is one that disagrees.
            if let Some(&rank) = waiting_on.iter().find(|&&rank| rank != group.rank()) {
                group.control.investigate(group.clone(), self.call_id, Suspicion::Slow(rank));
            }
        }
        Ok((self.next_probe - elapsed).min(remaining).min(MAX_SLEEP))
    }

    fn publish(&self, group: &GroupState, waiting_on: &[usize]) {
        if self.blocking {
            group.set_waiting_on(waiting_on.to_vec());
        }
    }

    /// Withdraws what the call has published about its wait. A call that failed leaves it, because
    /// others are still asking.
    #[inline]
    pub(crate) fn end(&self, group: &GroupState) {
        if self.next_probe != MAX_SLEEP {
            self.publish(group, &[]);
        }
    }
}
