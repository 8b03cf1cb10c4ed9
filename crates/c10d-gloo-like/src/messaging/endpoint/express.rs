//! The fast path for one small message on an idle ring. Setting up a request for such a message
//! would take longer than carrying it to the other process.
//!
//! The frames and the credit are those of the ordinary path, so sender and receiver each choose
//! their path alone. Nothing fails here: anything unusual falls back to the ordinary path.

use c10d_core::backend::GroupState;

use super::Endpoint;
use crate::messaging::inbound::EXPRESS_LIMIT;
use crate::messaging::request::Transfer;

/// How often a receive polls for its message, with the engine locked. That takes a few
/// microseconds.
const POLLS: u32 = 128;
/// The longest send. It needs no read-ahead buffer, so it may be longer than a receive.
const SEND_LIMIT: usize = 64 << 10;

impl Endpoint {
    /// Completes the transfer at once, and returns the length of its message. Otherwise the caller
    /// must run it as a request, which goes on from whatever was read here.
    #[inline(always)]
    pub(crate) fn express(&self, group: &GroupState, transfer: &mut Transfer<'_>) -> Option<usize> {
        let rank = transfer.peer?;
        let limit = if transfer.is_send() { SEND_LIMIT } else { EXPRESS_LIMIT };
        if transfer.payload.bytes().len() > limit {
            return None;
        }
        let state = &mut *self.state.try_lock()?;
        if state.stopped || group.failure().is_some() {
            return None;
        }
        state.expressed += 1;
        let (link, inbound, outbound) = state.engine.idle_ring(rank, transfer.key)?;
        if transfer.is_send() {
            return outbound.express(link, transfer);
        }
        let polls = if self.rank.peers.oversubscribed { 1 } else { POLLS };
        inbound.express(link, outbound, transfer, polls)
    }
}
