//! Waits that allow for the network's delay, and for this process being suspended.

use std::pin::pin;
use std::time::Duration;

use c10d_sys::clock::RunningTime;
use tokio::time::{Instant, timeout};

use super::Plane;

/// The round trips in the longest exchange: three to dial a rank and hear its answer, and as many
/// again if that rank asks a third.
const ROUND_TRIPS: u32 = 6;

impl Plane {
    /// A limit that is `base` where messages take no time.
    pub(super) fn limit(&self, base: Duration) -> Duration {
        base.saturating_add(self.host.round_trip() * ROUND_TRIPS)
    }
}

/// The task's result, unless this process has run for `limit` first.
pub(super) async fn within<T>(limit: Duration, task: impl Future<Output = T>) -> Option<T> {
    let mut task = pin!(task);
    let started = Instant::now();
    let mut running = RunningTime::default();
    loop {
        let left = limit.saturating_sub(running.update(started.elapsed()));
        match timeout(left.min(RunningTime::STEP), &mut task).await {
            Ok(value) => return Some(value),
            Err(_) if left.is_zero() => return None,
            Err(_) => {}
        }
    }
}
