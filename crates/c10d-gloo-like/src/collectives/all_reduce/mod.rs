//! All-reduce.

mod bruck;
mod direct;
mod doubling;
mod hierarchical;
mod one_shot;
mod ring;
mod two_shot;

use c10d_kernels::Reducer;

use super::blocks::{Blocks, windows};
use super::buffers::{InOut, Others, Scratch};
use super::table::{Row, Table};
use super::{Network, Outcome};
use crate::select::{ALWAYS, Case, KIB, Kind, few_ranks};

pub(super) struct AllReduce;

pub(super) struct Args<'a> {
    pub(super) data: InOut<'a>,
    pub(super) reducer: Reducer,
}

impl Table for AllReduce {
    const KIND: Kind = Kind::AllReduce;
    #[rustfmt::skip]
    const ROWS: &[Row<Self>] = &[
        (one_shot::ALGORITHM,     |case| Some(32 * KIB / case.ranks)),
        (two_shot::ALGORITHM,     |_| ALWAYS),
        (hierarchical::ALGORITHM, |_| ALWAYS),
        (doubling::ALGORITHM,     doubling::limit),
        (direct::ALGORITHM,       few_ranks),
        (bruck::ALGORITHM,        |case| Some(case.ranks * 64 * KIB)),
        (ring::ALGORITHM,         |_| ALWAYS),
    ];

    type Args<'a> = Args<'a>;

    #[inline(always)]
    fn case(args: &Args<'_>, ranks: usize) -> Case {
        Case::reducing(ranks, args.data.len(), args.reducer)
    }
}

/// A reduce-scatter and then an all-gather: the steps of both, and 2N(P − 1)/P bytes.
///
/// Each rank's block is at most `block_len` long in one round, so that what was reduced is still in
/// the cache when it is sent.
fn scatter_then_gather(
    network: &mut dyn Network,
    args: Args<'_>,
    mut scratch: Scratch<'_>,
    block_len: usize,
    reduce_scatter: impl Fn(&mut dyn Network, Others<'_>, InOut<'_>, Reducer, Scratch<'_>) -> Outcome,
    all_gather: impl Fn(&mut dyn Network, &mut [u8], Blocks<'_>) -> Outcome,
) -> Outcome {
    let Args { mut data, reducer } = args;
    for window in windows(data.len(), network.size() * block_len) {
        let blocks = Blocks::divide(window.len(), reducer.dtype().size(), network.size());
        let (others, own) = data.slice(window.clone()).split(blocks, network.rank());
        reduce_scatter(network, others, own, reducer, scratch.rest())?;
        all_gather(network, &mut data.output()[window], blocks)?;
    }
    Ok(())
}
