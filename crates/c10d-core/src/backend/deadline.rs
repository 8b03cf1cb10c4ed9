//! A call's deadline, and what the call does while it waits.

use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use c10d_sys::clock::{CoarseInstant, RunningTime};
use c10d_sys::wait_notice;
use parking_lot::Mutex;

use super::{GroupState, Wait};
use crate::call::{CallId, Op};
use crate::failure::{Fault, Suspicion};
use crate::log::record::CallState;
use crate::log::{Ending, EntryId, Summary};

/// The longest that a waiting call sleeps before it checks its deadline and its group again.
pub const MAX_SLEEP: Duration = RunningTime::STEP;
/// The longest gap between two probes of a peer. A mismatch must be found within a second.
const SLOWEST_PROBE: Duration = Duration::from_millis(400);

/// The moment from which a deadline counts. Until it is set, there is none.
pub type Start = Arc<OnceLock<Instant>>;

/// How far a call has come into its group's log.
#[derive(Debug)]
enum Logging {
    /// Whoever made the deadline logs the call, if it is logged at all.
    Elsewhere,
    Due(Summary),
    Begun(EntryId),
}

/// The time limit of one call. A backend calls [`check`](Self::check) before every sleep.
///
/// Time during which this process was suspended does not count, since its peers may have been too.
#[derive(Debug)]
pub struct Deadline {
    pub call_id: CallId,
    /// Whether a timeout should ask every rank, so as to name all that are missing.
    pub roll_call: bool,
    /// A backend sets this if the collective has begun, and taken about a microsecond at most. If it succeeds,
    /// the log then takes its start for its end, which saves reading the clock.
    pub is_instant: bool,
    timeout: Duration,
    /// `None` until the first look at the clock, for a call that may well end before it needs one.
    started: Option<CoarseInstant>,
    logging: Logging,
    /// If present, the timeout counts from this and not from `started`. Probes always use
    /// `started`.
    deferred: Option<Start>,
    running: RunningTime,
    next_probe: Duration,
    /// Whether a thread is blocked in the call. It is `false` for a posted transfer.
    blocking: bool,
    /// Whether this is a receive that may have nothing to wait for.
    may_idle: bool,
    /// What those who look at the job see of this call, once it has waited a while.
    wait: Option<Arc<Mutex<Wait>>>,
    has_given_notice: bool,
    /// The group from which this one is being formed; its failure ends the wait too.
    parent: Option<Arc<GroupState>>,
}

impl Deadline {
    /// A deadline that counts from now.
    pub fn new(call_id: CallId, timeout: Duration) -> Self {
        Self::with(call_id, timeout, Some(CoarseInstant::now()), Logging::Elsewhere)
    }

    /// The deadline of a blocking call, which is logged when it [begins](Self::begin). It counts from
    /// the first [`check`](Self::check), which comes within about a millisecond of waiting.
    #[inline(always)]
    pub(crate) fn of_call(call_id: CallId, timeout: Duration, summary: Summary) -> Self {
        Self::with(call_id, timeout, None, Logging::Due(summary))
    }

    #[inline(always)]
    fn with(
        call_id: CallId,
        timeout: Duration,
        started: Option<CoarseInstant>,
        logging: Logging,
    ) -> Self {
        Self {
            call_id,
            roll_call: false,
            is_instant: false,
            timeout,
            started,
            logging,
            deferred: None,
            running: RunningTime::default(),
            next_probe: MAX_SLEEP,
            blocking: true,
            may_idle: false,
            wait: None,
            has_given_notice: false,
            parent: None,
        }
    }

    /// Logs the start of the call, unless that has been done.
    ///
    /// A backend that [publishes first](super::Capabilities::publishes_first) calls this once its
    /// first bytes are on their way. The work then overlaps the wait for the peers' bytes.
    #[inline(always)]
    pub fn begin(&mut self, group: &GroupState) {
        if !self.has_begun() {
            self.log(group);
        }
    }

    #[inline(always)]
    pub fn has_begun(&self) -> bool {
        !matches!(self.logging, Logging::Due(_))
    }

    fn log(&mut self, group: &GroupState) {
        if let Logging::Due(summary) = &self.logging {
            self.logging = Logging::Begun(group.log.begin(self.call_id.seq, summary));
        }
    }

    /// Begins the call and starts its clock, for a backend that does neither.
    pub(crate) fn start(&mut self, group: &GroupState) {
        self.begin(group);
        self.restart();
    }

    fn elapsed(&mut self) -> Duration {
        self.started.get_or_insert_with(CoarseInstant::now).elapsed()
    }

    pub(crate) fn posted(self) -> Self {
        Self { blocking: false, ..self }
    }

    /// Notes that the call only receives, from `source` or from any rank. If that is any rank, or the
    /// call has no time limit, its wait is no hang.
    #[inline(always)]
    pub(crate) fn receive_from(&mut self, source: Option<usize>) {
        self.may_idle = source.is_none() || self.timeout == Duration::MAX;
    }

    pub(crate) fn counted_from(self, deferred: Option<Start>) -> Self {
        Self { deferred, ..self }
    }

    /// A deadline, counted from now, for a part of the call that goes on after the call has
    /// returned.
    pub fn detached(&self) -> Self {
        Self { roll_call: self.roll_call, ..Self::new(self.call_id, self.timeout).posted() }
    }

    /// Counts the deadline from now, for a call that first had to wait for earlier ones.
    pub fn restart(&mut self) {
        self.started = Some(CoarseInstant::now());
        self.running = RunningTime::default();
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The moment from which the deadline counts, if that is not the call's own start.
    pub fn deferred(&self) -> Option<&Start> {
        self.deferred.as_ref()
    }

    /// Tells a deadline that was not being checked how long the process has `run` since the call
    /// began. The gap would otherwise pass for a suspension.
    pub fn catch_up(&mut self, run: Duration) {
        if self.deferred.is_none() {
            self.running = RunningTime::at(self.elapsed(), run);
        }
    }

    pub(crate) fn forming_from(self, parent: Option<Arc<GroupState>>) -> Self {
        Self { parent, ..self }
    }

    /// The time until the deadline.
    pub fn remaining(&mut self) -> Duration {
        let elapsed = match &self.deferred {
            Some(start) => start.get().map(Instant::elapsed),
            None => Some(self.elapsed()),
        };
        elapsed.map_or(Duration::MAX, |elapsed| {
            self.timeout.saturating_sub(self.running.update(elapsed))
        })
    }

    /// Tells how long the call may sleep, or why it must stop.
    ///
    /// `waiting_on` lists the ranks that the call is waiting for. That closure is called only at
    /// the deadline and when a probe is due, a few times a second.
    pub fn check(
        &mut self,
        group: &Arc<GroupState>,
        waiting_on: impl FnOnce() -> Vec<usize>,
    ) -> Result<Duration, Fault> {
        self.begin(group);
        if group.failure().is_some() || self.has_parent_failed() {
            return Err(Fault::Poisoned);
        }
        let elapsed = self.elapsed();
        let remaining = self.remaining();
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
            self.show(group, &waiting_on, self.timeout.saturating_sub(remaining));
            if elapsed >= wait_notice::FIRST && !mem::replace(&mut self.has_given_notice, true) {
                let ranks = wait_notice::names("rank", &waiting_on);
                match self.call_id.op {
                    Op::Init => wait_notice::say(elapsed, &format!("a connection to {ranks}")),
                    Op::Close => wait_notice::say(elapsed, &format!("sent data to reach {ranks}")),
                    _ => {}
                }
            }
            // Probing one rank is enough. Ranks that agree on their calls never wait for each other
            // in a cycle, so some waiting rank's probe reaches a rank that disagrees.
            if let Some(&rank) = waiting_on.iter().find(|&&rank| rank != group.rank()) {
                let is_idle = !self.blocking && remaining == Duration::MAX;
                let suspicion = Suspicion::Slow { rank, is_idle };
                group.control.investigate(group.clone(), self.call_id, suspicion);
            }
        }
        Ok((self.next_probe - elapsed).min(remaining).min(MAX_SLEEP))
    }

    fn has_parent_failed(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.failure().is_some())
    }

    /// Records whom the call is waiting for, so that the control plane can tell ranks that ask.
    fn publish(&self, group: &GroupState, waiting_on: &[usize]) {
        if self.blocking {
            group.set_waiting_on(waiting_on.to_vec());
        }
    }

    /// Shows the wait to those who look at the job, if it holds the program up. A posted transfer does
    /// so only once the program is known to wait for it.
    fn show(&mut self, group: &GroupState, waiting_on: &[usize], waited: Duration) {
        let is_awaited = self.deferred.as_ref().is_some_and(|start| start.get().is_some());
        if !self.may_idle && (self.blocking || self.call_id.seq.is_some() || is_awaited) {
            let mut wait = self.wait.get_or_insert_with(|| group.waits.add(self.call_id)).lock();
            waiting_on.clone_into(&mut wait.ranks);
            wait.waited = waited;
        }
    }

    /// Logs the end of the call. If it `succeeded`, this also clears the ranks that it has published
    /// as awaited. Those of a failed call stay, because other ranks are still asking about its wait.
    #[inline(always)]
    pub(crate) fn end(&mut self, group: &GroupState, succeeded: bool) {
        if !(succeeded && self.is_instant) {
            self.end_message(group, succeeded.then_some(0));
        }
    }

    /// [`end`](Self::end) for a message, with its size if it has succeeded.
    pub(crate) fn end_message(&mut self, group: &GroupState, bytes: Option<usize>) {
        let succeeded = bytes.is_some();
        match &self.logging {
            Logging::Elsewhere => {}
            Logging::Due(summary) => {
                group.log.add(
                    self.call_id.seq,
                    summary,
                    CallState::ended(succeeded),
                    bytes.unwrap_or(0),
                );
            }
            Logging::Begun(entry) => group.log.end(*entry, Ending { bytes, has_blocked: true }),
        }
        if succeeded && self.next_probe != MAX_SLEEP {
            self.publish(group, &[]);
        }
    }
}
