//! Probes, and the other calls on a group's early messages.

use std::iter;
use std::sync::Arc;
use std::time::Instant;

use c10d_core::backend::{Arrival, Deadline, GroupState, MAX_SLEEP, Patience, Pattern};
use c10d_core::call::{Channel, Stamp};
use c10d_core::failure::{Fault, Suspicion};

use super::{Endpoint, State, is_gone};
use crate::messaging::frame::{Envelope, MatchKey};
use crate::messaging::request::Transfer;

impl State {
    /// The oldest message of each tag that fits.
    fn heads(&self, group: &GroupState, pattern: Pattern) -> impl Iterator<Item = Arrival> {
        let [first, last] = pattern.tags().map(|tag| MatchKey {
            group: group.identity.id,
            channel: Channel::User,
            tag,
        });
        let peer = pattern.source.map(|rank| group.identity.members[rank]);
        self.engine.ledger.unmatched.heads(first..=last, peer).filter_map(|(peer, time, early)| {
            let Envelope { key: MatchKey { channel, tag, .. }, stamp, len } = early.envelope;
            let dtype = stamp.signature()?.dtype;
            Some(Arrival {
                source: group.rank_of(peer)?,
                channel,
                tag,
                dtype,
                count: len.checked_div(dtype.size())?,
                time,
            })
        })
    }
}

impl Endpoint {
    pub(crate) fn peek(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        pattern: Pattern,
        mut patience: Patience<'_>,
    ) -> Result<Option<Arrival>, Fault> {
        let peer = pattern.source.map(|rank| group.identity.members[rank]);
        let until = if let Patience::Until(until) = patience { until } else { None };
        let left =
            || until.map_or(MAX_SLEEP, |until| until.saturating_duration_since(Instant::now()));
        let mut found = None;
        let outcome = |state: &mut State| {
            if state.stopped || group.failure().is_some() {
                return Some(Err(Fault::Poisoned));
            }
            found = state.heads(group, pattern).min_by_key(|arrival| arrival.time);
            (found.is_some() || left().is_zero()).then_some(Ok(()))
        };
        let check = |state: &mut State| match (&mut patience, pattern.source.zip(peer)) {
            (Patience::Until(_), _) => {
                self.rank.check_lifelines();
                Ok(left())
            }
            (_, Some((rank, peer))) if is_gone(&state.engine, group, peer) => {
                Err(Suspicion::Gone(rank).into())
            }
            (Patience::Deadline(deadline), _) => {
                self.check_waits(&mut state.engine, group, deadline, |_| {
                    vec![(Channel::User, peer)]
                })
            }
        };
        let state = &mut self.enter().state;
        state.engine.begin_wait(peer);
        let waited = self.wait(state, outcome, check);
        state.engine.ledger.unmatched.end_wait(peer);
        waited.map(|()| found)
    }

    /// Runs a receive if it would get the message of this `time`, and tells whether it did.
    pub(crate) fn take(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        time: u64,
        receive: Transfer<'_>,
        deadline: &mut Deadline,
    ) -> Result<bool, Fault> {
        let guard = self.enter();
        let next = guard.state.engine.ledger.unmatched.next_message(receive.key, receive.peer);
        if next.is_none_or(|(_, next)| next != time) {
            return Ok(false);
        }
        self.run_entered(guard, group, deadline, iter::once(receive), |_, _| {}).map(|()| true)
    }

    pub(crate) fn put_back(self: &Arc<Self>, group: &GroupState, arrival: Arrival, bytes: Vec<u8>) {
        let Arrival { source, channel, tag, dtype, time, .. } = arrival;
        let key = MatchKey { group: group.identity.id, channel, tag };
        let envelope = Envelope { key, stamp: Stamp::message(dtype), len: bytes.len() };
        self.update(|state| {
            state.engine.put_back(group.identity.members[source], envelope, time, bytes)
        });
    }

    pub(crate) fn tags(&self, group: &GroupState, source: Option<usize>) -> Vec<u32> {
        self.state
            .lock()
            .heads(group, Pattern { source, tag: None })
            .map(|arrival| arrival.tag)
            .collect()
    }
}
