//! All-to-all.

use std::mem;

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::blocks::Blocks;
use super::buffers::Scratch;
use super::{Network, Outcome, distances};

/// How many peers a rank exchanges with at once. More would only crowd the links.
pub(super) const FAN: usize = 8;

/// ⌈(P − 1)/8⌉ steps and N(P − 1)/P bytes, with no copy on the way.
pub(super) fn pairwise(
    network: &mut dyn Network,
    input: &[u8],
    output: &mut [u8],
    send: Blocks<'_>,
    recv: Blocks<'_>,
) -> Outcome {
    let (rank, size) = (network.rank(), network.size());
    let mut landings: SmallVec<[_; 32]> = recv.split(output).map(|(_, block)| block).collect();
    copy(landings[rank], &input[send.of(rank)]);
    for first in (1..size).step_by(FAN) {
        let batch = first..size.min(first + FAN);
        let sends: SmallVec<[_; FAN]> = batch
            .clone()
            .map(|distance| network.ahead(distance))
            .map(|to| (to, &input[send.of(to)]))
            .collect();
        let mut recvs: SmallVec<[_; FAN]> = batch
            .map(|distance| network.behind(distance))
            .map(|from| (from, mem::take(&mut landings[from])))
            .collect();
        network.exchange(&sends, &mut recvs)?;
    }
    Ok(())
}

/// For equal blocks: ⌈log₂ P⌉ steps of at most N/2 bytes. A block that must go d ranks ahead makes
/// one hop for each bit of d.
pub(super) fn bruck(
    network: &mut dyn Network,
    input: &[u8],
    output: &mut [u8],
    blocks: Blocks<'_>,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let size = network.size();
    let piece = scratch.sizes.piece(size);
    let (held, outgoing, incoming) = (
        scratch.take(size * piece),
        scratch.take(size / 2 * piece),
        scratch.take(size / 2 * piece),
    );
    for window in blocks.windows(piece) {
        let slots = Blocks::equal(window.len(), size);
        for (position, slot) in slots.split(held) {
            slot.copy_from_slice(&input[blocks.piece(network.ahead(position), &window)]);
        }
        for distance in distances(size) {
            let hopping = || (0..size).filter(|position| position & distance != 0).enumerate();
            hopping().for_each(|(index, position)| {
                outgoing[slots.of(index)].copy_from_slice(&held[slots.of(position)])
            });
            let len = hopping().count() * window.len();
            network.exchange(
                &[(network.ahead(distance), &outgoing[..len])],
                &mut [(network.behind(distance), &mut incoming[..len])],
            )?;
            hopping().for_each(|(index, position)| {
                held[slots.of(position)].copy_from_slice(&incoming[slots.of(index)])
            });
        }
        for (position, slot) in slots.split(held) {
            output[blocks.piece(network.behind(position), &window)].copy_from_slice(slot);
        }
    }
    Ok(())
}
