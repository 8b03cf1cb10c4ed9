//! How algorithms exchange messages.

#![allow(unsafe_code)]

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use c10d_core::call::{HostPayload, Payload};

use super::Outcome;
use super::hosts::Hosts;

/// Sends and receives, each with its peer.
pub(crate) type Transfers<'i, 'b> = &'i mut dyn Iterator<Item = (usize, HostPayload<'b>)>;

/// Messages between the ranks of a group, in order for each pair and tag.
///
/// A step is some transfers that run at once. Each tag has one step under way at most.
pub(crate) trait Network {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;

    /// Starts a step.
    ///
    /// # Safety
    ///
    /// The buffers must stay borrowed until the step is complete or withdrawn.
    unsafe fn post(&self, tag: u32, transfers: Transfers<'_, '_>) -> Outcome;

    /// Whether [`wait`](Self::wait) has seen the step complete.
    fn is_complete(&self, tag: u32) -> bool;

    /// Gives up on a step. The call must fail.
    fn withdraw(&self, tag: u32);

    /// Moves what can be moved without waiting.
    fn progress(&self);

    /// Waits until one more step is complete.
    fn wait(&self) -> Outcome;
}

/// One sequence of steps, which runs beside those of other lanes.
#[derive(Clone, Copy)]
pub(crate) struct Lane<'a> {
    network: &'a dyn Network,
    tag: u32,
    /// If set, the lane's ranks are these hosts, and the rank at this seat of each speaks for it.
    leaders: Option<(&'a Hosts, usize)>,
}

/// Withdraws its step if it is dropped early, as when another lane has failed.
struct Step<'a>(Lane<'a>);

impl Drop for Step<'_> {
    fn drop(&mut self) {
        let Lane { network, tag, .. } = self.0;
        if !network.is_complete(tag) {
            network.withdraw(tag);
        }
    }
}

impl<'a> Lane<'a> {
    pub(crate) fn new(network: &'a dyn Network) -> Self {
        Self { network, tag: 0, leaders: None }
    }

    /// The lane for a call's window with this index. Tags wrap, since few are in use at a time.
    pub(super) fn for_window(self, index: usize) -> Self {
        Self { tag: index as u32, ..self }
    }

    /// This lane among the ranks that have `seat` on their hosts, as this rank must.
    pub(super) fn among(self, hosts: &'a Hosts, seat: usize) -> Self {
        Self { leaders: Some((hosts, seat)), ..self }
    }

    pub(super) fn network(self) -> &'a dyn Network {
        self.network
    }

    pub(super) fn rank(self) -> usize {
        let rank = self.network.rank();
        self.leaders.map_or(rank, |(hosts, _)| hosts.host_of(rank))
    }

    pub(super) fn size(self) -> usize {
        self.leaders.map_or_else(|| self.network.size(), |(hosts, _)| hosts.count())
    }

    /// The rank `distance` after this one, round the group.
    pub(super) fn ahead(self, distance: usize) -> usize {
        (self.rank() + distance) % self.size()
    }

    /// The rank `distance` before this one, round the group. `distance` is at most the group's
    /// size.
    pub(super) fn behind(self, distance: usize) -> usize {
        self.ahead(self.size() - distance)
    }

    /// The other ranks, starting with the next, so that all do not send to the same one first.
    pub(super) fn others(self) -> impl Iterator<Item = usize> {
        (self.rank() + 1..self.size()).chain(0..self.rank())
    }

    /// One step: runs all transfers at once, and ends when they are complete.
    pub(super) async fn exchange<'s, 'r>(
        self,
        sends: impl IntoIterator<Item = (usize, &'s [u8])>,
        recvs: impl IntoIterator<Item = (usize, &'r mut [u8])>,
    ) -> Outcome {
        let Self { network, tag, leaders } = self;
        let rank = |peer| leaders.map_or(peer, |(hosts, seat)| hosts.ranks_on(peer)[seat]);
        let _step = Step(self);
        {
            let sends = sends.into_iter().map(|(to, bytes)| (rank(to), Payload::Send(bytes)));
            let recvs = recvs.into_iter().map(|(from, bytes)| (rank(from), Payload::Recv(bytes)));
            // SAFETY: this future holds the borrows. It ends only once the step is complete, and
            // if it is dropped sooner `_step` withdraws that. No algorithm leaks a future.
            unsafe { network.post(tag, &mut sends.chain(recvs)) }?;
        }
        poll_fn(|_| if network.is_complete(tag) { Poll::Ready(Ok(())) } else { Poll::Pending })
            .await
    }

    pub(super) async fn send(self, to: usize, bytes: &[u8]) -> Outcome {
        self.exchange([(to, bytes)], None).await
    }

    pub(super) async fn recv(self, from: usize, bytes: &mut [u8]) -> Outcome {
        self.exchange(None, [(from, bytes)]).await
    }

    /// Runs an algorithm on this lane's network, and blocks until it ends.
    #[inline]
    pub(crate) fn drive(self, mut algorithm: Pin<&mut impl Future<Output = Outcome>>) -> Outcome {
        loop {
            match poll(algorithm.as_mut()) {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => self.network.wait()?,
            }
        }
    }
}

/// Runs an algorithm up to its next step that is not complete. It needs no waker, since all are
/// polled after each [`Network::wait`].
pub(super) fn poll<F: Future + ?Sized>(algorithm: Pin<&mut F>) -> Poll<F::Output> {
    algorithm.poll(&mut Context::from_waker(Waker::noop()))
}
