//! Closing groups, and shutting down after the last.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::GroupState;
use c10d_sys::process;

use super::Endpoint;

/// How long the last group's close waits for peers to close their ends of the sockets.
const LINGER: Duration = Duration::from_secs(5);

impl Endpoint {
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
