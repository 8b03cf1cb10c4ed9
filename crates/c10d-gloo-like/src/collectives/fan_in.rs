//! The step that the direct reductions share.

use c10d_kernels::Reducer;
use c10d_kernels::Source::Bytes;

use super::blocks::Blocks;
use super::buffers::{InOut, Scratch};
use super::{Lane, Outcome};

/// Makes the `sends`, while it receives a piece from every other rank. Then it folds those with
/// `own`, in rank order.
pub(super) async fn fold_all(
    lane: Lane<'_>,
    sends: impl Iterator<Item = (usize, &[u8])>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let rank = lane.rank();
    let slots = Blocks::equal(own.len(), lane.size());
    let received = scratch.take(slots.total());
    lane.exchange(sends, slots.split(received).filter(|&(peer, _)| peer != rank)).await?;
    let (output, input) = own.parts();
    let source = |peer| if peer == rank { input } else { Bytes(&received[slots.of(peer)]) };
    reducer.fold(output, (0..lane.size()).map(source));
    Ok(())
}
