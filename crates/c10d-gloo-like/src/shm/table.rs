//! The segment that a group's ranks on one host share: attaching to it, and waiting at it.

use std::io;
use std::sync::{Arc, mpsc};

use c10d_control::handshake::Failure;
use c10d_core::Error;
use c10d_core::backend::{Deadline, GroupState};
use c10d_core::call::Stamp;
use c10d_core::failure::{Fault, Suspicion};
use c10d_sys::process;
use shm_transport::raw::{Arrival, Board, Lifeline, Segment};

use super::connect::fetch;
use crate::collectives::Inboxes;
use crate::messaging::Endpoint;

/// The bytes that a rank publishes per step. Two outboxes and the data that passes through them
/// should stay in its second-level cache, and each other rank's share should be worth a step.
pub(crate) fn capacity(seats: usize) -> usize {
    (seats * 1024).max(256 << 10)
}

/// A segment that is mapped here, before the ranks have agreed on who shares it.
pub(crate) struct Attachment {
    segment: Segment,
    /// Withdraws a leader's offer when dropped.
    _offer: Option<Offer>,
}

struct Offer(Arc<Endpoint>, u64);

impl Drop for Offer {
    fn drop(&mut self) {
        self.0.neighbourhood.offers.lock().remove(&self.1);
    }
}

fn segment_len(seats: usize) -> usize {
    Board::segment_len(seats, capacity(seats))
}

impl Attachment {
    /// Makes a segment for up to `seats` ranks, and hands it to those who ask.
    pub(crate) fn offer(
        endpoint: &Arc<Endpoint>,
        group: &GroupState,
        seats: usize,
    ) -> io::Result<Self> {
        let (segment, handle) = Segment::create(segment_len(seats))?;
        endpoint.neighbourhood.offers.lock().insert(group.identity.id, Arc::new(handle));
        Ok(Self { segment, _offer: Some(Offer(endpoint.clone(), group.identity.id)) })
    }

    /// Asks `leader` for its segment. The inner error means that this rank must do without.
    pub(crate) fn fetch(
        endpoint: &Arc<Endpoint>,
        group: &Arc<GroupState>,
        leader: usize,
        seats: usize,
        deadline: &mut Deadline,
    ) -> Result<io::Result<Self>, Fault> {
        let (done, outcome) = mpsc::channel();
        let (caller, job_rank, id) =
            (endpoint.clone(), group.identity.members[leader], group.identity.id);
        endpoint.node.spawn(async move {
            drop(done.send(fetch(&caller, job_rank, id, segment_len(seats)).await))
        });
        loop {
            endpoint.neighbourhood.check_lifelines(&*endpoint.node);
            return match outcome.recv_timeout(deadline.check(group, || vec![leader])?) {
                Ok(Ok(segment)) => Ok(Ok(Self { segment, _offer: None })),
                Ok(Err(Failure::Gone(reason))) => Ok(Err(io::Error::other(reason))),
                Ok(Err(Failure::Transient(error) | Failure::Fatal(error))) => Ok(Err(error)),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    process::after_sleep().inspect(|hook| hook());
                    continue;
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => Err(Fault::Poisoned),
            };
        }
    }
}

/// A rank's seat at the board. Dropping it tells the others that the rank has left.
#[derive(Debug)]
pub(crate) struct Seat {
    board: Board,
    /// The group's rank at each seat.
    ranks: Vec<usize>,
}

impl Inboxes for Board {
    #[inline]
    fn of(&self, seat: usize) -> &[u8] {
        self.inbox(seat)
    }
}

fn out_of_memory(error: io::Error) -> Fault {
    Error::io("cannot allocate shared memory", error).into()
}

impl Seat {
    /// Seats `ranks`, all of which have attached.
    pub(crate) fn new(
        attachment: Attachment,
        group: &GroupState,
        ranks: &[usize],
    ) -> Result<Self, Fault> {
        let seat = ranks.partition_point(|&rank| rank < group.rank());
        let board = Board::new(attachment.segment, seat, ranks.len(), capacity(ranks.len()))
            .map_err(out_of_memory)?;
        let ringer = board.ringer();
        group.on_failure(move || ringer.ring());
        Ok(Self { board, ranks: ranks.to_vec() })
    }

    /// Has the endpoint watch the other seats' lifelines, and returns the one to hold. For the
    /// job's first group.
    pub(crate) fn share_lifelines(&self, endpoint: &Endpoint) -> Lifeline {
        let others = self.ranks.iter().enumerate().filter(|&(seat, _)| seat != self.seat());
        endpoint.neighbourhood.lifelines.get_or_init(|| {
            others.map(|(seat, &rank)| (rank, self.board.lifeline(seat))).collect()
        });
        self.board.lifeline(self.seat())
    }

    #[inline]
    pub(crate) fn seat(&self) -> usize {
        self.board.seat()
    }

    #[inline]
    pub(crate) fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    #[inline]
    pub(crate) fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault> {
        self.board.reserve(len).map_err(out_of_memory)?;
        Ok(&mut self.board.boxes().0[..len])
    }

    #[inline]
    pub(crate) fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
        let (outbox, board) = self.board.boxes();
        (outbox, board)
    }

    #[inline]
    pub(crate) fn step(
        &mut self,
        stamp: Stamp,
        endpoint: &Endpoint,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        self.board.publish(stamp.0);
        let mut backoff = endpoint.wait_policy.backoff();
        loop {
            match self.board.poll() {
                Arrival::Complete => return Ok(()),
                Arrival::Differs(seat, note) => {
                    return Err(Suspicion::Disagrees {
                        rank: self.ranks[seat],
                        stamp: Stamp(note),
                    }
                    .into());
                }
                Arrival::Awaiting(_) if backoff.snooze() => {}
                Arrival::Awaiting(seat) => self.sleep(seat, endpoint, group, deadline)?,
            }
        }
    }

    #[cold]
    fn sleep(
        &self,
        awaited: usize,
        endpoint: &Endpoint,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        endpoint.neighbourhood.check_lifelines(&*endpoint.node);
        let missing = || (0..self.ranks.len()).filter(|&seat| !self.board.has_published(seat));
        let limit = deadline.check(group, || missing().map(|seat| self.ranks[seat]).collect())?;
        // In this order: a rank that was gone, and has not published since, never will.
        let has_vanished = group.control.is_gone(group.identity.members[self.ranks[awaited]])
            && !self.board.has_published(awaited);
        if let Some(seat) = missing()
            .find(|&seat| self.board.has_deserted(seat))
            .or(has_vanished.then_some(awaited))
        {
            return Err(Suspicion::Gone(self.ranks[seat]).into());
        }
        self.board.sleep(awaited, limit, || group.failure().is_some());
        process::after_sleep().inspect(|hook| hook());
        Ok(())
    }
}
