//! Every small collective on one host, in one step: each rank publishes all of its input, and takes
//! what it needs from the others'. Up to 32 bytes travel in the cache line of the flag.
//!
//! Such a call takes about as long as that line does to cross between cores. Choosing an algorithm,
//! and cutting the buffer into windows and cells, would take longer. So this is one straight function,
//! which is compiled for the real board. It folds in rank order, as the algorithms at the board do.

use c10d_core::call::{Call, Collective, Counts};
use c10d_kernels::{Reducer, Source, copy};

use super::Outcome;
use super::buffers::InOut;
use crate::select::Kind;

/// The most bytes that a rank may have to read from all the others.
const MOST_READ: usize = 4096;
/// What fits beside a flag, and so costs nothing to read.
const BESIDE_FLAG: usize = 32;

/// As much of a [`Board`](super::Board) as a brief call needs.
pub(crate) trait Exchange {
    fn seat(&self) -> usize;

    /// One step, in which this rank publishes `bytes`.
    fn publish(&mut self, bytes: &[u8]) -> Outcome;

    fn inbox(&self, seat: usize) -> &[u8];
}

/// The plan for a brief call.
#[derive(Clone, Copy)]
pub(crate) struct Brief {
    pub(super) kind: Kind,
    /// The length of the full buffer.
    pub(super) bytes: usize,
    /// The length of one rank's block, or of the full buffer if there are no blocks.
    block: usize,
    seats: usize,
}

impl Brief {
    #[inline(always)]
    pub(super) fn of(call: &Call<'_>, seats: usize) -> Option<Self> {
        use Collective::*;
        use Counts::Equal;

        let whole = |kind| (kind, call.output.view().count(), 1);
        let (kind, count, blocks) = match call.collective {
            Barrier => whole(Kind::Barrier),
            Broadcast { .. } => whole(Kind::Broadcast),
            AllReduce { .. } => whole(Kind::AllReduce),
            Reduce { .. } => whole(Kind::Reduce),
            AllGather { counts: Equal(count) } => (Kind::AllGather, count, seats),
            ReduceScatter { counts: Equal(count), .. } => (Kind::ReduceScatter, count, seats),
            AllToAll { send: Equal(count), .. } => (Kind::AllToAll, count, seats),
            _ => return None,
        };
        let block = count * call.unit();
        let bytes = block * blocks;
        (bytes <= BESIDE_FLAG || bytes.saturating_mul(seats) <= MOST_READ).then_some(Self {
            kind,
            bytes,
            block,
            seats,
        })
    }

    #[inline(always)]
    pub(crate) fn run(
        self,
        board: &mut impl Exchange,
        collective: &Collective<'_>,
        mut data: InOut<'_>,
    ) -> Outcome {
        let Self { block, seats, .. } = self;
        let seat = board.seat();
        let of = |seat: usize| seat * block..(seat + 1) * block;
        board.publish(match (collective, &data) {
            (Collective::Broadcast { root }, _) if *root != seat => &[],
            (Collective::Reduce { root, .. }, _) if *root == seat => &[],
            (Collective::AllGather { .. }, InOut::InPlace(buffer)) => &buffer[of(seat)],
            _ => data.input(),
        })?;

        // A rank takes its own part from its input, since the others are reading its outbox.
        let others = (0..seats).filter(|&other| other != seat);
        match collective {
            Collective::Broadcast { root } if *root != seat => {
                copy(data.output(), &board.inbox(*root)[..block]);
            }
            Collective::Reduce { root, .. } if *root != seat => {}
            Collective::AllReduce { reducer } | Collective::Reduce { reducer, .. } => {
                self.fold(board, reducer, data, 0);
            }
            Collective::ReduceScatter { reducer, .. } => {
                let own = match data {
                    InOut::Apart(input, output) => InOut::Apart(&input[of(seat)], output),
                    _ => data.slice(of(seat)),
                };
                self.fold(board, reducer, own, seat * block);
            }
            Collective::AllGather { .. } => {
                let output = data.into_output(of(seat));
                others.for_each(|other| copy(&mut output[of(other)], &board.inbox(other)[..block]));
            }
            Collective::AllToAll { .. } => {
                let (input, output) = data.into_apart();
                copy(&mut output[of(seat)], &input[of(seat)]);
                others
                    .for_each(|other| copy(&mut output[of(other)], &board.inbox(other)[of(seat)]));
            }
            _ => {}
        }
        Ok(())
    }

    /// Folds the block that each seat published at `offset`, with the input of `own` for this one's.
    #[inline(always)]
    fn fold(self, board: &impl Exchange, reducer: &Reducer, mut own: InOut<'_>, offset: usize) {
        let (output, input) = own.parts();
        let (seat, block) = (board.seat(), offset..offset + self.block);
        if self.seats == 2 {
            let theirs = Source::Bytes(&board.inbox(1 - seat)[block]);
            let (first, second) = if seat == 0 { (input, theirs) } else { (theirs, input) };
            return reducer.fold_pair(output, first, second);
        }
        let published = move |other| Source::Bytes(&board.inbox(other)[block.clone()]);
        let source = move |other| if other == seat { input } else { published(other) };
        reducer.fold(output, (0..self.seats).map(source));
    }
}
