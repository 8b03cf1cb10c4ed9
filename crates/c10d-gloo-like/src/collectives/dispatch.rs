//! From a call to the algorithm that the table picks for it.

use c10d_core::Error;
use c10d_core::call::{Collective, Counts};
use c10d_kernels::copy;
use memmap2::MmapMut;

use super::blocks::{Blocks, Offsets, offsets};
use super::buffers::{InOut, Scratch, Sizes};
use super::hierarchical::{Hierarchy, Hosts};
use super::phases::{all_gather, all_reduce, broadcast, reduce, reduce_scatter, shared_reduce};
use super::select::{Algorithm, Case, Choices, Kind, Reach};
use super::{Board, Network, Outcome, all_to_all, barrier, gather, scatter, shared};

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
    pub(crate) fn run<M: Network + Board>(
        &mut self,
        context: &mut M,
        hosts: &Hosts,
        collective: Collective<'_>,
        data: InOut<'_>,
        unit: usize,
    ) -> Outcome {
        let (rank, size, len) = (context.rank(), context.size(), data.len());
        if size == 1 {
            if let InOut::Apart(input, output) = data {
                copy(output, input);
            }
            return Ok(());
        }
        let (choices, sizes) = (&self.choices, self.sizes);
        let memory = &mut self.scratch;
        let available = match hosts.count() {
            1 => Reach::Board,
            count if count < size => Reach::Mixed,
            _ => Reach::Flat,
        };
        // Whether an algorithm uses the board never depends on the size or type of the buffer.
        let reaches = self.reaches.get_or_insert_with(|| {
            Kind::ALL
                .iter()
                .map(|&kind| choices.pick(&Case::new(kind, size, 0, None), available).reach())
                .collect()
        });
        let reach = |kind: Kind| reaches[kind as usize];
        let (mut storage, mut more_storage) = (Offsets::new(), Offsets::new());

        match collective {
            Collective::Barrier => match reach(Kind::Barrier) {
                Reach::Board => context.step(),
                Reach::Mixed => Hierarchy::new(context, hosts, choices, None).barrier(),
                Reach::Flat => barrier::dissemination(context),
            },
            Collective::Broadcast { root } => {
                let buffer = data.into_output(0..len);
                match reach(Kind::Broadcast) {
                    Reach::Board => shared::broadcast(context, buffer, root),
                    Reach::Mixed => Hierarchy::new(context, hosts, choices, Some(root)).broadcast(
                        buffer,
                        root,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => broadcast(context, choices, buffer, root, sizes),
                }
            }
            Collective::AllReduce { reducer } => match reach(Kind::AllReduce) {
                Reach::Board => shared_reduce(context, choices, data, reducer, None),
                Reach::Mixed => Hierarchy::new(context, hosts, choices, None).all_reduce(
                    data,
                    reducer,
                    scratch(memory, sizes)?,
                ),
                Reach::Flat => all_reduce(context, choices, data, reducer, scratch(memory, sizes)?),
            },
            Collective::Reduce { reducer, root } => {
                let data = data.keep_output_if(rank == root);
                match reach(Kind::Reduce) {
                    Reach::Board => shared_reduce(context, choices, data, reducer, Some(root)),
                    Reach::Mixed => Hierarchy::new(context, hosts, choices, Some(root)).reduce(
                        data,
                        reducer,
                        root,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => {
                        reduce(context, choices, data, reducer, root, scratch(memory, sizes)?)
                    }
                }
            }
            Collective::AllGather { counts } => {
                let blocks = blocks(counts, unit, size, &mut storage);
                match reach(Kind::AllGather) {
                    Reach::Board => shared::gather(context, data, blocks, None),
                    Reach::Mixed => Hierarchy::new(context, hosts, choices, None).all_gather(
                        data.into_output(blocks.of(rank)),
                        blocks,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => all_gather(
                        context,
                        choices,
                        data.into_output(blocks.of(rank)),
                        blocks,
                        sizes,
                    ),
                }
            }
            Collective::ReduceScatter { reducer, counts } => {
                let (others, own) = data.split(blocks(counts, unit, size, &mut storage), rank);
                match reach(Kind::ReduceScatter) {
                    Reach::Board => shared::reduce_scatter(context, others, own, reducer),
                    Reach::Mixed => Hierarchy::new(context, hosts, choices, None).reduce_scatter(
                        others,
                        own,
                        reducer,
                        scratch(memory, sizes)?,
                    ),
                    Reach::Flat => reduce_scatter(
                        context,
                        choices,
                        others,
                        own,
                        reducer,
                        scratch(memory, sizes)?,
                    ),
                }
            }
            // In the last three each byte has one destination, so a leader would only add hops.
            Collective::Gather { counts, root } => {
                let (blocks, (input, output)) =
                    (blocks(counts, unit, size, &mut storage), data.into_apart());
                match choices.pick(&Case::new(Kind::Gather, size, blocks.total(), None), available)
                {
                    Algorithm::Shared => shared::gather(
                        context,
                        InOut::Apart(input, output).keep_output_if(rank == root),
                        blocks,
                        Some(root),
                    ),
                    Algorithm::Tree => {
                        gather::tree(context, input, output, blocks, root, scratch(memory, sizes)?)
                    }
                    _ => gather::direct(context, input, output, blocks, root),
                }
            }
            Collective::Scatter { counts, root } => {
                let (blocks, (input, output)) =
                    (blocks(counts, unit, size, &mut storage), data.into_apart());
                match choices.pick(&Case::new(Kind::Scatter, size, blocks.total(), None), available)
                {
                    Algorithm::Shared => shared::scatter(context, input, output, blocks, root),
                    Algorithm::Tree => {
                        scatter::tree(context, input, output, blocks, root, scratch(memory, sizes)?)
                    }
                    _ => scatter::direct(context, input, output, blocks, root),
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
                        ..Case::new(Kind::AllToAll, size, 0, None)
                    },
                    available,
                ) {
                    Algorithm::Shared => {
                        shared::all_to_all(context, input, output, send, recv, uneven)
                    }
                    Algorithm::Bruck => {
                        all_to_all::bruck(context, input, output, send, scratch(memory, sizes)?)
                    }
                    _ => all_to_all::pairwise(context, input, output, send, recv),
                }
            }
        }
    }
}
