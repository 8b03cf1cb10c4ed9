//! Ending the job when a blocking call outlasts its deadline.
//!
//! MPI has the caller's buffer then, and cannot be made to give it back. All ranks had met just
//! before, so this takes a rank that stops or a link that breaks in the middle of the call.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use c10d_core::Result;
use c10d_core::cause::{Cause, Departure, Subject};
use c10d_core::control::Suspicion;
use c10d_core::process::{self, DEFAULT_STACK_SIZE};
use c10d_core::state::GroupState;
use parking_lot::{Condvar, Mutex};

/// What a call gets beyond its deadline, or after a death, before the job is ended for it.
const GRACE: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct Blocking {
    pub(crate) subject: Subject,
    pub(crate) timeout: Duration,
    /// `None` while MPI starts.
    pub(crate) group: Option<Arc<GroupState>>,
}

struct Calls {
    next: u64,
    /// Each with the time at which its grace starts.
    running: BTreeMap<u64, (Option<Instant>, Blocking)>,
    is_dozing: bool,
}

static CALLS: Mutex<Calls> =
    Mutex::new(Calls { next: 0, running: BTreeMap::new(), is_dozing: false });
static ENTERED: Condvar = Condvar::new();

impl Blocking {
    /// Runs `calls`, which have `left` until their deadline.
    pub(crate) fn run<T>(self, left: Duration, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Entry(u64);

        impl Drop for Entry {
            fn drop(&mut self) {
                CALLS.lock().running.remove(&self.0);
            }
        }

        static WATCHDOG: OnceLock<Result<()>> = OnceLock::new();
        WATCHDOG
            .get_or_init(|| process::spawn("c10d-watchdog", DEFAULT_STACK_SIZE, watch).map(drop))
            .clone()?;
        let _entry = {
            let all = &mut *CALLS.lock();
            all.next += 1;
            all.running.insert(all.next, (Instant::now().checked_add(left), self));
            if std::mem::take(&mut all.is_dozing) {
                ENTERED.notify_one();
            }
            Entry(all.next)
        };
        calls()
    }

    fn has_lost_a_rank(&self) -> bool {
        let cause = self.group.as_ref().and_then(|group| group.failure());
        matches!(cause, Some(Cause::Lost { how: Departure::Died, .. }))
    }

    fn explain(&self) -> String {
        let Self { subject, timeout, group } = self;
        let Some(group) = group else {
            return format!(
                "{subject} timed out after {timeout:?}; check that every rank was started, and calls it"
            );
        };
        let suspicion = Suspicion::Expired {
            timeout: *timeout,
            waiting_on: group.others().collect(),
            roll_call: true,
        };
        group.settle(*subject, &suspicion.into());
        let site = format!("group {}, {subject}", group.identity.name);
        group
            .failure()
            .unwrap_or(&Cause::Closed)
            .to_error(&site, &group.identity.members)
            .to_string()
    }
}

fn watch() {
    let mut seen = 0;
    loop {
        thread::sleep(TICK);
        let mut calls = CALLS.lock();
        // It sleeps once a whole tick has seen no call, so that a busy caller never has to wake it.
        if calls.running.is_empty() && calls.next == seen {
            calls.is_dozing = true;
            ENTERED.wait_while(&mut calls, |calls| calls.is_dozing);
        }
        seen = calls.next;
        let now = Instant::now();
        for (due, _) in calls.running.values_mut().filter(|(_, call)| call.has_lost_a_rank()) {
            *due = Some(due.map_or(now, |due| due.min(now)));
        }
        let overdue =
            calls.running.values().find(|(due, _)| due.is_some_and(|due| now > due + GRACE));
        if let Some((_, call)) = overdue.cloned() {
            drop(calls);
            end_job(&call.explain());
        }
    }
}

/// Exits without `MPI_Finalize`, which makes the launcher end the other ranks.
#[allow(unsafe_code)]
pub(crate) fn end_job(reason: &dyn Display) -> ! {
    let line =
        format!("c10d: {reason}\nc10d: MPI cannot withdraw from that call, so the job ends\n");
    let _ = io::stderr().write_all(line.as_bytes());
    // SAFETY: it has no preconditions. Exit handlers could wait for the call that is stuck.
    unsafe { libc::_exit(1) }
}
