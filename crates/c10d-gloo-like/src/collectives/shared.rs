//! The collectives among the ranks of one host.
//!
//! Each takes one step per outbox of data, and folds once, in rank order. Because outboxes are used
//! in turn, a rank fills the next while the others still read the last.

use std::iter::Chain;
use std::ops::Range;

use c10d_kernels::Source::Bytes;
use c10d_kernels::{Reducer, copy};

use super::blocks::{Blocks, clip, windows};
use super::buffers::{InOut, Others};
use super::{Board, Outcome};

/// The outbox as one cell per seat, each a whole number of cache lines and no longer than needed.
#[derive(Clone, Copy)]
struct Cells {
    len: usize,
    seats: usize,
}

impl Cells {
    fn new(board: &impl Board, needed: usize) -> Self {
        let seats = board.seats();
        Self {
            len: (board.capacity() / seats / 64 * 64).min(needed.max(1).next_multiple_of(64)),
            seats,
        }
    }

    fn total(self) -> usize {
        self.len * self.seats
    }

    /// The start of the cell in which seat `from` publishes for seat `to`. Cells go by the distance
    /// between the two, so that a pair, which trades outboxes, writes the very lines it has read.
    fn at(self, from: usize, to: usize, len: usize) -> Range<usize> {
        let start = self.len * if to < from { to + self.seats - from } else { to - from };
        start..start + len
    }
}

fn other_seats(board: &impl Board) -> Chain<Range<usize>, Range<usize>> {
    let (seat, seats) = (board.seat(), board.seats());
    (seat + 1..seats).chain(0..seat)
}

/// How much to publish per step when data flows one way, so that writer and readers overlap.
fn stride(board: &impl Board, len: usize) -> usize {
    (len / 4).next_multiple_of(64).max(16 << 10).min(board.capacity())
}

pub(super) fn broadcast(board: &mut impl Board, buffer: &mut [u8], root: usize) -> Outcome {
    for window in windows(buffer.len(), stride(board, buffer.len())) {
        let (chunk, is_root) = (&mut buffer[window], board.seat() == root);
        if is_root {
            copy(board.outbox(chunk.len())?, chunk);
        }
        board.step()?;
        if !is_root {
            copy(chunk, &board.boxes().1(root)[..chunk.len()]);
        }
    }
    Ok(())
}

/// Reduce to `root`, or all-reduce: all publish everything, and whoever wants the result folds it.
/// It publishes N bytes and reads N(P − 1).
pub(super) fn one_shot(
    board: &mut impl Board,
    mut data: InOut<'_>,
    reducer: Reducer,
    root: Option<usize>,
) -> Outcome {
    let (seat, seats) = (board.seat(), board.seats());
    let step = if root.is_some() { stride(board, data.len()) } else { board.capacity() };
    for window in windows(data.len(), step) {
        let (len, mut data) = (window.len(), data.slice(window));
        if root != Some(seat) {
            copy(board.outbox(len)?, data.input());
        }
        board.step()?;
        if root.is_none_or(|root| root == seat) {
            let ((output, input), (_, inbox)) = (data.parts(), board.boxes());
            reducer.fold(
                output,
                (0..seats)
                    .map(|other| if other == seat { input } else { Bytes(&inbox(other)[..len]) }),
            );
        }
    }
    Ok(())
}

/// Reduce to `root`, or all-reduce: each rank folds one slice of every chunk and publishes it.
/// It publishes N bytes and reads 2N(P − 1)/P, in one step more than there are chunks.
///
/// A rank's own cell carries its result for one chunk while the other cells carry its input for
/// the next.
pub(super) fn two_shot(
    board: &mut impl Board,
    mut data: InOut<'_>,
    reducer: Reducer,
    root: Option<usize>,
) -> Outcome {
    let (seat, seats, len) = (board.seat(), board.seats(), data.len());
    let collects = root.is_none_or(|root| root == seat);
    let cells = Cells::new(board, len.div_ceil(seats));
    let slice = |chunk: usize, seat: usize| {
        let start = (chunk * seats + seat) * cells.len;
        clip(&(start..start + cells.len), len)
    };
    let chunks = windows(len, cells.total()).count();

    for chunk in 0..=chunks {
        publish_cells(board, cells, |other| &data.input()[slice(chunk, other)])?;

        let (others, (outbox, inbox)) = (other_seats(board), board.boxes());
        let mut own = data.slice(slice(chunk, seat));
        let (count, cell) = (own.len(), cells.at(seat, seat, own.len()));
        let sources = |input| {
            (0..seats).map(move |other| (other, input)).map(|(other, input)| {
                if other == seat {
                    input
                } else {
                    Bytes(&inbox(other)[cells.at(other, seat, count)])
                }
            })
        };
        if collects {
            let (output, input) = own.parts();
            reducer.fold_and_copy(
                output,
                root.is_none().then(|| &mut outbox[cell.clone()]),
                sources(input),
            );
        } else {
            reducer.fold(&mut outbox[cell.clone()], sources(Bytes(own.input())));
        }
        for other in others.filter(|_| collects && chunk > 0) {
            let output = &mut data.output()[slice(chunk - 1, other)];
            copy(output, &inbox(other)[cells.at(other, other, output.len())]);
        }
    }
    Ok(())
}

pub(super) fn reduce_scatter(
    board: &mut impl Board,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
) -> Outcome {
    let (seat, seats) = (board.seat(), board.seats());
    let cells = Cells::new(board, others.blocks.longest());
    for window in others.blocks.windows(cells.len) {
        publish_cells(board, cells, |other| others.piece(other, &window))?;
        let mut own = own.slice(clip(&window, own.len()));
        let count = own.len();
        let ((output, input), (_, inbox)) = (own.parts(), board.boxes());
        reducer.fold(
            output,
            (0..seats).map(|other| {
                if other == seat {
                    input
                } else {
                    Bytes(&inbox(other)[cells.at(other, seat, count)])
                }
            }),
        );
    }
    Ok(())
}

/// One step in which each other seat is sent a piece of its own.
#[inline]
fn publish_cells<'a>(
    board: &mut impl Board,
    cells: Cells,
    piece: impl Fn(usize) -> &'a [u8],
) -> Outcome {
    let (seat, others, outbox) = (board.seat(), other_seats(board), board.outbox(cells.total())?);
    for (other, piece) in others.map(|other| (other, piece(other))) {
        copy(&mut outbox[cells.at(seat, other, piece.len())], piece);
    }
    board.step()
}

/// Gather at `root`, or all-gather. In place, this rank's input is its block.
pub(super) fn gather(
    board: &mut impl Board,
    mut data: InOut<'_>,
    blocks: Blocks<'_>,
    root: Option<usize>,
) -> Outcome {
    let seat = board.seat();
    let step = if root.is_some() { stride(board, blocks.longest()) } else { board.capacity() };
    for window in blocks.windows(step) {
        let own = blocks.piece(seat, &window);
        let input = match &mut data {
            InOut::InPlace(buffer) => &buffer[own],
            InOut::Input(input) => &input[clip(&window, input.len())],
            InOut::Apart(input, output) => {
                let input = &input[clip(&window, input.len())];
                copy(&mut output[own], input);
                input
            }
        };
        if root != Some(seat) {
            copy(board.outbox(input.len())?, input);
        }
        board.step()?;
        let (others, (_, inbox)) = (other_seats(board), board.boxes());
        for other in others.filter(|_| root.is_none_or(|root| root == seat)) {
            let piece = blocks.piece(other, &window);
            copy(&mut data.output()[piece.clone()], &inbox(other)[..piece.len()]);
        }
    }
    Ok(())
}

pub(super) fn scatter(
    board: &mut impl Board,
    input: &[u8],
    output: &mut [u8],
    blocks: Blocks<'_>,
    root: usize,
) -> Outcome {
    let (seat, cells) = (board.seat(), Cells::new(board, blocks.longest()));
    for window in blocks.windows(cells.len) {
        let own = clip(&window, output.len());
        if seat == root {
            publish_cells(board, cells, |other| &input[blocks.piece(other, &window)])?;
            copy(&mut output[own], &input[blocks.piece(seat, &window)]);
        } else {
            board.step()?;
            copy(&mut output[own.clone()], &board.boxes().1(root)[cells.at(root, seat, own.len())]);
        }
    }
    Ok(())
}

/// With `uneven` blocks no rank knows the others' counts, so a first step shows them.
pub(super) fn all_to_all(
    board: &mut impl Board,
    input: &[u8],
    output: &mut [u8],
    send: Blocks<'_>,
    recv: Blocks<'_>,
    uneven: bool,
) -> Outcome {
    let seat = board.seat();
    let longest = if uneven { compare_counts(board, send, recv)? } else { send.longest() };
    let cells = Cells::new(board, longest);
    copy(&mut output[recv.of(seat)], &input[send.of(seat)]);
    for window in windows(longest, cells.len) {
        publish_cells(board, cells, |other| &input[send.piece(other, &window)])?;
        let (others, (_, inbox)) = (other_seats(board), board.boxes());
        for (other, piece) in others.map(|other| (other, recv.piece(other, &window))) {
            copy(&mut output[piece.clone()], &inbox(other)[cells.at(other, seat, piece.len())]);
        }
    }
    Ok(())
}

/// Checks that each rank sends what this one expects, and returns the longest block of any rank.
fn compare_counts(
    board: &mut impl Board,
    send: Blocks<'_>,
    recv: Blocks<'_>,
) -> Result<usize, c10d_core::failure::Fault> {
    const WORD: usize = size_of::<usize>();
    let (seat, seats) = (board.seat(), board.seats());
    let lens = (0..seats).map(|other| send.of(other).len()).chain([send.longest()]);
    board
        .outbox((seats + 1) * WORD)?
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(lens)
        .for_each(|(word, len)| *word = len.to_ne_bytes());
    board.step()?;

    let (mut longest, mut unpaired) = (0, None);
    {
        let (_, inbox) = board.boxes();
        for other in 0..seats {
            let word = |index: usize| usize::from_ne_bytes(inbox(other).as_chunks().0[index]);
            // A peer's claim only sets the number of steps, in each of which it must take part.
            longest = longest.max(word(seats).min(isize::MAX as usize));
            unpaired = unpaired
                .or(Some((other, word(seat))).filter(|&(_, sent)| sent != recv.of(other).len()));
        }
    }
    unpaired.map_or(Ok(longest), |(other, sent)| {
        Err(board.length_mismatch(other, sent, recv.of(other).len()))
    })
}
