//! The arithmetic of cutting a buffer into one block per rank, and blocks into pieces.

use std::ops::Range;

use smallvec::SmallVec;

/// Running totals that start at 0. They stay on the stack for up to 128 ranks.
pub(super) type Offsets = SmallVec<[usize; 129]>;

pub(super) fn offsets(lens: impl IntoIterator<Item = usize>) -> Offsets {
    let mut total = 0;
    let mut offsets = Offsets::from_slice(&[0]);
    for len in lens {
        total += len;
        offsets.push(total);
    }
    offsets
}

/// Cuts `0..len` into runs of `step`. An empty range gives one empty run.
#[inline]
pub(super) fn windows(len: usize, step: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..len.max(1)).step_by(step).map(move |start| start..len.min(start + step))
}

/// The part of `window` that lies in `0..len`.
pub(super) fn clip(window: &Range<usize>, len: usize) -> Range<usize> {
    window.start.min(len)..window.end.min(len)
}

/// Where each rank's block lies in a buffer, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Blocks<'a> {
    /// The first `longer` blocks have one `unit` more than `len`.
    Even {
        len: usize,
        unit: usize,
        longer: usize,
        ranks: usize,
    },
    Uneven(&'a [usize]),
}

impl Blocks<'_> {
    pub(crate) fn equal(len: usize, ranks: usize) -> Self {
        Self::Even { len, unit: 0, longer: 0, ranks }
    }

    /// Divides `total` bytes as evenly as whole elements of `unit` bytes allow.
    pub(super) fn divide(total: usize, unit: usize, ranks: usize) -> Self {
        Self::Even { len: total / unit / ranks * unit, unit, longer: total / unit % ranks, ranks }
    }

    /// Like [`divide`](Self::divide), among only as many of the `ranks` as then get `least` bytes.
    pub(super) fn share_out(total: usize, unit: usize, ranks: usize, least: usize) -> Self {
        Self::divide(total, unit, (total / least).clamp(1, ranks))
    }

    pub(super) fn ranks(&self) -> usize {
        match *self {
            Self::Even { ranks, .. } => ranks,
            Self::Uneven(offsets) => offsets.len() - 1,
        }
    }

    fn start(&self, rank: usize) -> usize {
        match *self {
            Self::Even { len, unit, longer, .. } => rank * len + rank.min(longer) * unit,
            Self::Uneven(offsets) => offsets[rank],
        }
    }

    pub(super) fn span(&self, ranks: Range<usize>) -> Range<usize> {
        self.start(ranks.start)..self.start(ranks.end)
    }

    pub(super) fn of(&self, rank: usize) -> Range<usize> {
        self.span(rank..rank + 1)
    }

    pub(super) fn total(&self) -> usize {
        self.start(self.ranks())
    }

    pub(super) fn longest(&self) -> usize {
        match self {
            Self::Even { .. } => self.of(0).len(),
            Self::Uneven(offsets) => {
                offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
            }
        }
    }

    /// Windows of `step` bytes that together cover the longest block.
    pub(super) fn windows(
        &self,
        step: usize,
    ) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        windows(self.longest(), step)
    }

    /// Where in the buffer the part of a block lies that falls into `window`.
    pub(super) fn piece(&self, rank: usize, window: &Range<usize>) -> Range<usize> {
        let block = self.of(rank);
        let piece = clip(window, block.len());
        block.start + piece.start..block.start + piece.end
    }

    /// Where the pieces of `ranks` lie when packed one after the other.
    pub(super) fn packed(
        &self,
        ranks: impl IntoIterator<Item = usize>,
        window: &Range<usize>,
    ) -> Offsets {
        offsets(ranks.into_iter().map(|rank| self.piece(rank, window).len()))
    }

    /// Every rank with its block.
    pub(super) fn split(self, mut buffer: &mut [u8]) -> impl Iterator<Item = (usize, &mut [u8])> {
        (0..self.ranks()).map(move |rank| {
            (rank, buffer.split_off_mut(..self.of(rank).len()).expect("the blocks fit the buffer"))
        })
    }
}

/// Borrows ranges of a buffer that do not overlap, some of which may be empty.
pub(super) fn disjoint<const N: usize>(
    buffer: &mut [u8],
    ranges: [Range<usize>; N],
) -> [&mut [u8]; N] {
    let ranges = ranges.map(|range| if range.is_empty() { 0..0 } else { range });
    buffer.get_disjoint_mut(ranges).expect("the ranges do not overlap")
}
