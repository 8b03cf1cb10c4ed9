//! Getting a segment from the rank that made it to its neighbours.

use std::io;
use std::sync::{Arc, mpsc};

use c10d_control::handshake::Purpose;
use c10d_core::backend::{Deadline, GroupState};
use c10d_core::failure::Fault;
use c10d_sys::process;
use shm_transport::raw::{Board, Segment};

use crate::collectives::capacity;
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

fn segment_len(rank: &RankContext, seats: usize) -> usize {
    Board::segment_len(seats, capacity(seats, rank.choices.threads))
}

impl Attachment {
    /// Makes a segment for up to `seats` ranks, and hands it to those who ask.
    pub(crate) fn offer(rank: &RankContext, group: &GroupState, seats: usize) -> io::Result<Self> {
        let (segment, handle) = Segment::create(segment_len(rank, seats))?;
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
        let wanted = (Purpose::Segment(group.identity.id), segment_len(rank, seats));
        let fetched = fetch(rank, group, leader, wanted, deadline)?;
        Ok(fetched.map(|segment| Self { segment, _offer: None }))
    }
}

/// Asks the group's rank `owner` for a segment of `len` bytes, and maps it. The inner error is no
/// fault of the call: it only means that this rank must do without the segment.
pub(super) fn fetch(
    rank: &RankContext,
    group: &Arc<GroupState>,
    owner: usize,
    (purpose, len): (Purpose, usize),
    deadline: &mut Deadline,
) -> Result<io::Result<Segment>, Fault> {
    let (done, outcome) = mpsc::channel();
    let node = rank.node.clone();
    let job_rank = group.identity.members[owner];
    let address = rank.peers.shm_address(job_rank).to_owned();
    rank.node.spawn(async move {
        let _ = done.send(local::fetch(&node, job_rank, &address, purpose, len).await);
    });
    loop {
        rank.check_lifelines();
        let limit = deadline.check(group, || vec![owner])?;
        match outcome.recv_timeout(limit) {
            Ok(fetched) => return Ok(fetched.map_err(io::Error::from)),
            Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Fault::Poisoned),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                if let Some(hook) = process::after_sleep() {
                    hook();
                }
            }
        }
    }
}
