//! Getting a group's segment from the leader of a host to its other ranks.

use std::io;
use std::sync::{Arc, mpsc};

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::failure::Fault;
use c10d_sys::process;
use shm_transport::raw::{Board, Segment};

use super::capacity;
use crate::links::local::{self, Offers};
use crate::rank::RankContext;

/// A segment that is mapped here, before the ranks have agreed on who shares it.
pub(crate) struct Attachment {
    pub(super) segment: Segment,
    _offer: Option<Offer>,
}

/// Withdraws a leader's offer when it is dropped.
struct Offer {
    offers: Arc<Offers>,
    group: u64,
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.offers.lock().remove(&self.group);
    }
}

fn segment_len(seats: usize) -> usize {
    Board::segment_len(seats, capacity(seats))
}

impl Attachment {
    /// Makes a segment for up to `seats` ranks, and hands it to those who ask.
    pub(crate) fn offer(rank: &RankContext, group: &GroupState, seats: usize) -> io::Result<Self> {
        let (segment, handle) = Segment::create(segment_len(seats))?;
        let group = group.identity.id;
        rank.offers.lock().insert(group, Arc::new(handle));
        Ok(Self { segment, _offer: Some(Offer { offers: rank.offers.clone(), group }) })
    }

    /// Asks `leader` for its segment. The inner error means that this rank cannot share memory, and
    /// must use messages.
    pub(crate) fn fetch(
        rank: &RankContext,
        group: &Arc<GroupState>,
        leader: usize,
        seats: usize,
        deadline: &mut Deadline,
    ) -> Result<io::Result<Self>, Fault> {
        let (done, outcome) = mpsc::channel();
        let node = rank.node.clone();
        let job_rank = group.identity.members[leader];
        let address = rank.peers.shm_address(job_rank).to_owned();
        let id = group.identity.id;
        rank.node.spawn(async move {
            let fetched = local::fetch(&node, job_rank, &address, id, segment_len(seats)).await;
            let _ = done.send(fetched);
        });
        let fetched = loop {
            rank.check_lifelines();
            let limit = deadline.check(group, || vec![leader])?;
            match outcome.recv_timeout(limit) {
                Ok(fetched) => break fetched,
                Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Fault::Poisoned),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    if let Some(hook) = process::after_sleep() {
                        hook();
                    }
                }
            }
        };
        Ok(fetched.map(|segment| Self { segment, _offer: None }).map_err(io::Error::from))
    }
}
