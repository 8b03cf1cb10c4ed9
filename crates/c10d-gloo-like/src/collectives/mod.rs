//! The collectives. Each algorithm works on bytes, through a [`Lane`] or a [`Board`].
//!
//! A collective is a folder. Its `mod.rs` has its arguments and its [`table`], and every other file
//! is one algorithm. To add one, write its file and give it a row: `C10D_ALGORITHM`, the
//! `simulation` and the conformance tests all read the tables.
//!
//! An algorithm over messages is an `async fn`, so that the steps of one window read in order while
//! a [`pipeline`] keeps many windows in flight. The calling thread polls it; there is no runtime.
//!
//! Costs are for the busiest rank, with P ranks and N bytes in the full buffer, per window of
//! scratch memory. Every algorithm exchanges something even for an empty buffer, because that is
//! what carries the call's stamp.

pub(crate) mod all_gather;
mod all_reduce;
mod all_to_all;
pub(crate) mod barrier;
mod broadcast;
mod gather;
mod reduce;
mod reduce_scatter;
mod scatter;

mod blocks;
#[cfg(feature = "shm")]
pub(crate) mod brief;
mod buffers;
mod cells;
mod cost;
mod elementwise;
mod fan_in;
mod hierarchy;
mod hosts;
mod lane;
#[cfg_attr(not(feature = "shm"), allow(dead_code, reason = "only a real board lends"))]
mod loans;
mod mover;
mod packing;
mod pipeline;
mod runner;
#[cfg(test)]
mod simulation;
mod table;
mod tree;
mod widened;

use c10d_core::failure::Fault;
use c10d_kernels::{Reducer, Source};

pub(crate) use self::blocks::Blocks;
pub(crate) use self::buffers::{InOut, Sizes};
pub(crate) use self::cells::capacity;
pub(crate) use self::hosts::Hosts;
pub(crate) use self::lane::{Lane, Network, Transfers};
#[cfg(any(test, feature = "shm"))]
pub(crate) use self::loans::Lent;
pub(crate) use self::loans::{Loan, Loans};
pub(crate) use self::mover::Mover;
pub(crate) use self::runner::{Runner, candidates, runnable};

pub(crate) type Outcome = Result<(), Fault>;

/// Memory that the ranks of one host share. Their seats at it are in rank order.
///
/// An algorithm takes one step per outbox of data. Because a rank has two outboxes and uses them in
/// turn, it fills the next while the others still read the last.
pub(crate) trait Board {
    fn seat(&self) -> usize;
    fn seats(&self) -> usize;

    /// The most bytes that a rank can publish in one step.
    fn capacity(&self) -> usize;

    /// The first `len` bytes of what this rank will publish next.
    fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault>;

    /// Publishes the outbox, and waits until every rank has.
    fn step(&mut self) -> Outcome;

    /// The next outbox, and what each seat published in the last step.
    fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes);

    /// What a seat published in the last step.
    fn inbox(&self, seat: usize) -> &[u8];

    /// Lends this rank's buffers to the others in one step, does the `work` on what all have lent,
    /// and ends the loans in another step, which publishes the outbox.
    ///
    /// If any rank cannot lend, it does none of that and returns `false`, on all ranks. That also
    /// holds if some rank has gone straight to an algorithm that lends nothing.
    fn lend(&mut self, loan: &Loan<'_>, work: &mut WorkOnLoans<'_>) -> Result<bool, Fault>;

    /// The fault for a seat that `sent` another number of bytes than this rank `expected`.
    fn length_mismatch(&self, seat: usize, sent: usize, expected: usize) -> Fault;

    /// One step, in which this rank publishes `bytes`.
    fn publish(&mut self, mover: Mover<'_>, bytes: &[u8]) -> Outcome {
        mover.copy(self.outbox(bytes.len())?, bytes);
        self.step()
    }

    /// Folds what the seats published in the last step, in their order, with `own` for this one's.
    fn fold(&mut self, mover: Mover<'_>, reducer: &Reducer, output: &mut [u8], own: Source<'_>) {
        let seat = self.seat();
        let seats = self.seats();
        let len = output.len();
        let source =
            |other| if other == seat { own } else { Source::Bytes(&self.inbox(other)[..len]) };
        mover.fold(reducer, output, None, (0..seats).map(source));
    }
}

pub(crate) type WorkOnLoans<'a> = dyn FnMut(&mut dyn Board, &mut Loans<'_>) -> Outcome + 'a;

/// What the seats of a board published in its last step.
pub(crate) trait Inboxes {
    /// All of a seat's outbox, of which it may have filled only the start.
    fn of(&self, seat: usize) -> &[u8];
}
