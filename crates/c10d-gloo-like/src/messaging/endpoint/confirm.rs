//! Waiting for the peers' hosts to acknowledge what was sent to them.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::failure::Fault;

use super::{Endpoint, State};
use crate::messaging::engine::Engine;

/// How often the kernel is asked for acknowledgements, which wake no poller.
const ACKNOWLEDGEMENT_POLL: Duration = Duration::from_millis(10);

impl Endpoint {
    /// Waits until the hosts of a group's members have all that it has sent to them.
    pub(crate) fn deliver(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let is_owed = |engine: &Engine, peer| !engine.has_delivered(peer, group.identity.id);
        let ask = |engine: &mut Engine, peer| {
            if is_owed(engine, peer) {
                engine.nudge(peer);
            }
        };
        self.confirm(group, deadline, ask, is_owed)
    }

    /// Waits until each socket to a member of a group has been shown to work, or has been replaced.
    ///
    /// A reset can be lost like any other packet. The end that missed it would find out only by
    /// losing a message.
    pub(crate) fn test_sockets(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        self.confirm(group, deadline, Engine::test_socket, Engine::is_unproven)
    }

    /// Has `ask` prompt each member that is still there, and waits while any `is_awaited`. Both get
    /// ranks in the job.
    fn confirm(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
        ask: impl Fn(&mut Engine, usize),
        is_awaited: impl Fn(&Engine, usize) -> bool,
    ) -> Result<(), Fault> {
        let members = &group.identity.members;
        let is_there = |rank: usize| {
            !group.has_left(rank)
                && (!group.control.is_gone(members[rank]) || group.control.is_barred(members[rank]))
        };
        let state = &mut self.enter().state;
        let awaited: Vec<usize> = group.others().filter(|&rank| is_there(rank)).collect();
        for &rank in &awaited {
            ask(&mut state.engine, members[rank]);
        }
        let awaited = RefCell::new(awaited);
        let outcome = |state: &mut State| {
            let mut awaited = awaited.borrow_mut();
            awaited.retain(|&rank| is_awaited(&state.engine, members[rank]) && is_there(rank));
            awaited.is_empty().then_some(Ok(()))
        };
        let check = |_: &mut State| {
            Ok(deadline.check(group, || awaited.borrow().clone())?.min(ACKNOWLEDGEMENT_POLL))
        };
        self.wait(state, outcome, check)
    }
}
