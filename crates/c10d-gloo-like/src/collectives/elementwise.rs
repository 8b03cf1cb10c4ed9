//! All-reduce, reduce and broadcast on lent buffers.

#![allow(unsafe_code)]

use std::ops::Range;

use c10d_core::failure::Fault;
use c10d_kernels::{Reducer, Source, copy};

use super::blocks::{Blocks, clip};
use super::buffers::InOut;
use super::loans::{Loan, Loans};
use super::{Board, Mover};

/// A multiple of every reducible type's size.
const UNIT: usize = 16;
/// How much is folded before it is copied to the other ranks, so that it is still in the first-level
/// cache.
const PIECE: usize = 16 << 10;

/// A collective in which each byte of the result comes from the same offset of the inputs.
#[derive(Clone, Copy)]
pub(super) enum Elementwise {
    AllReduce(Reducer),
    Reduce(Reducer, usize),
    Broadcast(usize),
}

impl Elementwise {
    /// Each rank works out one slice of the result, and writes it to all that want it. The first and
    /// the last rank also publish the two ragged ends. Returns `false` if some rank could not lend.
    pub(super) fn run(
        self,
        board: &mut dyn Board,
        mover: Mover<'_>,
        data: &mut InOut<'_>,
    ) -> Result<bool, Fault> {
        let (seat, seats, len) = (board.seat(), board.seats(), data.len());
        let mut ends = [(0, 0..0), (seats - 1, 0..0)];
        let is_done = board.lend(&Loan::of(data), &mut |board, loans| {
            let body = self.body(loans, len);
            [ends[0].1, ends[1].1] = [0..body.start, body.end..len];
            for (_, end) in ends.iter().filter(|(owner, end)| *owner == seat && !end.is_empty()) {
                // SAFETY: nothing writes to the ends before the last step, and an outbox is not lent.
                unsafe { self.compute(loans, end, None, board.outbox(end.len())?, None) };
            }
            let slice = Blocks::divide(body.len().next_multiple_of(128), 128, seats).of(seat);
            let slice = clip(&(body.start + slice.start..body.start + slice.end), body.end);
            // SAFETY: the parts are disjoint, and `loans` is borrowed mutably here.
            mover.divide(slice, |part| unsafe { self.spread(loans, part) });
            Ok(())
        })?;
        if is_done && data.has_output() {
            for (owner, end) in ends {
                copy(&mut data.output()[end.clone()], &board.inbox(owner)[..end.len()]);
            }
        }
        Ok(is_done)
    }

    /// The seats that want the result, starting with this rank's.
    fn targets(self, loans: &Loans<'_>) -> impl Iterator<Item = usize> + use<> {
        (loans.own..loans.seats()).chain(0..loans.own).filter(move |&seat| match self {
            Self::AllReduce(_) => true,
            Self::Reduce(_, root) => seat == root,
            Self::Broadcast(root) => seat != root,
        })
    }

    /// The whole elements that lie in whole pages of every output.
    fn body(self, loans: &Loans<'_>, len: usize) -> Range<usize> {
        let common = |a: Range<usize>, b: Range<usize>| a.start.max(b.start)..a.end.min(b.end);
        let body = self.targets(loans).map(|seat| loans.writable(seat)).fold(0..len, common);
        let start = body.start.next_multiple_of(UNIT).min(len);
        start..(body.end / UNIT * UNIT).max(start)
    }

    /// Writes a `range` of the result to all that want it.
    ///
    /// # Safety
    ///
    /// Nothing else in this process may use that range of any loan meanwhile.
    unsafe fn spread(self, loans: &Loans<'_>, range: Range<usize>) {
        for start in range.clone().step_by(PIECE) {
            let piece = clip(&(start..start + PIECE), range.end);
            // SAFETY: each seat's output is borrowed once, and `compute` is told whose it is given.
            let output = |seat| (seat, unsafe { loans.output(seat, &piece) });
            let mut outputs = self.targets(loans).map(output);
            let (seat, first) = outputs.next().expect("some rank wants the result");
            // SAFETY: the other outputs are borrowed only after this returns.
            unsafe { self.compute(loans, &piece, Some(seat), first, outputs.next()) };
            outputs.for_each(|(_, output)| copy(output, first));
        }
    }

    /// Works out a `range` of the result in `first`, which may be the output of an `owner`, and in a
    /// `second` seat's output.
    ///
    /// # Safety
    ///
    /// Apart from those two, nothing in this process may write to that range of any loan meanwhile.
    unsafe fn compute(
        self,
        loans: &Loans<'_>,
        range: &Range<usize>,
        owner: Option<usize>,
        first: &mut [u8],
        second: Option<(usize, &mut [u8])>,
    ) {
        let (second_owner, second) = second.unzip();
        // SAFETY: below, this is called only for inputs that are neither of the two outputs.
        let input = |seat| unsafe { loans.input(seat, range) };
        match self {
            Self::Broadcast(root) => {
                [Some(first), second].into_iter().flatten().for_each(|to| copy(to, input(root)));
            }
            Self::AllReduce(reducer) | Self::Reduce(reducer, _) => {
                let source = |seat| match Some(seat).filter(|&seat| loans.is_in_place(seat)) {
                    Some(seat) if owner == Some(seat) => Source::Output,
                    Some(seat) if second_owner == Some(seat) => Source::Copy,
                    _ => Source::Bytes(input(seat)),
                };
                reducer.fold_and_copy(first, second, (0..loans.seats()).map(source));
            }
        }
    }
}
