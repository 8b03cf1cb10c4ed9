//! Doing what may block, without being held up by it.

use std::sync::mpsc;
use std::time::Duration;

use super::output::say;
use super::supervisor;

/// Like [`say`], for the thread that must stay free to end the ranks even if the output is stuck.
pub(super) fn say_with_timeout(text: String) {
    run_with_timeout(Duration::from_secs(5), move || say(text));
}

/// Runs `work` on a thread of its own, and waits for it no longer than `limit`.
pub(super) fn run_with_timeout(limit: Duration, work: impl FnOnce() + Send + 'static) {
    let (busy, done) = mpsc::channel::<()>();
    let _ = supervisor::spawn("timed", move || {
        work();
        drop(busy);
    });
    let _ = done.recv_timeout(limit);
}
