//! Waiting without the GIL, while Python's signal handlers still run.

use std::cell::{Cell, RefCell};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use c10d::ProcessGroup;
use c10d_core::backend::MAX_SLEEP;
use pyo3::prelude::*;

use crate::error::raise;

/// A blocking call that this thread is in.
struct Blocked {
    /// What to abort if a handler raises, since a collective cannot be left half done.
    group: Option<ProcessGroup>,
    /// Handlers run only on the main thread. Any other thread that asked for the GIL as the
    /// interpreter ends would be stopped for good, holding the call's locks.
    is_main_thread: bool,
    last_check: Option<Instant>,
    raised: Option<PyErr>,
}

thread_local! {
    static BLOCKED: RefCell<Option<Blocked>> = const { RefCell::new(None) };
    /// Whether this thread is running handlers in the middle of a [`wait`].
    static PAUSED: Cell<bool> = const { Cell::new(false) };
    static IS_MAIN: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Whether the caller is a signal handler that has interrupted a blocking call.
pub(crate) fn has_interrupted_call() -> bool {
    BLOCKED.with_borrow(Option::is_some)
}

/// Whether the caller is a signal handler that has interrupted a blocking call or a [`wait`].
pub(crate) fn is_in_handler() -> bool {
    has_interrupted_call() || PAUSED.get()
}

pub(crate) fn has_raised() -> bool {
    BLOCKED.with_borrow(|blocked| blocked.as_ref().is_some_and(|blocked| blocked.raised.is_some()))
}

pub(crate) fn abort(py: Python<'_>, group: &ProcessGroup, raised: &PyErr) {
    let name = raised.get_type(py).name().map(|name| name.to_string()).unwrap_or_default();
    py.detach(|| group.abort(format_args!("its call was interrupted by {name}")));
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    if let Some(known) = IS_MAIN.get() {
        return Ok(known);
    }
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?.getattr("ident")?;
    let is_main = main.eq(threading.call_method0("get_ident")?)?;
    IS_MAIN.set(Some(is_main));
    Ok(is_main)
}

/// Makes a blocking call, and raises what a signal handler raised meanwhile.
pub(crate) fn block<T: Send>(
    py: Python<'_>,
    group: Option<&ProcessGroup>,
    call: impl FnOnce() -> c10d::Result<T> + Send,
) -> PyResult<T> {
    struct Restore(Option<Blocked>);
    impl Drop for Restore {
        fn drop(&mut self) {
            BLOCKED.set(self.0.take());
        }
    }
    let is_main_thread = is_main_thread(py)?;
    let blocked = Blocked { group: group.cloned(), is_main_thread, last_check: None, raised: None };
    let _restore = Restore(BLOCKED.replace(Some(blocked)));
    let outcome = py.detach(call);
    match BLOCKED.take().and_then(|blocked| blocked.raised) {
        Some(raised) => Err(raised),
        None => outcome.map_err(raise),
    }
}

/// Runs the handlers of pending signals, if this thread has been in [`block`] for a while.
pub(crate) fn check() {
    // If a check is due, gives the group to abort should a handler raise.
    let group_if_due = |blocked: &mut Blocked| {
        let since = *blocked.last_check.get_or_insert_with(Instant::now);
        let is_due =
            blocked.is_main_thread && blocked.raised.is_none() && since.elapsed() >= MAX_SLEEP / 2;
        if !is_due {
            return None;
        }
        blocked.last_check = Some(Instant::now());
        Some(blocked.group.clone())
    };
    // The library also waits while the process exits, when `BLOCKED` may have been destroyed.
    let due =
        BLOCKED.try_with(|blocked| blocked.try_borrow_mut().ok()?.as_mut().and_then(group_if_due));
    let Ok(Some(group)) = due else { return };
    Python::try_attach(|py| {
        let Err(raised) = py.check_signals() else { return };
        if let Some(group) = group {
            abort(py, &group, &raised);
        }
        BLOCKED.with_borrow_mut(|blocked| {
            if let Some(blocked) = blocked {
                blocked.raised = Some(raised);
            }
        });
    });
}

/// Repeats `wait` with short limits until it is `true`. Returns `false` if `timeout` passes first.
pub(crate) fn wait(
    py: Python<'_>,
    timeout: Duration,
    mut wait: impl FnMut(Duration) -> bool + Send,
) -> PyResult<bool> {
    let started = Instant::now();
    let next_limit = || timeout.saturating_sub(started.elapsed()).min(MAX_SLEEP);
    while !py.detach(|| wait(next_limit())) {
        let outer = PAUSED.replace(true);
        let handled = py.check_signals();
        PAUSED.set(outer);
        handled?;
        if started.elapsed() >= timeout {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Waits for what another thread does with `group`. `None` means that it ended without a word.
pub(crate) fn receive<T: Send>(
    py: Python<'_>,
    group: &ProcessGroup,
    reply: Receiver<T>,
) -> PyResult<Option<T>> {
    let mut received = Err(RecvTimeoutError::Timeout);
    let slot = &mut received;
    let has_ended = move |limit| {
        *slot = reply.recv_timeout(limit);
        !matches!(slot, Err(RecvTimeoutError::Timeout))
    };
    wait(py, Duration::MAX, has_ended).inspect_err(|raised| abort(py, group, raised))?;
    Ok(received.ok())
}
