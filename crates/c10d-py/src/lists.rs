//! The collectives that take a list of tensors, one for each rank.
//!
//! The library wants such blocks side by side in one buffer. That buffer is the window: it is small
//! enough to stay in the cache, and holds a piece of each block at a time, so that no call needs
//! extra memory of its tensors' size.

use std::ops::Range;

use c10d::{Element, ProcessGroup, ReduceOp, Reducible, Result, Transfer};

use crate::tensor::{Scratch, Span};

/// The window's size in bytes, unless that would make a rank's piece smaller than `LEAST_PIECE`.
const WINDOW: usize = 1 << 20;
const LEAST_PIECE: usize = 64 << 10;
/// Beyond PyTorch's tags, which are of type `int`.
const REST_TAG: u32 = 0xc10d_a2a0;

fn piece_len<T>(pg: &ProcessGroup) -> usize {
    (WINDOW / pg.world_size()).max(LEAST_PIECE) / size_of::<T>()
}

/// The lengths of the blocks. If there is a `root`, only it has the list, and it tells the others.
fn lengths<T: Element>(
    pg: &ProcessGroup,
    list: &[Span<T>],
    own: Span<T>,
    root: Option<usize>,
) -> Result<Vec<usize>> {
    let mut lengths: Vec<usize> = list.iter().map(|block| block.len).collect();
    if let Some(root) = root {
        lengths.resize(pg.world_size(), 0);
        pg.broadcast(&mut lengths, root)?;
        // If the root expects another length, the next call finds the mismatch.
        lengths[pg.rank()] = own.len;
    }
    Ok(lengths)
}

/// Calls `step` for each range of the blocks, with the window and how much each block has there.
///
/// The last step is never a full one, so ranks that disagree on a length disagree on some step.
fn in_pieces<T: Element>(
    pg: &ProcessGroup,
    list: &[Span<T>],
    own: Span<T>,
    root: Option<usize>,
    mut step: impl FnMut(Range<usize>, Span<T>, &[usize]) -> Result<()>,
) -> Result<()> {
    let lengths = lengths(pg, list, own, root)?;
    let piece = piece_len::<T>(pg);
    let window = Scratch::new(own, list.iter().map(|block| block.len.min(piece)).sum());
    for start in (0..).step_by(piece) {
        let range = start..start + piece;
        let counts: Vec<_> =
            lengths.iter().map(|len| len.saturating_sub(start).min(piece)).collect();
        step(range, window.span.part(0..counts.iter().sum()), &counts)?;
        if !counts.contains(&piece) {
            break;
        }
    }
    Ok(())
}

/// Each block's piece, with its place in the window.
fn places<T: Element>(
    list: &[Span<T>],
    range: Range<usize>,
    window: Span<T>,
) -> impl Iterator<Item = (Span<T>, Span<T>)> {
    list.iter().scan(0, move |at, block| {
        let piece = block.part(range.clone());
        *at += piece.len;
        Some((piece, window.part(*at - piece.len..*at)))
    })
}

/// Gathers to `root`, or to all ranks if there is none.
pub(crate) fn gather<T: Element>(
    pg: &ProcessGroup,
    input: Span<T>,
    outputs: &[Span<T>],
    root: Option<usize>,
) -> Result<()> {
    in_pieces(pg, outputs, input, root, |range, mut window, counts| {
        let input = input.part(range.clone());
        match root {
            Some(root) => pg.gather_v(&input, &mut window, counts, root)?,
            None => pg.all_gather_v(&input, &mut window, counts)?,
        }
        for (piece, place) in places(outputs, range, window) {
            piece.copy_from(place);
        }
        Ok(())
    })
}

/// Who gets whose blocks.
#[derive(Clone, Copy)]
pub(crate) enum Scatter {
    From(usize),
    Reduced(ReduceOp),
}

pub(crate) fn scatter<T: Reducible>(
    pg: &ProcessGroup,
    inputs: &[Span<T>],
    output: Span<T>,
    how: Scatter,
) -> Result<()> {
    let root = if let Scatter::From(root) = how { Some(root) } else { None };
    in_pieces(pg, inputs, output, root, |range, window, counts| {
        for (piece, place) in places(inputs, range.clone(), window) {
            place.copy_from(piece);
        }
        let output = &mut output.part(range);
        match how {
            Scatter::From(root) => pg.scatter_v(&window, output, counts, root),
            Scatter::Reduced(op) => pg.reduce_scatter_v(&window, output, counts, op),
        }
    })
}

/// Ranks know only their own lengths, and so cannot agree on a number of pieces. One call carries the
/// first piece of every block. The rest of a longer block goes from tensor to tensor, as a message.
pub(crate) fn all_to_all<T: Element>(
    pg: &ProcessGroup,
    inputs: &[Span<T>],
    outputs: &[Span<T>],
) -> Result<()> {
    let piece = piece_len::<T>(pg);
    let window = |list: &[Span<T>]| {
        let counts: Vec<_> = list.iter().map(|block| block.len.min(piece)).collect();
        (Scratch::new(list[0], counts.iter().sum()), counts)
    };
    let ((sending, sent), (mut receiving, received)) = (window(inputs), window(outputs));
    for (piece, place) in places(inputs, 0..piece, sending.span) {
        place.copy_from(piece);
    }
    pg.all_to_all_v(&sending.span, &mut receiving.span, &sent, &received)?;
    for (piece, place) in places(outputs, 0..piece, receiving.span) {
        piece.copy_from(place);
    }

    // A block of exactly one piece has an empty rest, so that its peer notices if theirs differs.
    let rest = |block: &Span<T>| block.part(piece..usize::MAX);
    let rests = |list: &[Span<T>]| -> Vec<_> {
        let long =
            list.iter().enumerate().filter(|&(it, block)| it != pg.rank() && block.len >= piece);
        long.map(|(peer, block)| (peer, rest(block))).collect()
    };
    rest(&outputs[pg.rank()]).copy_from(rest(&inputs[pg.rank()]));
    let (sent, mut received) = (rests(inputs), rests(outputs));
    if sent.is_empty() && received.is_empty() {
        return Ok(());
    }
    let receives = received.iter_mut().map(|(peer, rest)| Transfer::recv(rest, *peer, REST_TAG));
    let sends = sent.iter().map(|(peer, rest)| Transfer::send(rest, *peer, REST_TAG));
    pg.batch(receives.chain(sends)).map(drop)
}
