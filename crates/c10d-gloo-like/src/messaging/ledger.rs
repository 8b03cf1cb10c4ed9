//! The tables that both directions of every link share.

use std::collections::{BTreeMap, HashSet};

use c10d_core::backend::Matcher;
use slab::Slab;

use super::credit::Reserve;
use super::frame::{Envelope, MatchKey};
use super::request::{Ending, Request, Stage, Transfer};

/// A message that came before its receive.
#[derive(Debug)]
pub(super) struct Early {
    pub(super) envelope: Envelope,
    pub(super) body: Body,
    /// When it came.
    pub(super) time: u64,
    /// Whether it takes up its sender's credit. One that a receive has given back does not.
    pub(super) is_charged: bool,
}

#[derive(Debug)]
pub(super) enum Body {
    Held(Vec<u8>),
    /// Some of its chunks are still to come, under this id.
    Arriving(u64),
    Offered(u64),
    /// Unfinished when its sender left, or its socket broke. The entry stays so that its receive
    /// fails, instead of matching the next message.
    Lost,
}

/// How many buffers for early messages are kept for reuse.
const MAX_SPARES: usize = 16;
/// The longest buffer that is kept for reuse.
const MAX_SPARE_LEN: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub(super) requests: Slab<Request>,
    /// The requests of the receives that await a message, and the early messages.
    pub(super) unmatched: Matcher<MatchKey, usize, Early>,
    pub(super) reserve: Reserve,
    /// The groups that are open here, each with the peers that have closed it.
    pub(super) groups: BTreeMap<u64, HashSet<usize>>,
    /// Whether any peer has ever been among those. Until then the express path need not look.
    pub(super) has_heard_of_closing: bool,
    /// The groups from which a request was withdrawn for a fault. Until such a group has failed,
    /// none of its requests may complete. Otherwise the message for the withdrawn receive would
    /// complete the next one.
    pub(super) faulted: HashSet<u64>,
    /// The groups that have lost a message to a broken socket, each with the peer, since this was
    /// last emptied.
    pub(super) severed: Vec<(u64, usize)>,
    /// The tickets of posted requests that have ended since this was last emptied.
    pub(super) ended: Vec<u64>,
    /// Whether anything has happened that a sleeping thread should look at.
    pub(super) changed: bool,
    clock: u64,
    spares: Vec<Vec<u8>>,
}

impl Ledger {
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub(super) fn transfer(&self, id: usize) -> &Transfer<'static> {
        &self.requests[id].transfer
    }

    #[inline]
    pub(super) fn has_faulted(&self, group: u64) -> bool {
        !self.faulted.is_empty() && self.faulted.contains(&group)
    }

    pub(super) fn is_faulted(&self, id: usize) -> bool {
        self.has_faulted(self.transfer(id).key.group)
    }

    /// Ends a request that no queue refers to any more.
    pub(super) fn end(&mut self, id: usize, ending: Ending) {
        self.requests[id].stage = Stage::Idle;
        if self.is_faulted(id) {
            return;
        }
        let request = &mut self.requests[id];
        request.ending = Some(ending);
        if request.is_posted {
            self.ended.push(request.time);
        }
        self.changed = true;
    }

    /// Stops an open group that has lost a message, so that the endpoint can have it failed.
    pub(super) fn sever(&mut self, group: u64, peer: usize) {
        if self.groups.contains_key(&group) {
            self.faulted.insert(group);
            self.severed.push((group, peer));
        }
    }

    /// A buffer of at least `len` bytes.
    pub(super) fn spare(&mut self, len: usize) -> Vec<u8> {
        let fitting = self
            .spares
            .iter()
            .enumerate()
            .filter(|(_, spare)| spare.len() >= len)
            .min_by_key(|(_, spare)| spare.len());
        // A much larger one would hold more memory than the message was given credit for.
        match fitting.filter(|(_, spare)| spare.len() <= 2 * len + 64) {
            Some((index, _)) => self.spares.remove(index),
            None => vec![0; len],
        }
    }

    pub(super) fn recycle(&mut self, buffer: Vec<u8>) {
        if (1..=MAX_SPARE_LEN).contains(&buffer.len()) {
            if self.spares.len() == MAX_SPARES {
                self.spares.remove(0);
            }
            self.spares.push(buffer);
        }
    }
}
