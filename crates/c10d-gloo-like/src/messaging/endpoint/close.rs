//! Closing groups without losing what they sent, and shutting down after the last.

use std::cell::RefCell;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::failure::Fault;
use c10d_sys::process;

use super::{Endpoint, State};

/// How long the last group's close waits for peers to close their ends of the sockets.
const LINGER: Duration = Duration::from_secs(5);
/// How often a closing group asks the kernel for acknowledgements, which wake no poller.
const ACKNOWLEDGEMENT_POLL: Duration = Duration::from_millis(10);

impl Endpoint {
    /// Waits until the hosts of a group's members have all that it has sent to them.
    pub(crate) fn deliver(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let members = &group.identity.members;
        let is_owed = |state: &State, rank: usize| {
            !state.engine.has_delivered(members[rank], group.identity.id)
                && !group.has_left(rank)
                && (!group.control.is_gone(members[rank]) || group.control.is_barred(members[rank]))
        };
        let state = &mut self.enter().state;
        let owed: Vec<usize> = group.others().filter(|&rank| is_owed(state, rank)).collect();
        for &rank in &owed {
            state.engine.nudge(members[rank]);
        }
        let owed = RefCell::new(owed);
        let outcome = |state: &mut State| {
            owed.borrow_mut().retain(|&rank| is_owed(state, rank));
            owed.borrow().is_empty().then_some(Ok(()))
        };
        let check = |_: &mut State| {
            Ok(deadline.check(group, || owed.borrow().clone())?.min(ACKNOWLEDGEMENT_POLL))
        };
        self.wait(state, outcome, check)
    }

    /// Forgets a group. With the last one, the endpoint shuts down.
    pub(crate) fn close_group(self: &Arc<Self>, group: &GroupState, is_clean: bool) {
        let recipients = if is_clean { &group.identity.members[..] } else { &[] };
        let is_last = self.update(|state| {
            state.fail_posted(group.identity.id);
            state.engine.close_group(group.identity.id, recipients);
            state.engine.ledger.groups.is_empty() && !mem::replace(&mut state.stopped, true)
        });
        if is_last {
            self.shut_down();
        }
    }

    fn shut_down(self: &Arc<Self>) {
        self.mailbox.close();
        let progress = self.state.lock().progress.take();
        self.mailbox.standby.notify_one();
        if let Some(thread) = progress {
            process::join(thread);
        }

        let mut guard = self.enter();
        let until = Instant::now() + LINGER;
        guard.state.engine.say_finished();
        while guard.state.engine.half_close()
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            self.sleep(&mut guard.state, Some(left));
        }
        guard.state.engine.end_all();
    }
}
