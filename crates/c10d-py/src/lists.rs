//! The collectives that take a list of tensors, one for each rank.
//!
//! The library wants such blocks side by side in one buffer. That buffer is the window: it is small
//! enough to stay in the cache, and holds a piece of each block at a time, so that no call needs
//! extra memory of its tensors' size.

use std::ops::Range;

use c10d::{Element, ProcessGroup, Result};

use crate::tensor::{Scratch, Span};

/// The window's size in bytes, unless that would make a rank's piece smaller than `LEAST_PIECE`.
const WINDOW: usize = 1 << 20;
const LEAST_PIECE: usize = 64 << 10;

/// Calls `step` for each range of the blocks, with the window and how much each block has there.
///
/// The last step is never a full one, so ranks that disagree on a length disagree on some step.
fn in_pieces<T: Element>(
    pg: &ProcessGroup,
    list: &[Span<T>],
    single: Span<T>,
    mut step: impl FnMut(Range<usize>, Span<T>, &[usize]) -> Result<()>,
) -> Result<()> {
    // Only the root of a gather or scatter has the list, and there all blocks are equal.
    let block = |rank: usize| list.get(rank).copied().unwrap_or(single);
    let piece = (WINDOW / pg.world_size()).max(LEAST_PIECE) / size_of::<T>();
    let window = Scratch::new(list.iter().map(|block| block.len.min(piece)).sum());
    for start in (0..).step_by(piece) {
        let range = start..start + piece;
        let counts: Vec<_> =
            (0..pg.world_size()).map(|rank| block(rank).part(range.clone()).len).collect();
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
    in_pieces(pg, outputs, input, |range, mut window, counts| {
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

/// A scatter or reduce-scatter. `call` runs one piece, on an input, an output and the counts.
pub(crate) fn scatter<T: Element>(
    pg: &ProcessGroup,
    inputs: &[Span<T>],
    output: Span<T>,
    call: impl Fn(&Span<T>, &mut Span<T>, &[usize]) -> Result<()>,
) -> Result<()> {
    in_pieces(pg, inputs, output, |range, window, counts| {
        for (piece, place) in places(inputs, range.clone(), window) {
            place.copy_from(piece);
        }
        call(&window, &mut output.part(range), counts)
    })
}

/// Ranks know only their own lengths and so cannot agree on pieces. Instead, in each step every
/// rank sends one whole tensor and receives one.
pub(crate) fn all_to_all<T: Element>(
    pg: &ProcessGroup,
    inputs: &[Span<T>],
    outputs: &[Span<T>],
) -> Result<()> {
    let (rank, size) = (pg.rank(), pg.world_size());
    let only =
        |peer: usize, len| (0..size).map(|it| if it == peer { len } else { 0 }).collect::<Vec<_>>();
    for distance in 0..size {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        let (input, mut output) = (inputs[to], outputs[from]);
        let (sent, received) = (only(to, input.len), only(from, output.len));
        pg.all_to_all_v(&input, &mut output, &sent, &received)?;
    }
    Ok(())
}
