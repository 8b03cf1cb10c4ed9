//! Ending the job when a blocking call outlasts its deadline.
//!
//! MPI has the caller's buffer then, and cannot be made to give it back. All ranks had met just
//! before, so this takes a rank that stops or a link that breaks in the middle of the call.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use c10d_core::Result;
use c10d_core::backend::GroupState;
use c10d_core::call::CallId;
use c10d_core::failure::{Cause, Departure, Suspicion};
use c10d_sys::process;
use parking_lot::{Condvar, Mutex};

/// What a call gets beyond its deadline, or after a failure, before the job is ended for it.
const GRACE: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct BlockingCall {
    pub(crate) call_id: CallId,
    pub(crate) timeout: Duration,
    /// `None` while MPI starts.
    pub(crate) group: Option<Arc<GroupState>>,
}

struct Calls {
    next: u64,
    running: BTreeMap<u64, Running>,
    is_watchdog_asleep: bool,
}

struct Running {
    /// The time until the job is ended for the call. It runs down by the watchdog's ticks and not
    /// by the clock, so that a suspension does not count.
    left: Duration,
    call: BlockingCall,
}

static CALLS: Mutex<Calls> =
    Mutex::new(Calls { next: 0, running: BTreeMap::new(), is_watchdog_asleep: false });
static ENTERED: Condvar = Condvar::new();

impl BlockingCall {
    /// Runs `calls`, which have `left` until their deadline.
    pub(crate) fn run<T>(self, left: Duration, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Entry(u64);

        impl Drop for Entry {
            fn drop(&mut self) {
                CALLS.lock().running.remove(&self.0);
            }
        }

        let _entry = {
            let all = &mut *CALLS.lock();
            all.next += 1;
            all.running.insert(all.next, Running { left: left.saturating_add(GRACE), call: self });
            if std::mem::take(&mut all.is_watchdog_asleep) {
                ENTERED.notify_one();
            }
            Entry(all.next)
        };
        calls()
    }

    /// How much longer the call may be waited for, if its group has failed. After any failure but
    /// a death, the others are probably still in the call and it will end.
    fn time_after_failure(&self) -> Option<Duration> {
        match self.group.as_ref()?.failure()? {
            Cause::Closed => None,
            Cause::Lost { how: Departure::Died, .. } => Some(Duration::ZERO),
            _ => Some(Duration::from_secs(30)),
        }
    }

    fn explain(&self) -> String {
        let Self { call_id, timeout, group } = self;
        let Some(group) = group else {
            return format!(
                "{call_id} timed out after {timeout:?}; check that every rank was started, and calls it"
            );
        };
        let suspicion = Suspicion::Expired {
            timeout: *timeout,
            waiting_on: group.others().collect(),
            roll_call: true,
        };
        group.diagnose(*call_id, &suspicion.into());
        let site = format!("group {}, {call_id}", group.identity.name);
        let cause = group.failure().unwrap_or(&Cause::Closed);
        cause.to_error(&site, &group.identity.members).to_string()
    }
}

/// Starts the thread that keeps the deadlines of all calls, unless it is running already.
pub(crate) fn start_watchdog(stack_size: usize) -> Result<()> {
    static IS_RUNNING: Mutex<bool> = Mutex::new(false);

    let mut is_running = IS_RUNNING.lock();
    if !*is_running {
        process::spawn("c10d-watchdog", stack_size, run_watchdog)?;
        *is_running = true;
    }
    Ok(())
}

pub(crate) fn is_idle() -> bool {
    CALLS.lock().running.is_empty()
}

fn run_watchdog() {
    let mut seen = 0;
    loop {
        thread::sleep(TICK);
        let mut calls = CALLS.lock();
        // Sleep only after a whole tick with no call, so that a busy caller never has to wake us.
        if calls.running.is_empty() && calls.next == seen {
            calls.is_watchdog_asleep = true;
            ENTERED.wait_while(&mut calls, |calls| calls.is_watchdog_asleep);
        }
        seen = calls.next;
        for Running { left, call } in calls.running.values_mut() {
            *left = left.saturating_sub(TICK);
            if let Some(limit) = call.time_after_failure() {
                *left = (*left).min(limit + GRACE);
            }
        }
        let overdue = calls.running.iter().find(|(_, running)| running.left.is_zero());
        if let Some((&number, running)) = overdue {
            let call = running.call.clone();
            drop(calls);
            let reason = call.explain();
            if CALLS.lock().running.contains_key(&number) {
                end_job(&reason);
            }
        }
    }
}

/// Exits without `MPI_Finalize`, which makes the launcher end the other ranks.
pub(crate) fn end_job(reason: &dyn Display) -> ! {
    let line =
        format!("c10d: {reason}\nc10d: MPI cannot withdraw from that call, so the job ends\n");
    let _ = io::stderr().write_all(line.as_bytes());
    // Exit handlers could wait for the call that is stuck.
    process::exit_at_once(1)
}
