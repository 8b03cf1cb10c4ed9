//! The thread that drives the engine when no caller does.
//!
//! It moves posted transfers, and takes in early messages so that their senders can go on. While
//! callers keep entering the engine it stands by: if it slept in the poller, every message would
//! wake it.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::Result;
use c10d_core::backend::MAX_SLEEP;
use c10d_sys::process;
use parking_lot::MutexGuard;

use super::Endpoint;
use crate::links::local::Lifeline;

/// How long callers must stay away before the thread takes over.
const HANDOVER: Duration = Duration::from_millis(10);
/// While express transfers come this thick and fast, the thread does not sleep in the poller even for
/// posted transfers. It looks after those once in every [`GLANCE`] instead.
const EXPRESS_RUSH: u64 = 8;
const GLANCE: Duration = Duration::from_micros(200);

impl Endpoint {
    /// Starts the thread, unless it runs. It lives as long as the rank does, so it also holds the rank's lifeline.
    pub(crate) fn start_progress(self: &Arc<Self>, lifeline: Option<Lifeline>) -> Result<()> {
        if self.state.lock().progress.is_some() {
            return Ok(());
        }
        let endpoint = self.clone();
        let thread =
            process::spawn("c10d-progress", self.rank.stack_size, move || match lifeline {
                Some(lifeline) => lifeline.hold_during(|| endpoint.run_progress()),
                None => endpoint.run_progress(),
            })?;
        self.state.lock().progress = Some(thread);
        Ok(())
    }

    fn run_progress(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let mut entries_seen = state.entries;
        let mut expressed_seen = state.expressed;
        let mut swept = Instant::now();
        loop {
            // Sweep all links now and then. Callers that never have to sleep read only the links
            // that they are waiting for.
            if swept.elapsed() >= MAX_SLEEP {
                self.sleep(&mut state, Some(Duration::ZERO));
                swept = Instant::now();
            }
            let until_check = self.check_deadlines(&mut state);
            let expressed = state.expressed - mem::replace(&mut expressed_seen, state.expressed);
            let was_entered = state.entries != entries_seen || expressed > 0;
            entries_seen = state.entries;
            let stands_by = state.callers > 0 || (was_entered && state.posted.is_empty());
            let moved = !stands_by && state.engine.progress();
            let entries_before = state.entries;
            self.run_deferred(&mut state);
            if state.stopped {
                return;
            }
            if moved || state.entries != entries_before {
                MutexGuard::bump(&mut state);
            } else if stands_by && (state.callers > 0 || state.posted.is_empty()) {
                let pause = if was_entered { HANDOVER } else { MAX_SLEEP };
                let limit = until_check.map_or(pause, |until_check| until_check.min(pause));
                self.mailbox.standby.wait_for(&mut state, limit);
            } else if expressed >= EXPRESS_RUSH {
                self.mailbox.standby.wait_for(&mut state, GLANCE);
            } else {
                self.sleep(&mut state, until_check);
                swept = Instant::now();
            }
        }
    }
}
