//! From a call to the algorithm that its table picks.

use std::pin::pin;
use std::sync::Arc;

use c10d_core::Error;
#[cfg(feature = "shm")]
use c10d_core::call::Call;
use c10d_core::call::{Collective, Counts};
use c10d_kernels::copy;
use c10d_sys::crew::Crew;
use memmap2::MmapMut;

use super::all_gather::{self, AllGather};
use super::all_reduce::{self, AllReduce};
use super::all_to_all::{self, AllToAll};
use super::barrier::Barrier;
use super::blocks::{Blocks, Offsets, offsets};
#[cfg(feature = "shm")]
use super::brief::Brief;
use super::broadcast::{self, Broadcast};
use super::buffers::{InOut, Scratch, Sizes};
use super::cost::{Cost, Shape};
use super::gather::{self, Gather};
use super::hierarchy::Hierarchy;
use super::hosts::Hosts;
use super::reduce::{self, Reduce};
use super::reduce_scatter::{self, ReduceScatter};
use super::scatter::{self, Scatter};
use super::table::{Algorithm, Row, Run, Table, mover, pick};
use super::{Board, Lane, Network, Outcome};
use crate::select::{Candidate, Case, Choices, Kind, Reach};

/// A row of any collective's table, without its code.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) candidate: Candidate,
    pub(super) reach: Reach,
    pub(super) scratch: fn(Sizes) -> usize,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the simulation reads it"))]
    pub(super) cost: fn(Shape) -> Cost,
}

pub(super) fn entries(kind: Kind) -> Vec<Entry> {
    fn of<T: Table>() -> Vec<Entry> {
        let entry = |(algorithm, limit): &Row<T>| Entry {
            candidate: algorithm.candidate(*limit),
            reach: algorithm.reach(),
            scratch: algorithm.scratch,
            cost: algorithm.cost,
        };
        T::ROWS.iter().map(entry).collect()
    }
    match kind {
        Kind::Barrier => of::<Barrier>(),
        Kind::Broadcast => of::<Broadcast>(),
        Kind::AllReduce => of::<AllReduce>(),
        Kind::Reduce => of::<Reduce>(),
        Kind::AllGather => of::<AllGather>(),
        Kind::ReduceScatter => of::<ReduceScatter>(),
        Kind::Gather => of::<Gather>(),
        Kind::Scatter => of::<Scatter>(),
        Kind::AllToAll => of::<AllToAll>(),
    }
}

/// The algorithms of a collective, in order of preference.
pub(crate) fn candidates(kind: Kind) -> Vec<Candidate> {
    entries(kind).iter().map(|entry| entry.candidate).collect()
}

/// The names of the algorithms of a collective that a group with this `reach` can be made to run.
pub(crate) fn runnable(kind: Kind, reach: Reach, reproducible: bool) -> Vec<&'static str> {
    let can_run =
        |entry: &Entry| reach.allows(entry.reach) && (entry.candidate.ordered || !reproducible);
    entries(kind).into_iter().filter(can_run).map(|entry| entry.candidate.name).collect()
}

/// What a group keeps between calls in order to run them.
#[derive(Debug)]
pub(crate) struct Runner {
    hosts: Hosts,
    /// How far the group's ranks share memory. Algorithms over messages can run whatever this is.
    reach: Reach,
    choices: Choices,
    sizes: Sizes,
    crew: Arc<Crew>,
    /// Mapped by the first call that needs it. Unlike a heap allocation, a mapping takes memory
    /// only for the pages that calls touch, and returns all of them when it is dropped.
    scratch: Option<MmapMut>,
}

/// Turns counts of elements into blocks of bytes; uneven ones are kept in `storage`.
#[inline(always)]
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

/// Lends the scratch memory for an algorithm with this `need`. It is mapped first if need be.
fn scratch_for(
    memory: &mut Option<MmapMut>,
    need: usize,
    sizes: Sizes,
) -> Result<Scratch<'_>, Error> {
    let bytes: &mut [u8] = match memory {
        None if need == 0 => &mut [],
        None => {
            let total = |entry: Entry| Scratch::total((entry.scratch)(sizes), sizes);
            let most = Kind::ALL.into_iter().flat_map(entries).map(total).max().unwrap_or(0);
            let mapped = MmapMut::map_anon(most)
                .map_err(|error| Error::io("cannot allocate scratch memory", error))?;
            memory.insert(mapped)
        }
        Some(bytes) => bytes,
    };
    Ok(Scratch::new(bytes, need, sizes))
}

impl Runner {
    pub(crate) fn new(hosts: Hosts, choices: Choices, sizes: Sizes, crew: Arc<Crew>) -> Self {
        let reach = Reach::of(hosts.count(), hosts.ranks().len());
        Self { hosts, reach, choices, sizes, crew, scratch: None }
    }

    pub(crate) fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    /// The plan for a call that is small enough to need no algorithm, unless the user has chosen one.
    #[cfg(feature = "shm")]
    #[inline(always)]
    pub(crate) fn brief(&self, call: &Call<'_>) -> Option<Brief> {
        let brief =
            Brief::of(call, self.hosts.ranks().len()).filter(|_| self.reach == Reach::Board)?;
        (!self.choices.is_forced(brief.kind, brief.bytes)).then_some(brief)
    }

    /// Runs a collective on elements of `unit` bytes.
    #[inline(always)]
    pub(crate) fn run(
        &mut self,
        network: &impl Network,
        board: Option<&mut dyn Board>,
        collective: Collective<'_>,
        data: InOut<'_>,
        unit: usize,
    ) -> Outcome {
        let rank = network.rank();
        let size = network.size();
        if size == 1 {
            if let InOut::Apart(input, output) = data {
                copy(output, input);
            }
            return Ok(());
        }
        let mut storage = Offsets::new();
        match collective {
            Collective::Barrier => self.dispatch::<Barrier>(network, board, ()),
            Collective::Broadcast { root } => {
                let len = data.len();
                let buffer = data.into_output(0..len);
                self.dispatch::<Broadcast>(network, board, broadcast::Args { buffer, root })
            }
            Collective::AllReduce { reducer } => {
                self.dispatch::<AllReduce>(network, board, all_reduce::Args { data, reducer })
            }
            Collective::Reduce { reducer, root } => {
                let data = data.keep_output_if(rank == root);
                let ordered = self.choices.is_reproducible();
                self.dispatch::<Reduce>(
                    network,
                    board,
                    reduce::Args { data, reducer, root, ordered },
                )
            }
            Collective::AllGather { counts } => {
                let blocks = blocks(counts, unit, size, &mut storage);
                self.dispatch::<AllGather>(network, board, all_gather::Args { data, blocks })
            }
            Collective::ReduceScatter { reducer, counts } => {
                let (others, own) = data.split(blocks(counts, unit, size, &mut storage), rank);
                let args = reduce_scatter::Args { others, own, reducer };
                self.dispatch::<ReduceScatter>(network, board, args)
            }
            Collective::Gather { counts, root } => {
                let blocks = blocks(counts, unit, size, &mut storage);
                let (input, output) = data.into_apart();
                self.dispatch::<Gather>(
                    network,
                    board,
                    gather::Args { input, output, blocks, root },
                )
            }
            Collective::Scatter { counts, root } => {
                let blocks = blocks(counts, unit, size, &mut storage);
                let (input, output) = data.into_apart();
                self.dispatch::<Scatter>(
                    network,
                    board,
                    scatter::Args { input, output, blocks, root },
                )
            }
            Collective::AllToAll { send, recv } => {
                let uneven = matches!(send, Counts::Each(_));
                let mut more_storage = Offsets::new();
                let send = blocks(send, unit, size, &mut storage);
                let recv = blocks(recv, unit, size, &mut more_storage);
                let (input, output) = data.into_apart();
                let args = all_to_all::Args { input, output, send, recv, uneven };
                self.dispatch::<AllToAll>(network, board, args)
            }
        }
    }

    /// The algorithm for a call. It `may_lend` unless that has been tried.
    #[inline(always)]
    fn choose<T: Table>(
        &self,
        args: &T::Args<'_>,
        case: Case,
        may_lend: bool,
    ) -> &'static Algorithm<T> {
        pick::<T, _>(&self.choices, args, case, |algorithm| {
            let lends = matches!(algorithm.run, Run::Lending(_));
            (self.reach.allows(algorithm.reach()) && (may_lend || !lends)).then_some(algorithm)
        })
    }

    #[inline(always)]
    fn dispatch<'a, T: Table>(
        &'a mut self,
        network: &'a impl Network,
        board: Option<&mut dyn Board>,
        args: T::Args<'a>,
    ) -> Outcome {
        let case = T::case(&args, network.size());
        self.run_chosen(self.choose::<T>(&args, case, true), case, network, board, args)
    }

    fn run_chosen<'a, T: Table>(
        &'a mut self,
        algorithm: &Algorithm<T>,
        case: Case,
        network: &'a impl Network,
        board: Option<&mut dyn Board>,
        mut args: T::Args<'a>,
    ) -> Outcome {
        const SEATED: &str = "all ranks share memory";
        let need = (algorithm.scratch)(self.sizes);
        match algorithm.run {
            Run::Board(run) => run(board.expect(SEATED), mover::<T>(&self.crew, case), args),
            Run::Lending(run) => {
                let board = board.expect(SEATED);
                if run(board, mover::<T>(&self.crew, case), &mut args)? {
                    return Ok(());
                }
                let staged = self.choose::<T>(&args, case, false);
                self.run_chosen(staged, case, network, Some(board), args)
            }
            Run::Hierarchy(run) => {
                let Self { hosts, choices, sizes, crew, scratch, .. } = self;
                let hierarchy = Hierarchy::new(Lane::new(network), board, hosts, choices, crew);
                run(hierarchy, args, scratch_for(scratch, need, *sizes)?)
            }
            Run::Messages(run) => {
                let scratch = scratch_for(&mut self.scratch, need, self.sizes)?;
                let lane = Lane::new(network);
                lane.drive(pin!(run(lane, args, scratch)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use c10d_core::ReduceOp;
    use c10d_kernels::{DType, Reducer};

    use super::*;

    fn parse(list: &str, reproducible: bool) -> Result<Choices, Error> {
        Choices::parse(list, reproducible, 1, candidates)
    }

    fn all_reduce(choices: &Choices, reach: Reach, ranks: usize, bytes: usize) -> &'static str {
        let reducer = Reducer::new(DType::F32, ReduceOp::Sum, ranks).unwrap();
        let buffer = vec![0; bytes];
        let args = all_reduce::Args { data: InOut::Input(&buffer), reducer };
        let hosts = Hosts::new(&[0]);
        let runner = Runner::new(hosts, choices.clone(), Sizes::on_one_host(ranks), Arc::default());
        Runner { reach, ..runner }.choose::<AllReduce>(&args, Case::new(ranks, bytes), true).name
    }

    #[test]
    fn an_algorithm_is_forced_only_within_its_range_and_the_last_item_wins() {
        let list = "all_reduce=two_shot:-4K,all_reduce=ring: 1K - 2K ,all_reduce=direct:1M-";
        let choices = parse(list, false).unwrap();
        let sizes = [0, 1023, 1024, 2048, 2049, 4096, 4097, 1 << 20];
        assert_eq!(
            sizes.map(|bytes| all_reduce(&choices, Reach::Board, 2, bytes)),
            ["two_shot", "two_shot", "ring", "ring", "two_shot", "two_shot", "one_shot", "direct"]
        );
        let printed = "all_reduce=two_shot:0-4K,all_reduce=ring:1K-2K,all_reduce=direct:1M- ";
        assert!(choices.to_string().contains(printed), "{choices}");
    }

    #[test]
    fn a_forced_algorithm_wins_where_it_can_run() {
        let choices = parse(" All-Reduce = TWO_SHOT ,", false).unwrap();
        assert_eq!(all_reduce(&choices, Reach::Board, 4, 8), "two_shot");
        assert_eq!(all_reduce(&choices, Reach::Messages, 4, 8), "doubling");
    }

    #[test]
    fn reproducible_reductions_fold_in_rank_order_at_any_scale() {
        let choices = parse("", true).unwrap();
        for (ranks, bytes) in [(2, 8), (1000, 8), (1000, 1 << 30)] {
            assert_eq!(all_reduce(&choices, Reach::Hierarchy, ranks, bytes), "direct");
        }
    }

    #[test]
    fn every_collective_has_an_ordered_algorithm_at_the_board_and_over_messages() {
        for kind in Kind::ALL {
            for reach in [Reach::Board, Reach::Messages] {
                let will_do = |entry: &Entry| entry.reach == reach && entry.candidate.ordered;
                assert!(entries(kind).iter().any(will_do), "{kind:?} by {reach:?}");
            }
        }
    }

    #[test]
    fn a_wrong_list_says_what_would_be_right() {
        let message = |list, reproducible| parse(list, reproducible).unwrap_err().to_string();
        assert!(message("ring", false).contains("all_reduce=ring"));
        for range in ["", "4K", "4X-", "2K-1K", "1-2-3"] {
            let list = format!("all_reduce=ring:{range}");
            let message = parse(&list, false).unwrap_err().to_string();
            assert!(message.contains("must look like 4K-1M"), "{message}");
        }
        assert!(message("allreduce=ring", false).contains("barrier, broadcast, all_reduce"));
        assert!(message("gather=ring", false).ends_with("shared, tree, direct"));
        assert!(message("all_reduce=ring", true).ends_with("one_shot, two_shot, direct"));
    }
}
