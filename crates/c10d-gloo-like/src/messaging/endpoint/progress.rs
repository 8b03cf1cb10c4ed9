//! The thread that drives the engine when no caller does.
//!
//! It moves posted transfers, and takes in early messages so that their senders can go on. While
//! callers keep coming it stays out of the way: were it polling, every message would wake it.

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

impl Endpoint {
    /// Starts the thread. It lives as long as the rank does, so it also holds the rank's lifeline.
    pub(crate) fn start_progress(self: &Arc<Self>, lifeline: Option<Lifeline>) -> Result<()> {
        let endpoint = self.clone();
        let thread =
            process::spawn("c10d-progress", self.rank.stack_size, move || match lifeline {
                Some(lifeline) => lifeline.hold_during(|| endpoint.keep_moving()),
                None => endpoint.keep_moving(),
            })?;
        self.state.lock().progress = Some(thread);
        Ok(())
    }

    fn keep_moving(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let (mut visits, mut swept) = (state.visits, Instant::now());
        loop {
            // Callers that never have to sleep read only the links that they are waiting for.
            if swept.elapsed() >= MAX_SLEEP {
                self.sleep(&mut state, Some(Duration::ZERO));
                swept = Instant::now();
            }
            let review = self.review(&mut state);
            let was_visited = std::mem::replace(&mut visits, state.visits) != state.visits;
            let stands_by = state.callers > 0 || (was_visited && state.posted.is_empty());
            let moved = !stands_by && state.engine.progress();
            let visits_before = state.visits;
            self.run_deferred(&mut state);
            if state.stopped {
                return;
            }
            if moved || state.visits != visits_before {
                MutexGuard::bump(&mut state);
            } else if stands_by && (state.callers > 0 || state.posted.is_empty()) {
                let pause = if was_visited { HANDOVER } else { MAX_SLEEP };
                self.standby.wait_for(&mut state, review.map_or(pause, |review| review.min(pause)));
            } else {
                self.sleep(&mut state, review);
                swept = Instant::now();
            }
        }
    }
}
