//! One call in a log.

use super::context::Caller;
use super::record::{CallRecord, CallState};
use crate::call::{Signature, Stamp};

/// What a call asks for. It is packed, since it is copied before anything is sent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Summary {
    /// A collective's stamp. A message has its peer and tag in the place of the last word.
    pub(super) stamp: Stamp,
    /// A digest of the per-rank counts, or 0.
    counts: u64,
}

/// The peer of a receive from any rank.
const ANY_PEER: u32 = u32::MAX;

impl Summary {
    #[inline]
    pub(crate) fn collective(stamp: Stamp, signature: &Signature) -> Self {
        Self { stamp, counts: signature.counts }
    }

    #[inline]
    pub(crate) fn message(signature: &Signature, peer: Option<usize>, tag: u32) -> Self {
        let Stamp([call, count, _]) = Stamp::new(0, signature, 0);
        let peer = peer.map_or(ANY_PEER, |peer| peer as u32);
        Self { stamp: Stamp([call, count, u64::from(peer) << 32 | u64::from(tag)]), counts: 0 }
    }

    pub(super) fn signature(&self) -> Signature {
        let signature = self.stamp.signature().expect("this rank made the stamp");
        Signature { counts: self.counts, ..signature }
    }
}

/// Times are readings of a [`Stopwatch`](c10d_sys::clock::Stopwatch).
#[derive(Clone, Debug, Default)]
pub(super) struct Entry {
    pub(super) summary: Summary,
    /// A collective's number, or 0 for a message.
    pub(super) seq: u64,
    pub(super) state: CallState,
    pub(super) started: u64,
    pub(super) ended: u64,
    pub(super) caller: Caller,
}

impl Entry {
    /// Makes this the entry of a call that the calling thread has just started.
    #[inline]
    pub(super) fn start(&mut self, summary: &Summary, seq: u64, state: CallState, now: u64) {
        self.summary = *summary;
        self.seq = seq;
        self.state = state;
        self.started = now;
        self.ended = now;
        self.caller.update();
    }

    pub(super) fn to_record(&self, group: &str, nanos: impl Fn(u64) -> u64) -> CallRecord {
        let Signature { op, dtype, reduce_op, root, count, counts } = self.summary.signature();
        let route = (self.seq == 0).then_some(self.summary.stamp.0[2]);
        let peer = route.map(|route| (route >> 32) as u32).filter(|&peer| peer != ANY_PEER);
        let labels = self.caller.labels.pairs().into_iter();
        CallRecord {
            group: group.to_owned(),
            seq: (self.seq != 0).then_some(self.seq),
            op: op.to_string(),
            dtype: dtype.to_string(),
            count,
            counts_digest: (counts != 0).then(|| format!("{counts:016x}")),
            reduce_op: reduce_op.map(|op| op.to_string()),
            root: root.map(usize::from),
            peer: peer.map(|peer| peer as usize),
            tag: route.map(|route| route as u32),
            state: self.state,
            start_ns: nanos(self.started),
            end_ns: (self.state != CallState::Started).then(|| nanos(self.ended)),
            thread: self.caller.thread.as_deref().unwrap_or("(exiting)").to_owned(),
            labels: labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
        }
    }
}
