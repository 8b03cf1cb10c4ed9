//! Collectives within one reach, each by the algorithm that the table picks. A call is one of
//! these, or across hosts several in a row.

use c10d_kernels::Reducer;

use super::blocks::Blocks;
use super::buffers::{InOut, Others, Scratch, Sizes};
use super::select::{Algorithm, Case, Choices, Kind, Reach};
use super::{
    Board, Network, Outcome, all_gather, all_reduce, broadcast, reduce, reduce_scatter, shared,
    widened,
};

/// Reduce to the seat `root`, or all-reduce, among the ranks of a host.
pub(super) fn shared_reduce(
    board: &mut impl Board,
    choices: &Choices,
    data: InOut<'_>,
    reducer: Reducer,
    root: Option<usize>,
) -> Outcome {
    let kind = if root.is_some() { Kind::Reduce } else { Kind::AllReduce };
    match choices.pick(&Case::new(kind, board.seats(), data.len(), None), Reach::Board) {
        Algorithm::OneShot => shared::one_shot(board, data, reducer, root),
        _ => shared::two_shot(board, data, reducer, root),
    }
}

pub(super) fn broadcast(
    network: &mut dyn Network,
    choices: &Choices,
    buffer: &mut [u8],
    root: usize,
    sizes: Sizes,
) -> Outcome {
    match choices.pick(&Case::new(Kind::Broadcast, network.size(), buffer.len(), None), Reach::Flat)
    {
        Algorithm::Tree => broadcast::tree(network, buffer, root, sizes),
        _ => broadcast::chain(network, buffer, root, sizes),
    }
}

pub(super) fn all_reduce(
    network: &mut dyn Network,
    choices: &Choices,
    data: InOut<'_>,
    reducer: Reducer,
    scratch: Scratch<'_>,
) -> Outcome {
    let (size, sizes) = (network.size(), scratch.sizes);
    let algorithm =
        choices.pick(&Case::new(Kind::AllReduce, size, data.len(), Some(reducer)), Reach::Flat);
    let span = size * if algorithm == Algorithm::Ring { sizes.segment } else { sizes.piece(size) };
    let ring = |network: &mut dyn Network, buffer: &mut [u8], blocks: Blocks<'_>| {
        all_gather::ring(network, buffer, blocks, sizes)
    };
    let mut run = |data: InOut<'_>, reducer, scratch: Scratch<'_>| match algorithm {
        Algorithm::Doubling => all_reduce::doubling(network, data, reducer, scratch),
        Algorithm::Direct => all_reduce::in_halves(
            network,
            data,
            reducer,
            scratch,
            span,
            reduce_scatter::direct,
            all_gather::direct,
        ),
        Algorithm::Bruck => all_reduce::in_halves(
            network,
            data,
            reducer,
            scratch,
            span,
            reduce_scatter::bruck,
            all_gather::bruck,
        ),
        _ => {
            all_reduce::in_halves(network, data, reducer, scratch, span, reduce_scatter::ring, ring)
        }
    };
    if folds_once(algorithm, size) {
        run(data, reducer, scratch)
    } else {
        widened::whole(data, reducer, scratch, run)
    }
}

pub(super) fn reduce(
    network: &mut dyn Network,
    choices: &Choices,
    data: InOut<'_>,
    reducer: Reducer,
    root: usize,
    scratch: Scratch<'_>,
) -> Outcome {
    let size = network.size();
    let algorithm =
        choices.pick(&Case::new(Kind::Reduce, size, data.len(), Some(reducer)), Reach::Flat);
    let first = if choices.reproducible { 0 } else { (root + 1) % size };
    let mut run = |data: InOut<'_>, reducer, scratch: Scratch<'_>| match algorithm {
        Algorithm::Tree => reduce::tree(network, data, reducer, root, scratch),
        _ => reduce::chain(network, data, reducer, (first, root), scratch),
    };
    if folds_once(algorithm, size) {
        run(data, reducer, scratch)
    } else {
        widened::whole(data, reducer, scratch, run)
    }
}

pub(super) fn all_gather(
    network: &mut dyn Network,
    choices: &Choices,
    buffer: &mut [u8],
    blocks: Blocks<'_>,
    sizes: Sizes,
) -> Outcome {
    match choices.pick(&Case::new(Kind::AllGather, network.size(), buffer.len(), None), Reach::Flat)
    {
        Algorithm::Bruck => all_gather::bruck(network, buffer, blocks),
        Algorithm::Direct => all_gather::direct(network, buffer, blocks),
        _ => all_gather::ring(network, buffer, blocks, sizes),
    }
}

pub(super) fn reduce_scatter(
    network: &mut dyn Network,
    choices: &Choices,
    others: Others<'_>,
    own: InOut<'_>,
    reducer: Reducer,
    scratch: Scratch<'_>,
) -> Outcome {
    let (rank, size) = (network.rank(), network.size());
    let algorithm = choices.pick(
        &Case::new(Kind::ReduceScatter, size, others.blocks.total(), Some(reducer)),
        Reach::Flat,
    );
    let method: reduce_scatter::Method = match algorithm {
        Algorithm::Direct => reduce_scatter::direct,
        Algorithm::Bruck => reduce_scatter::bruck,
        _ => reduce_scatter::ring,
    };
    let mut run = |others: Others<'_>, own: InOut<'_>, reducer, scratch: Scratch<'_>| {
        method(network, others, own, reducer, scratch)
    };
    if folds_once(algorithm, size) {
        run(others, own, reducer, scratch)
    } else {
        widened::scattered(rank, others, own, reducer, scratch, run)
    }
}

fn folds_once(algorithm: Algorithm, ranks: usize) -> bool {
    algorithm == Algorithm::Direct || ranks == 2
}
