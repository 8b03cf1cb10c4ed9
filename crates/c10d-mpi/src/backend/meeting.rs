//! Meetings: all ranks learn, under the deadline, that all are in the same call.
//!
//! A meeting is a dissemination barrier whose tokens carry the call's stamp. A small call's data rides
//! on the tokens, which makes the meeting an all-gather and leaves nothing for MPI's collective to do.
//!
//! Tokens travel on the job's communicator, which is never freed. A late one for a freed communicator
//! would corrupt the next that MPI gives the same context.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use c10d_core::Result;
use c10d_core::backend::Deadline;
use c10d_core::call::Stamp;
use c10d_core::failure::{Fault, Suspicion};
use c10d_core::ranks::distances;

use super::MpiBackend;
use crate::native::Swap;
use crate::native::tags::{self, OwnTag};
use crate::stall::BlockingCall;

/// How long a rank that has seen all arrive stays in the meeting, whatever happens.
const COMMIT_PERIOD: Duration = Duration::from_millis(250);
/// The most data, of all ranks together, that rides on a meeting.
pub(super) const MAX_RIDING: usize = 16 << 10;
/// How often a round is tested before the wait begins to read the clock and to serve messages.
const QUICK_TESTS: usize = 64;

/// The start of a token: the group's mailbox, the sender's own tag, and the stamp.
type Header = [u64; 5];
const HEADER: usize = size_of::<Header>();

/// Where a group's ranks meet.
#[derive(Debug)]
pub(super) struct Venue {
    swap: Swap,
    tag: OwnTag,
    /// The own tag of each round's sender. The group's first meeting tells them.
    senders_tags: Vec<c_int>,
}

impl Venue {
    pub(super) fn new() -> Result<Self> {
        let swap = Swap::new(HEADER + MAX_RIDING);
        Ok(Self { swap, tag: OwnTag::new()?, senders_tags: Vec::new() })
    }
}

/// What all ranks have brought to a meeting.
pub(super) struct Blocks<'a> {
    /// This rank's block, then the previous rank's, and so on round the group.
    bytes: &'a [u8],
    rank: usize,
    size: usize,
}

impl<'a> Blocks<'a> {
    pub(super) fn in_rank_order(self) -> impl Iterator<Item = &'a [u8]> {
        let Self { bytes, rank, size } = self;
        let len = bytes.len() / size;
        (0..=rank)
            .rev()
            .chain((rank + 1..size).rev())
            .map(move |index| &bytes[index * len..][..len])
    }
}

impl MpiBackend {
    /// Holds a meeting, to which each rank brings a `block` of the length that the stamp implies. A
    /// rank that sees another stamp stops, so nobody gets through.
    pub(super) fn meet<'a>(
        &self,
        venue: &'a mut Venue,
        stamp: Stamp,
        block: &[u8],
        deadline: &mut Deadline,
        committed_until: Option<Instant>,
    ) -> Result<Blocks<'a>, Fault> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let Stamp([first, second, third]) = stamp;
        let header: Header = [self.mailbox, venue.tag.get() as u64, first, second, third];
        let (token, _) = venue.swap.buffers();
        token[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        token[HEADER..][..block.len()].copy_from_slice(block);
        for distance in distances(size) {
            let len = block.len() * distance.min(size - distance);
            self.swap_tokens(venue, distance, len, stamp, deadline, committed_until)
                .inspect_err(|_| venue.swap.abandon())?;
            let (token, theirs) = venue.swap.buffers();
            token[HEADER + distance * block.len()..][..len]
                .copy_from_slice(&theirs[HEADER..][..len]);
        }
        let (token, _) = venue.swap.buffers();
        Ok(Blocks { bytes: &token[HEADER..][..size * block.len()], rank, size })
    }

    /// One round: `len` bytes of blocks go `distance` ranks on, and as many come from that far back.
    fn swap_tokens(
        &self,
        Venue { swap, tag, senders_tags }: &mut Venue,
        distance: usize,
        len: usize,
        stamp: Stamp,
        deadline: &mut Deadline,
        committed_until: Option<Instant>,
    ) -> Result<(), Fault> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        let members = &self.group.identity.members;
        let (comm, sender) = (&*self.job.engine.comm, members[from]);
        let round = distance.ilog2() as usize;
        let [own_tag, senders_tag] = match senders_tags.get(round) {
            Some(&senders_tag) => [tag.get(), senders_tag],
            None => [tags::derived(self.mailbox); 2],
        };
        swap.send(comm, members[to], own_tag, HEADER + len)?;
        swap.receive(comm, sender, senders_tag)?;
        let mut awaited = || {
            let is_sent = swap.is_sent()?;
            let Some(token) = swap.received()? else { return Ok(Some(from)) };
            let [mailbox, told_tag, theirs @ ..]: Header =
                bytemuck::pod_read_unaligned(&token[..HEADER]);
            if mailbox != self.mailbox {
                // It is left over from a group that has failed.
                swap.receive(comm, sender, senders_tag)?;
                return Ok(Some(from));
            }
            if Stamp(theirs) != stamp {
                return Err(Suspicion::Disagrees { rank: from, stamp: Stamp(theirs) }.into());
            }
            if senders_tags.len() == round {
                senders_tags.push(told_tag as c_int);
            }
            Ok::<_, Fault>((!is_sent).then_some(to))
        };
        for _ in 0..QUICK_TESTS {
            if awaited()?.is_none() {
                return Ok(());
            }
        }
        self.wait(deadline, committed_until, |_, waiting_on| {
            waiting_on.extend(awaited()?.map(Some));
            Ok(waiting_on.is_empty().then_some(()))
        })
    }

    /// Makes blocking `calls` once all ranks are certain to.
    ///
    /// One meeting is not enough: a rank may have sent its tokens and then given up, long before
    /// the last rank arrives. Such a rank sends no tokens for the second meeting. So the second
    /// ends on all ranks or on none, unless a rank stalls in the middle of it.
    pub(super) fn run_after_meeting<T>(
        &self,
        venue: &mut Venue,
        stamp: Stamp,
        deadline: &mut Deadline,
        calls: impl FnOnce() -> Result<T>,
    ) -> Result<T, Fault> {
        self.meet(venue, stamp, &[], deadline, None)?;
        if self.group.failure().is_some() {
            return Err(Fault::Poisoned);
        }
        self.meet(venue, stamp, &[], deadline, Some(Instant::now() + COMMIT_PERIOD))?;
        let blocking = BlockingCall {
            call_id: deadline.call_id,
            timeout: deadline.timeout(),
            group: Some(self.group.clone()),
        };
        Ok(blocking.run(deadline.remaining(), calls)?)
    }
}
