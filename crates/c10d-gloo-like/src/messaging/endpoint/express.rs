//! A short cut for one small message on an idle ring, which would otherwise spend longer becoming a
//! request than crossing to the other process.
//!
//! The frames and the credit are the same, so each side may take either way. Whatever is unusual
//! makes the short cut step aside, and nothing fails here.

use c10d_core::backend::GroupState;

use super::Endpoint;
use crate::messaging::inbound::EXPRESS_LIMIT;
use crate::messaging::request::Transfer;

/// How often a receive looks for its message, with the engine locked: a few microseconds.
const LOOKS: u32 = 128;

impl Endpoint {
    /// Completes the transfer at once, and returns the length of its message. Otherwise
    /// the caller must run it as a request, which takes up whatever was read here.
    #[inline]
    pub(crate) fn express(&self, group: &GroupState, transfer: &mut Transfer<'_>) -> Option<usize> {
        let rank = transfer.peer.filter(|_| transfer.payload.bytes().len() <= EXPRESS_LIMIT)?;
        let state = &mut *self.state.try_lock()?;
        if state.callers > 0
            || !state.posted.is_empty()
            || state.stopped
            || group.failure().is_some()
        {
            return None;
        }
        state.visits += 1;
        let (link, inbound, outbound) = state.engine.idle_ring(rank, transfer.key.group)?;
        if transfer.is_send() {
            return outbound.express(link, transfer);
        }
        let looks = if self.rank.peers.crowded { 1 } else { LOOKS };
        inbound.express(link, outbound, transfer, looks)
    }
}
