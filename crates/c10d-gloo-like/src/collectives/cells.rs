//! How algorithms divide the outbox of a board.

use std::ops::Range;

use super::{Board, Mover, Outcome};

/// What one thread publishes in a step. Half of this takes up to a tenth longer for calls of a few MiB,
/// and twice this pushes longer ones out of the cache.
const STEP: usize = 512 << 10;
/// The least that a thread's share for one other seat may be. Less would not be worth a step.
const LEAST_CELL: usize = 16 << 10;

/// The length of an outbox.
pub(crate) fn capacity(seats: usize, threads: usize) -> usize {
    STEP.max(seats * LEAST_CELL) * threads
}

/// The outbox as one cell per seat, each a whole number of cache lines and no longer than needed.
#[derive(Clone, Copy)]
pub(super) struct Cells {
    pub(super) len: usize,
    seats: usize,
}

impl Cells {
    pub(super) fn new(board: &dyn Board, needed: usize) -> Self {
        let seats = board.seats();
        let room = board.capacity() / seats / 64 * 64;
        Self { len: room.min(needed.max(1).next_multiple_of(64)), seats }
    }

    pub(super) fn total(self) -> usize {
        self.len * self.seats
    }

    /// The start of the cell in which seat `from` publishes for seat `to`. A cell's position is the
    /// distance between the two seats. On a board of two, the ranks trade their outboxes, so each
    /// then writes to the cache lines that it has just read.
    pub(super) fn at(self, from: usize, to: usize, len: usize) -> Range<usize> {
        let start = self.len * if to < from { to + self.seats - from } else { to - from };
        start..start + len
    }
}

/// All seats except `seat`, starting with the next, so that the ranks do not all read the same one.
pub(super) fn other_seats(seat: usize, seats: usize) -> impl Iterator<Item = usize> {
    (seat + 1..seats).chain(0..seat)
}

/// The most to publish per step when all seats get the same bytes.
#[inline]
pub(super) fn longest_step(board: &dyn Board, mover: Mover<'_>) -> usize {
    board.capacity().min(STEP * mover.threads())
}

/// How much to publish per step when data flows one way, so that writer and readers overlap.
#[inline]
pub(super) fn stride(board: &dyn Board, mover: Mover<'_>, len: usize) -> usize {
    (len / 4).next_multiple_of(64).max(16 << 10).min(longest_step(board, mover))
}

/// One step in which each other seat is sent a piece of its own.
#[inline]
pub(super) fn publish_cells<'a>(
    board: &mut dyn Board,
    mover: Mover<'_>,
    cells: Cells,
    piece: impl Fn(usize) -> &'a [u8],
) -> Outcome {
    let seat = board.seat();
    let outbox = board.outbox(cells.total())?;
    for other in other_seats(seat, cells.seats) {
        let piece = piece(other);
        mover.copy(&mut outbox[cells.at(seat, other, piece.len())], piece);
    }
    board.step()
}

/// One step in which this seat publishes some numbers.
pub(super) fn publish_words(
    board: &mut dyn Board,
    numbers: impl ExactSizeIterator<Item = usize>,
) -> Outcome {
    let (words, _) = board.outbox(numbers.len() * size_of::<usize>())?.as_chunks_mut();
    for (word, number) in words.iter_mut().zip(numbers) {
        *word = number.to_ne_bytes();
    }
    board.step()
}

/// One of the numbers that a seat published in the last step.
pub(super) fn word(board: &dyn Board, seat: usize, index: usize) -> usize {
    usize::from_ne_bytes(board.inbox(seat).as_chunks().0[index])
}
