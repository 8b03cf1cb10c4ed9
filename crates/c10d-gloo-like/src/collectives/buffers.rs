//! The memory that an algorithm works on: the caller's, and the group's scratch.

use std::iter;
use std::ops::Range;

use c10d_kernels::{Source, copy};

use super::blocks::{Blocks, clip, windows};

/// An input and an output, which may be one buffer.
#[derive(Debug)]
pub(crate) enum InOut<'a> {
    InPlace(&'a mut [u8]),
    Apart(&'a [u8], &'a mut [u8]),
    /// This rank gets no result.
    Input(&'a [u8]),
}

impl<'a> InOut<'a> {
    #[inline]
    pub(super) fn input(&self) -> &[u8] {
        match self {
            Self::InPlace(buffer) => buffer,
            Self::Apart(input, _) | Self::Input(input) => input,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.input().len()
    }

    pub(super) fn has_output(&self) -> bool {
        !matches!(self, Self::Input(_))
    }

    pub(super) fn output(&mut self) -> &mut [u8] {
        self.parts().0
    }

    /// The output, and the input in the form that a fold into that output needs.
    #[inline]
    pub(super) fn parts(&mut self) -> (&mut [u8], Source<'_>) {
        match self {
            Self::InPlace(buffer) => (buffer, Source::Output),
            Self::Apart(input, output) => (output, Source::Bytes(input)),
            Self::Input(input) => (&mut [], Source::Bytes(input)),
        }
    }

    /// The same range of an input and an output that are equally long.
    #[inline]
    pub(super) fn slice(&mut self, range: Range<usize>) -> InOut<'_> {
        match self {
            Self::InPlace(buffer) => InOut::InPlace(&mut buffer[range]),
            Self::Apart(input, output) => InOut::Apart(&input[range.clone()], &mut output[range]),
            Self::Input(input) => InOut::Input(&input[range]),
        }
    }

    /// Takes the first `len` bytes off an input and an output that are equally long.
    fn split_off(&mut self, len: usize) -> Self {
        const SHORT: &str = "the windows lie within the buffer";
        match self {
            Self::InPlace(buffer) => Self::InPlace(buffer.split_off_mut(..len).expect(SHORT)),
            Self::Apart(input, output) => Self::Apart(
                input.split_off(..len).expect(SHORT),
                output.split_off_mut(..len).expect(SHORT),
            ),
            Self::Input(input) => Self::Input(input.split_off(..len).expect(SHORT)),
        }
    }

    /// Cuts the buffers into windows of `step` bytes. Empty ones give one empty window.
    pub(super) fn windows(mut self, step: usize) -> impl ExactSizeIterator<Item = Self> {
        windows(self.len(), step).map(move |window| self.split_off(window.len()))
    }

    /// The windows of `blocks`, each with its piece of these buffers, which are one of the blocks.
    pub(super) fn pieces(
        mut self,
        blocks: Blocks<'_>,
        step: usize,
    ) -> impl ExactSizeIterator<Item = (Range<usize>, Self)> + use<'a> {
        let len = self.len();
        blocks.windows(step).map(move |window| {
            let piece = self.split_off(clip(&window, len).len());
            (window, piece)
        })
    }

    pub(super) fn keep_output_if(self, keep: bool) -> Self {
        match self {
            _ if keep => self,
            Self::InPlace(input) => Self::Input(input),
            Self::Apart(input, _) | Self::Input(input) => Self::Input(input),
        }
    }

    /// The output, with the input copied to `at` in it.
    pub(super) fn into_output(self, at: Range<usize>) -> &'a mut [u8] {
        match self {
            Self::InPlace(buffer) => buffer,
            Self::Apart(input, output) => {
                copy(&mut output[at], input);
                output
            }
            Self::Input(_) => &mut [],
        }
    }

    /// The two buffers of a call that has no in-place form.
    pub(super) fn into_apart(self) -> (&'a [u8], &'a mut [u8]) {
        match self {
            Self::Apart(input, output) => (input, output),
            _ => unreachable!("the group passes this collective an input and an output"),
        }
    }

    /// Sets this rank's block apart from the rest of the input. A separate output is either that
    /// block alone, or as long as the input.
    pub(super) fn split(self, blocks: Blocks<'a>, rank: usize) -> (Others<'a>, Self) {
        let own = blocks.of(rank);
        let (before, block, after): (&[u8], _, &[u8]) = match self {
            Self::InPlace(buffer) => {
                let (head, after) = buffer.split_at_mut(own.end);
                let (before, block) = head.split_at_mut(own.start);
                (before, Self::InPlace(block), after)
            }
            Self::Apart(input, output) => {
                let output =
                    if output.len() == input.len() { &mut output[own.clone()] } else { output };
                (&input[..own.start], Self::Apart(&input[own.clone()], output), &input[own.end..])
            }
            Self::Input(input) => {
                (&input[..own.start], Self::Input(&input[own.clone()]), &input[own.end..])
            }
        };
        (Others { before, after, blocks, rank }, block)
    }
}

/// The input blocks that belong to other ranks.
#[derive(Clone, Copy)]
pub(super) struct Others<'a> {
    before: &'a [u8],
    after: &'a [u8],
    pub(super) blocks: Blocks<'a>,
    rank: usize,
}

impl<'a> Others<'a> {
    /// The addresses of the whole input, with this rank's block.
    pub(super) fn addresses(&self) -> Range<usize> {
        self.before.as_ptr_range().start.expose_provenance()
            ..self.after.as_ptr_range().end.expose_provenance()
    }

    pub(super) fn piece(&self, rank: usize, window: &Range<usize>) -> &'a [u8] {
        let piece = self.blocks.piece(rank, window);
        if rank < self.rank {
            return &self.before[piece];
        }
        let skipped = self.blocks.of(self.rank).end;
        &self.after[piece.start - skipped..piece.end - skipped]
    }

    /// The part of any rank's block that falls into `window`. This rank's part is the input of
    /// `own`, which must already be cut to the window.
    pub(super) fn piece_or<'b>(
        &'b self,
        own: &'b InOut<'_>,
        rank: usize,
        window: &Range<usize>,
    ) -> &'b [u8] {
        if rank == self.rank { own.input() } else { self.piece(rank, window) }
    }
}

/// How large messages are cut up. It is the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The longest message of a pipeline: long enough to hide the cost of a step, and short enough
    /// to be reduced while it is still in the cache.
    pub(crate) segment: usize,
    /// The most bytes that one layer of an algorithm stages at a time in one lane.
    pub(crate) window: usize,
    /// A direct algorithm leaves ranks without a block rather than cut shorter ones than this.
    pub(crate) least_block: usize,
    /// The most windows in flight. With a segment for each, that is what 100 Gbit/s carry in 330 µs.
    pub(crate) lanes: usize,
    /// Fewer lanes run if they would take more scratch memory than this.
    pub(crate) scratch: usize,
}

impl Sizes {
    /// For a group on several hosts.
    pub(crate) fn across_hosts(ranks: usize) -> Self {
        // A window holds at least one element, widened, for each rank.
        let window = (ranks * (64 << 10)).clamp(512 << 10, 2 << 20).max(ranks * 32);
        Self { segment: 256 << 10, window, least_block: 4 << 10, lanes: 16, scratch: 16 << 20 }
    }

    /// Within a host there is no latency to hide, and more in flight only falls out of the cache.
    pub(crate) fn on_one_host(ranks: usize) -> Self {
        let across = Self::across_hosts(ranks);
        Self { segment: 512 << 10, window: across.window.max(2 << 20), lanes: 1, ..across }
    }

    /// The length of a piece such that `count` of them fit a window: a multiple of 16, and so of
    /// every reducible type's size.
    pub(crate) fn piece(&self, count: usize) -> usize {
        (self.window / count).min(self.segment) / 16 * 16
    }

    /// The `least` to [share out](Blocks::share_out), such that `count` of the blocks fit a window.
    pub(super) fn least(&self, count: usize) -> usize {
        self.least_block.min(self.piece(count) / 2)
    }
}

/// What is left of the group's scratch memory.
pub(super) struct Scratch<'a> {
    /// For the present lane.
    bytes: &'a mut [u8],
    /// Equal parts for the further lanes that may run.
    others: &'a mut [u8],
    lanes: usize,
    pub(super) sizes: Sizes,
}

impl<'a> Scratch<'a> {
    /// What a lane is lent beyond an algorithm's stated need, since [`take`](Self::take) rounds up.
    const PADDING: usize = 8 * 64;

    /// The memory of one lane of an algorithm with this `need`, and how many lanes there are.
    fn layout(need: usize, sizes: Sizes) -> (usize, usize) {
        match need {
            0 => (0, sizes.lanes),
            _ => (
                need.next_multiple_of(64) + Self::PADDING,
                (sizes.scratch / need).clamp(1, sizes.lanes),
            ),
        }
    }

    /// How much memory [`new`](Self::new) takes.
    pub(super) fn total(need: usize, sizes: Sizes) -> usize {
        let (each, lanes) = Self::layout(need, sizes);
        each * lanes
    }

    /// The scratch memory of an algorithm that takes `need` bytes in each lane.
    pub(super) fn new(memory: &'a mut [u8], need: usize, sizes: Sizes) -> Self {
        let (each, lanes) = Self::layout(need, sizes);
        let (bytes, others) = memory[..each * lanes].split_at_mut(each);
        Self { bytes, others, lanes, sizes }
    }

    /// Takes `len` bytes that are aligned for any element.
    pub(super) fn take(&mut self, len: usize) -> &'a mut [u8] {
        let taken = self.bytes.split_off_mut(..len.next_multiple_of(64));
        &mut taken.expect("an algorithm states how much scratch memory it takes")[..len]
    }

    /// Lends what is left of this lane's. Whatever the borrower takes is free again when the borrow
    /// ends.
    pub(super) fn rest(&mut self) -> Scratch<'_> {
        Scratch { bytes: self.bytes, others: &mut [], lanes: 1, sizes: self.sizes }
    }

    pub(super) fn lanes(&self) -> usize {
        self.lanes
    }

    /// Each lane's own.
    pub(super) fn divide(self) -> impl Iterator<Item = Self> {
        let Self { bytes, mut others, lanes, sizes } = self;
        let each = others.len().checked_div(lanes - 1).unwrap_or(0);
        let others = (1..lanes).map_while(move |_| others.split_off_mut(..each));
        iter::once(bytes).chain(others).map(move |bytes| Self {
            bytes,
            others: &mut [],
            lanes: 1,
            sizes,
        })
    }
}
