//! From a call to the algorithm that the table picks for it.

use c10d_core::Error;
use c10d_core::call::{Collective, Counts};
use c10d_core::reduce::{Reducer, copy};
use memmap2::MmapMut;

use super::blocks::{Blocks, Offsets, offsets};
use super::buffers::{InOut, Others, Scratch, Sizes};
use super::hierarchical::{Hierarchy, Islands};
use super::select::{Algorithm, Case, Choices, Kind, Reach};
use super::{
    Board, Outcome, Transport, all_gather, all_reduce, all_to_all, barrier, broadcast, gather,
    reduce, reduce_scatter, scatter, shared, widened,
};

/// What a group keeps between calls in order to run them.
#[derive(Debug)]
pub(crate) struct Runner {
    choices: Choices,
    sizes: Sizes,
    /// For each kind of collective, worked out by the first call.
    reaches: Option<Box<[Reach]>>,
    /// Made by the first call that sends messages. As a mapping of its own it takes memory only as
    /// far as calls touch it, and gives all of it back.
    scratch: Option<MmapMut>,
}

fn case(kind: Kind, ranks: usize, bytes: usize, reducer: Option<Reducer>) -> Case {
    Case {
        kind,
        ranks,
        bytes: Some(bytes),
        narrow: reducer.is_some_and(|reducer| reducer.widened().is_some()),
    }
}

/// Turns counts of elements into blocks of bytes; uneven ones are kept in `storage`.
fn blocks<'a>(
    counts: Counts<'_>,
    unit: usize,
    ranks: usize,
    storage: &'a mut Offsets,
) -> Blocks<'a> {
    match counts {
        Counts::Equal(count) => Blocks::equal(count * unit, ranks),
        Counts::Each(counts) => {
            *storage = offsets(counts.iter().map(|count| count * unit));
            Blocks::Uneven(storage)
        }
    }
}

fn scratch(memory: &mut Option<MmapMut>, sizes: Sizes) -> Result<Scratch<'_>, Error> {
    let bytes = match memory {
        Some(bytes) => bytes,
        None => memory.insert(
            MmapMut::map_anon(sizes.scratch_len())
                .map_err(|error| Error::io("cannot allocate scratch memory", error))?,
        ),
    };
    Ok(Scratch { bytes, sizes })
}

impl Runner {
    pub(crate) fn new(choices: Choices, sizes: Sizes) -> Self {
        Self { choices, sizes, reaches: None, scratch: None }
    }

    /// Runs a collective on elements of `unit` bytes.
    #[inline(always)]
    pub(crate) fn run<M: Transport + Board>(
        &mut self,
        mesh: &mut M,
        islands: &Islands,
        collective: Collective<'_>,
        data: InOut<'_>,
        unit: usize,
    ) -> Outcome {
        let (rank, size, len) = (mesh.rank(), mesh.size(), data.len());
        if size == 1 {
            if let InOut::Apart(input, output) = data {
                copy(output, input);
            }
            return Ok(());
        }
        let (choices, sizes) = (&self.choices, self.sizes);
        let memory = &mut self.scratch;
        let available = match islands.count() {
            1 => Reach::Board,
            count if count < size => Reach::Mixed,
            _ => Reach::Flat,
        };
        // Whether an algorithm uses the board never depends on the size or type of the buffer.
        let reaches = self.reaches.get_or_insert_with(|| {
            Kind::ALL
                .iter()
                .map(|&kind| choices.pick(&case(kind, size, 0, None), available).reach())
                .collect()
        });
        let reach = |kind: Kind| reaches[kind as usize];
        let (mut storage, mut more_storage) = (Offsets::new(), Offsets::new());

        match collective {
            Collective::Barrier => match reach(Kind::Barrier) {
                Reach::Board => mesh.step(),
                Reach::Mixed => Hierarchy::new(mesh, islands, choices, None).barrier(),
                Reach::Flat => barrier::dissemination(mesh),
            },
            Collective::Broadcast { root } => {
                let buffer = data.into_output(0..len);
                match reach(Kind::Broadcast) {
                    Reach::Board => shared::broadcast(mesh, buffer, root),
                    Reach::Mixed => Hierarchy::new(mesh, islands, choices, Some(root)).broadcast(
                        buffer,
                        root,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => broadcast(mesh, choices, buffer, root, sizes),
                }
            }
            Collective::AllReduce { reducer } => match reach(Kind::AllReduce) {
                Reach::Board => shared_reduce(mesh, choices, data, reducer, None),
                Reach::Mixed => Hierarchy::new(mesh, islands, choices, None).all_reduce(
                    data,
                    reducer,
                    scratch(memory, sizes)?,
                ),
                Reach::Flat => all_reduce(mesh, choices, data, reducer, scratch(memory, sizes)?),
            },
            Collective::Reduce { reducer, root } => {
                let data = data.keep_output_if(rank == root);
                match reach(Kind::Reduce) {
                    Reach::Board => shared_reduce(mesh, choices, data, reducer, Some(root)),
                    Reach::Mixed => Hierarchy::new(mesh, islands, choices, Some(root)).reduce(
                        data,
                        reducer,
                        root,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => {
                        reduce(mesh, choices, data, reducer, root, scratch(memory, sizes)?)
                    }
                }
            }
            Collective::AllGather { counts } => {
                let blocks = blocks(counts, unit, size, &mut storage);
                match reach(Kind::AllGather) {
                    Reach::Board => shared::gather(mesh, data, blocks, None),
                    Reach::Mixed => Hierarchy::new(mesh, islands, choices, None).all_gather(
                        data.into_output(blocks.of(rank)),
                        blocks,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => {
                        all_gather(mesh, choices, data.into_output(blocks.of(rank)), blocks, sizes)
                    }
                }
            }
            Collective::ReduceScatter { reducer, counts } => {
                let (others, own) = data.split(blocks(counts, unit, size, &mut storage), rank);
                match reach(Kind::ReduceScatter) {
                    Reach::Board => shared::reduce_scatter(mesh, others, own, reducer),
                    Reach::Mixed => Hierarchy::new(mesh, islands, choices, None).reduce_scatter(
                        others,
                        own,
                        reducer,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => {
                        reduce_scatter(mesh, choices, others, own, reducer, scratch(memory, sizes)?)
                    }
                }
            }
            // In the last three each byte has one destination, so a leader would only add hops.
            Collective::Gather { counts, root } => {
                let (blocks, (input, output)) =
                    (blocks(counts, unit, size, &mut storage), data.into_apart());
                match choices.pick(&case(Kind::Gather, size, blocks.total(), None), available) {
                    Algorithm::Shared => shared::gather(
                        mesh,
                        InOut::Apart(input, output).keep_output_if(rank == root),
                        blocks,
                        Some(root),
                    ),
                    Algorithm::Tree => {
                        gather::tree(mesh, input, output, blocks, root, scratch(memory, sizes)?)
                    }
                    _ => gather::direct(mesh, input, output, blocks, root),
                }
            }
            Collective::Scatter { counts, root } => {
                let (blocks, (input, output)) =
                    (blocks(counts, unit, size, &mut storage), data.into_apart());
                match choices.pick(&case(Kind::Scatter, size, blocks.total(), None), available) {
                    Algorithm::Shared => shared::scatter(mesh, input, output, blocks, root),
                    Algorithm::Tree => {
                        scatter::tree(mesh, input, output, blocks, root, scratch(memory, sizes)?)
                    }
                    _ => scatter::direct(mesh, input, output, blocks, root),
                }
            }
            Collective::AllToAll { send, recv } => {
                let (uneven, (input, output)) =
                    (matches!(send, Counts::Each(_)), data.into_apart());
                let (send, recv) = (
                    blocks(send, unit, size, &mut storage),
                    blocks(recv, unit, size, &mut more_storage),
                );
                match choices.pick(
                    &Case {
                        bytes: (!uneven).then_some(len),
                        ..case(Kind::AllToAll, size, 0, None)
                    },
                    available,
                ) {
                    Algorithm::Shared => {
                        shared::all_to_all(mesh, input, output, send, recv, uneven)
                    }
                    Algorithm::Bruck => {
                        all_to_all::bruck(mesh, input, output, send, scratch(memory, sizes)?)
                    }
                    _ => all_to_all::pairwise(mesh, input, output, send, recv),
                }
            }
        }
    }
}

/// Reduce to the seat `root`, or all-reduce, among the ranks of a host.
pub(super) fn shared_reduce(
    board: &mut impl Board,
    choices: &Choices,
    data: InOut<'_>,
    reducer: Reducer,
    root: Option<usize>,
) -> Outcome {
    let kind = if root.is_some() { Kind::Reduce } else { Kind::AllReduce };
    match choices.pick(&case(kind, board.seats(), data.len(), None), Reach::Board) {
        Algorithm::OneShot => shared::one_shot(board, data, reducer, root),
        _ => shared::two_shot(board, data, reducer, root),
    }
}

pub(super) fn broadcast(
    transport: &mut dyn Transport,
    choices: &Choices,
    buffer: &mut [u8],
    root: usize,
    sizes: Sizes,
) -> Outcome {
    match choices.pick(&case(Kind::Broadcast, transport.size(), buffer.len(), None), Reach::Flat) {
        Algorithm::Tree => broadcast::tree(transport, buffer, root, sizes),
        _ => broadcast::chain(transport, buffer, root, sizes),
    }
}

pub(super) fn all_reduce(
    transport: &mut dyn Transport,
    choices: &Choices,
    data: InOut<'_>,
    reducer: Reducer,
    scratch: Scratch<'_>,
) -> Outcome {
    let (size, sizes) = (transport.size(), scratch.sizes);
    let algorithm =
        choices.pick(&case(Kind::AllReduce, size, data.len(), Some(reducer)), Reach::Flat);
    let span = size * if algorithm == Algorithm::Ring { sizes.segment } else { sizes.piece(size) };
    let ring = |transport: &mut dyn Transport, buffer: &mut [u8], blocks: Blocks<'_>| {
        all_gather::ring(transport, buffer, blocks, sizes)
    };
    let mut run = |data: InOut<'_>, reducer, scratch: Scratch<'_>| match algorithm {
        Algorithm::Doubling => all_reduce::doubling(transport, data, reducer, scratch),
        Algorithm::Direct => all_reduce::in_halves(
            transport,
            data,
            reducer,
            scratch,
            span,
            reduce_scatter::direct,
            all_gather::direct,
        ),
        Algorithm::Bruck => all_reduce::in_halves(
            transport,
            data,
            reducer,
            scratch,
            span,
            reduce_scatter::bruck,
            all_gather::bruck,
        ),
        _ => all_reduce::in_halves(
            transport,
            data,
            reducer,
            scratch,
            span,
            reduce_scatter::ring,
            ring,
        ),
    };
    if folds_once(algorithm, size) {
        run(data, reducer, scratch)
    } else {
        widened::whole(data, reducer, scratch, run)
    }
}

pub(super) fn reduce(
    transport: &mut dyn Transport,
    choices: &Choices,
    data: InOut<'_>,
    reducer: Reducer,
    root: usize,
    scratch: Scratch<'_>,
) -> Outcome {
    let size = transport.size();
    let algorithm = choices.pick(&case(Kind::Reduce, size, data.len(), Some(reducer)), Reach::Flat);
    let first = if choices.reproducible { 0 } else { (root + 1) % size };
    let mut run = |data: InOut<'_>, reducer, scratch: Scratch<'_>| match algorithm {
        Algorithm::Tree => reduce::tree(transport, data, reducer, root, scratch),
        _ => reduce::chain(transport, data, reducer, (first, root), scratch),
    };
    if folds_once(algorithm, size) {
        run(data, reducer, scratch)
    } else {
        widened::whole(data, reducer, scratch, run)
    }
}

pub(super) fn all_gather(
    transport: &mut dyn Transport,
    choices: &Choices,
    buffer: &mut [u8],
    blocks: Blocks<'_>,
    sizes: Sizes,
) -> Outcome {
    match choices.pick(&case(Kind::AllGather, transport.size(), buffer.len(), None), Reach::Flat) {
        Algorithm::Bruck => all_gather::bruck(transport, buffer, blocks),
        Algorithm::Direct => all_gather::direct(transport, buffer, blocks),
        _ => all_gather::ring(transport, buffer, blocks, sizes),
    }
}

pub(super) fn reduce_scatter(
    transport: &mut dyn Transport,
    choices: &Choices,
    others: Others<'_>,
    own: InOut<'_>,
    reducer: Reducer,
    scratch: Scratch<'_>,
) -> Outcome {
    let (rank, size) = (transport.rank(), transport.size());
    let algorithm = choices
        .pick(&case(Kind::ReduceScatter, size, others.blocks.total(), Some(reducer)), Reach::Flat);
    let method: reduce_scatter::Method = match algorithm {
        Algorithm::Direct => reduce_scatter::direct,
        Algorithm::Bruck => reduce_scatter::bruck,
        _ => reduce_scatter::ring,
    };
    let mut run = |others: Others<'_>, own: InOut<'_>, reducer, scratch: Scratch<'_>| {
        method(transport, others, own, reducer, scratch)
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
