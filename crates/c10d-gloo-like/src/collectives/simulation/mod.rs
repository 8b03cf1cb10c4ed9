//! Every algorithm in memory, on up to 256 ranks: its results, and its cost against what it states.

mod network;

use std::sync::Arc;

use c10d_core::call::{Collective, Counts};
use c10d_core::{ReduceOp, bf16};
use c10d_kernels::{DType, Reducer};

use self::network::{Measured, simulate};
use super::cost::{Cost, Shape};
use super::runner::{Entry, entries};
use super::{Hosts, InOut, Network, Runner, Sizes, candidates, capacity};
use crate::select::{Choices, Kind, Reach};

/// One call, on elements of two bytes.
#[derive(Clone, Debug)]
struct Trial {
    kind: Kind,
    algorithm: Entry,
    leaders: Vec<usize>,
    /// Elements in a block. A collective without blocks gets as many as there are ranks.
    count: usize,
    uneven: bool,
    dtype: DType,
    reproducible: bool,
    sizes: Sizes,
    cell: usize,
}

fn sizes(segment: usize, window: usize) -> Sizes {
    Sizes { segment, window, least_block: 1, lanes: 3, scratch: usize::MAX }
}

impl Trial {
    /// Sizes at which everything fits one window.
    fn new(kind: Kind, algorithm: Entry, ranks: usize) -> Self {
        let leader = |rank: usize| match algorithm.reach {
            Reach::Board => 0,
            // Ranks go to hosts round-robin, except that the last rank is alone on its host.
            Reach::Hierarchy if rank + 1 < ranks => rank % ranks.ilog2() as usize,
            Reach::Hierarchy | Reach::Messages => rank,
        };
        let leaders = (0..ranks).map(leader).collect();
        let sizes = sizes(ranks * 64, ranks * 256);
        Self {
            kind,
            algorithm,
            leaders,
            count: 4,
            uneven: false,
            dtype: DType::U16,
            reproducible: false,
            sizes,
            cell: 64,
        }
    }

    /// For `bf16`, the sum of the ones is lost unless it is kept in `f32` until the end.
    fn value(&self, rank: usize, index: usize) -> u16 {
        match self.dtype {
            DType::Bf16 => {
                bf16::from_f32(if rank == index % self.leaders.len() { 256.0 } else { 1.0 })
                    .to_bits()
            }
            _ => (rank * 7919 + index * index + index) as u16,
        }
    }

    fn sum(&self, index: usize) -> u16 {
        let values = (0..self.leaders.len()).map(|rank| self.value(rank, index));
        match self.dtype {
            DType::Bf16 => {
                bf16::from_f32(values.map(|bits| bf16::from_bits(bits).to_f32()).sum()).to_bits()
            }
            _ => values.fold(0, u16::wrapping_add),
        }
    }

    fn run(&self) -> Measured {
        let size = self.leaders.len();
        let kind = self.kind;
        let list = format!("{}={}", kind.name(), self.algorithm.candidate.name);
        let choices = Choices::parse(&list, self.reproducible, 1, candidates).unwrap();
        let root = size * 2 / 3;
        let reducer = Reducer::new(self.dtype, ReduceOp::Sum, size).unwrap();
        let len = |from: usize, to: usize| {
            if self.uneven {
                self.count * ((to + 1 + from * usize::from(kind == Kind::AllToAll)) % 3)
            } else {
                self.count
            }
        };
        let block = |from: usize, to: usize| {
            let start = (0..to).map(|before| len(from, before)).sum();
            start..start + len(from, to)
        };
        let values = |rank: usize, range: std::ops::Range<usize>| {
            range.map(move |index| self.value(rank, index))
        };

        simulate(&self.leaders, self.cell, |network, board| {
            let rank = network.rank();
            let (outgoing, incoming): (Vec<_>, Vec<_>) =
                (0..size).map(|peer| (len(rank, peer), len(peer, rank))).unzip();
            let [counts, recv] = [&outgoing, &incoming].map(|each| {
                if self.uneven { Counts::Each(each) } else { Counts::Equal(self.count) }
            });
            let all = 0..outgoing.iter().sum();
            let own = block(rank, rank);
            let sums = |range: std::ops::Range<usize>| {
                range.map(|index| self.sum(index)).collect::<Vec<_>>()
            };
            let gathered = || (0..size).flat_map(|peer| values(peer, block(peer, peer))).collect();
            let (collective, input, expected) = match kind {
                Kind::Barrier => (Collective::Barrier, 0..0, Vec::new()),
                Kind::Broadcast => {
                    (Collective::Broadcast { root }, all.clone(), values(root, all).collect())
                }
                Kind::AllReduce => (Collective::AllReduce { reducer }, all.clone(), sums(all)),
                Kind::Reduce => (
                    Collective::Reduce { reducer, root },
                    all.clone(),
                    if rank == root { sums(all) } else { values(rank, all).collect() },
                ),
                Kind::AllGather => (Collective::AllGather { counts }, own, gathered()),
                Kind::Gather => (
                    Collective::Gather { counts, root },
                    own,
                    if rank == root { gathered() } else { Vec::new() },
                ),
                Kind::Scatter => {
                    (Collective::Scatter { counts, root }, all, values(root, own).collect())
                }
                Kind::ReduceScatter => {
                    (Collective::ReduceScatter { reducer, counts }, all, sums(own))
                }
                Kind::AllToAll => (
                    Collective::AllToAll { send: counts, recv },
                    all,
                    (0..size).flat_map(|peer| values(peer, block(peer, rank))).collect(),
                ),
            };
            let input: Vec<u16> = values(rank, input).collect();
            let in_place = matches!(kind, Kind::Broadcast | Kind::Reduce);
            let mut output = if in_place { input.clone() } else { vec![0xdddd; expected.len()] };
            let bytes = bytemuck::cast_slice_mut(&mut output);
            let data = if in_place {
                InOut::InPlace(bytes)
            } else {
                InOut::Apart(bytemuck::cast_slice(&input), bytes)
            };
            Runner::new(Hosts::new(&self.leaders), choices.clone(), self.sizes, Arc::default())
                .run(network, board, collective, data, 2)
                .unwrap();
            assert!(output == expected, "rank {rank} in {self:?}");
        })
    }

    fn stated_cost(&self) -> Cost {
        let ranks = self.leaders.len();
        let hosts = Hosts::new(&self.leaders).count();
        (self.algorithm.cost)(Shape { ranks, hosts, bytes: 2 * self.count * ranks })
    }

    fn is_hierarchical(&self) -> bool {
        self.algorithm.reach == Reach::Hierarchy
    }
}

/// A trial of every algorithm that `ranks` can run.
fn trials(ranks: usize) -> impl Iterator<Item = Trial> {
    let of_kind =
        move |kind| entries(kind).into_iter().map(move |entry| Trial::new(kind, entry, ranks));
    Kind::ALL
        .into_iter()
        .flat_map(of_kind)
        .filter(move |trial| !trial.is_hierarchical() || ranks > 2)
}

fn trial(kind: Kind, name: &str, ranks: usize) -> Trial {
    trials(ranks)
        .find(|trial| trial.kind == kind && trial.algorithm.candidate.name == name)
        .unwrap()
}

#[test]
fn every_algorithm_is_right_and_costs_what_it_says() {
    for trial in [2, 3, 4, 5, 6, 7, 8, 13, 64, 100, 256].into_iter().flat_map(trials) {
        let Measured { steps, sent, received, .. } = trial.run();
        let measured = Cost { steps, bytes: sent.max(received) };
        let stated = trial.stated_cost();
        if trial.leaders.len().is_power_of_two() && !trial.is_hierarchical() {
            assert_eq!(measured, stated, "{trial:?}");
        } else {
            assert!(
                measured.steps <= stated.steps && measured.bytes <= stated.bytes,
                "{measured:?} in {trial:?}"
            );
        }
    }
}

#[test]
fn every_algorithm_is_right_across_windows_and_with_uneven_blocks() {
    let cases =
        [(0, false), (7, true), (8, false), (9, false), (32, false), (33, true), (100, false)];
    for ranks in [2, 3, 5, 9] {
        for trial in trials(ranks) {
            for (count, uneven) in cases {
                Trial { count, uneven, sizes: sizes(48, ranks * 32), ..trial.clone() }.run();
            }
        }
    }
}

#[test]
fn sixteen_bit_floats_are_not_rounded_at_every_hop() {
    for ranks in [3, 5, 7, 12] {
        let reduces = |trial: &Trial| {
            matches!(trial.kind, Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter)
        };
        for trial in trials(ranks).filter(|trial| reduces(trial) && !trial.is_hierarchical()) {
            Trial { dtype: DType::Bf16, count: 21, sizes: sizes(48, ranks * 32), ..trial }.run();
        }
    }
}

#[test]
fn a_chain_in_rank_order_forwards_to_the_root() {
    for ranks in [2, 4, 7] {
        let sizes = Sizes { lanes: 8, ..sizes(16, 256) };
        let Measured { steps, .. } =
            Trial { reproducible: true, count: 8, sizes, ..trial(Kind::Reduce, "chain", ranks) }
                .run();
        assert!(steps < 2 * ranks, "{steps} steps for {ranks} segments on {ranks} ranks");
    }
}

#[test]
fn small_buffers_are_right_with_fewer_blocks_than_ranks() {
    for ranks in [2, 3, 5, 9] {
        for trial in trials(ranks).filter(|trial| trial.algorithm.candidate.name == "direct") {
            for count in [0, 1, 3, 7, 33] {
                let sizes = Sizes { least_block: 16, ..sizes(48, ranks * 32) };
                Trial { count, sizes, ..trial.clone() }.run();
            }
        }
    }
}

#[test]
fn ranks_take_turns_to_lead_on_hosts_of_any_sizes() {
    for leaders in [&[0, 0, 2, 2][..], &[0, 1, 0, 1, 0], &[0, 0, 0, 3, 3, 3, 3, 7, 7, 7]] {
        for trial in trials(leaders.len()).filter(Trial::is_hierarchical) {
            for (count, uneven, lanes) in
                [(1, false, 3), (100, true, 3), (333, false, 2), (50, false, 1)]
            {
                let sizes = Sizes { lanes, ..sizes(48, leaders.len() * 32) };
                Trial { leaders: leaders.into(), count, uneven, sizes, ..trial.clone() }.run();
            }
        }
    }
}

#[test]
fn a_window_for_each_lane_takes_no_more_steps_than_one() {
    let pipelined = [
        (Kind::AllReduce, &["doubling", "direct", "bruck", "ring"][..]),
        (Kind::ReduceScatter, &["direct", "bruck", "ring"]),
        (Kind::AllGather, &["ring"]),
        (Kind::Broadcast, &["direct", "tree", "chain"]),
        (Kind::Reduce, &["direct", "tree", "chain"]),
    ];
    for (kind, name) in
        pipelined.iter().flat_map(|&(kind, all)| all.iter().map(move |name| (kind, name)))
    {
        let with = |lanes| Trial {
            count: 64,
            sizes: Sizes { lanes, ..sizes(32, 128) },
            ..trial(kind, name, 4)
        };
        let stated = with(1).stated_cost().steps;
        assert_eq!(with(16).run().steps, stated, "{kind:?} by {name}");
        assert!(with(1).run().steps > stated, "{kind:?} by {name}");
    }
}

#[test]
fn between_two_hosts_each_rank_sends_its_share_of_an_all_reduce_once() {
    let bytes = 4 << 20;
    let trial = Trial {
        leaders: vec![0, 0, 2, 2],
        count: bytes / 2 / 4,
        sizes: Sizes::across_hosts(4),
        cell: 4096,
        ..trial(Kind::AllReduce, "hierarchical", 4)
    };
    assert_eq!(trial.run().sent, bytes / 2);
}

/// The figures of `docs/performance.md`. To keep the test quick, the buffer and the board are both
/// 256 times smaller than they would be, which changes no count.
#[test]
fn on_a_large_host_an_all_reduce_of_16_mib_takes_fewer_and_longer_steps() {
    const SCALE: usize = 256;
    for (ranks, steps, outbox_kib) in [(16, 33, 512), (64, 17, 1024), (192, 7, 3072)] {
        let run = |name| {
            let cell = capacity(ranks, 1) / ranks / SCALE;
            let count = (16 << 20) / SCALE / 2 / ranks;
            Trial { count, cell, ..trial(Kind::AllReduce, name, ranks) }.run()
        };
        let staged = run("two_shot");
        assert_eq!((staged.steps, staged.outbox * SCALE), (steps, outbox_kib << 10));
        assert_eq!(run("zero_copy").steps, 2);
    }
}
