//! Every algorithm in memory, on up to 256 ranks: its results, and its cost against its docs.

mod network;

use c10d_core::call::{Collective, Counts};
use c10d_core::{ReduceOp, bf16};
use c10d_kernels::{DType, Reducer};

use self::network::{Cost, simulate};
use super::all_to_all::FAN;
use super::select::{Algorithm, Choices, Kind, Reach};
use super::{InOut, Network, Runner, Sizes};

/// One call, on elements of two bytes.
#[derive(Clone, Debug)]
struct Trial {
    kind: Kind,
    algorithm: Algorithm,
    leaders: Vec<usize>,
    /// Elements in a block. A collective without blocks gets as many as there are ranks.
    count: usize,
    uneven: bool,
    dtype: DType,
    reproducible: bool,
    sizes: Sizes,
    cell: usize,
}

impl Trial {
    /// Sizes at which everything fits one window.
    fn new(kind: Kind, algorithm: Algorithm, ranks: usize) -> Self {
        let leader = |rank: usize| match algorithm.reach() {
            Reach::Board => 0,
            // Dealt round-robin, but for a last rank that is alone.
            Reach::Mixed if rank + 1 < ranks => rank % ranks.ilog2() as usize,
            _ => rank,
        };
        let (leaders, sizes) =
            ((0..ranks).map(leader).collect(), Sizes { segment: ranks * 64, window: ranks * 256 });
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

    fn run(&self) -> Cost {
        let (size, kind) = (self.leaders.len(), self.kind);
        let choices =
            Choices::new(&format!("{}={}", kind.name(), self.algorithm.name()), self.reproducible)
                .unwrap();
        let (root, reducer) =
            (size * 2 / 3, Reducer::new(self.dtype, ReduceOp::Sum, size).unwrap());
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

        simulate(&self.leaders, self.cell, |context, hosts| {
            let rank = context.rank();
            let (outgoing, incoming): (Vec<_>, Vec<_>) =
                (0..size).map(|peer| (len(rank, peer), len(peer, rank))).unzip();
            let [counts, recv] = [&outgoing, &incoming].map(|each| {
                if self.uneven { Counts::Each(each) } else { Counts::Equal(self.count) }
            });
            let (all, own) = (0..outgoing.iter().sum(), block(rank, rank));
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
            Runner::new(choices.clone(), self.sizes)
                .run(context, hosts, collective, data, 2)
                .unwrap();
            assert!(output == expected, "rank {rank} in {self:?}");
        })
    }

    /// The steps and the bytes, in the busier direction, that the algorithm's docs state.
    fn stated_cost(&self) -> (usize, usize) {
        use Algorithm::*;
        let p = self.leaders.len();
        let (n, log) = (2 * self.count * p, p.next_power_of_two().ilog2() as usize);
        let (share, extra) = (n / p * (p - 1), usize::from(!p.is_power_of_two()));
        match (self.kind, self.algorithm) {
            (_, Shared | OneShot) => (1, 0),
            (_, TwoShot) => (2, 0),
            (_, Dissemination) => (log, 0),
            (Kind::Broadcast | Kind::Reduce, Tree) => (log, n * log),
            (_, Chain) => (p - 1, n),
            (_, Doubling) => (p.ilog2() as usize + 2 * extra, n * log),
            (Kind::AllReduce, Bruck) => (2 * log, 2 * share),
            (Kind::AllReduce, Ring) => (2 * (p - 1), 2 * share),
            (Kind::AllReduce, Direct) => (2, 2 * share),
            (Kind::AllToAll, Bruck) => (log, n / 2 * log),
            (_, Pairwise) => ((p - 1).div_ceil(FAN), share),
            (_, Bruck | Tree) => (log, share),
            (_, Ring) => (p - 1, share),
            (_, Direct) => (1, share),
            // A phase on each side of a flat algorithm, which at these sizes is one of the above.
            (_, Hierarchical) => {
                let hosts = p.ilog2() as usize + 1;
                let log = hosts.next_power_of_two().ilog2() as usize;
                (3 + log + 1, n * log)
            }
        }
    }
}

fn trials(ranks: usize) -> impl Iterator<Item = Trial> {
    let of_kind = move |&kind: &Kind| {
        kind.algorithms().map(move |algorithm| Trial::new(kind, algorithm, ranks))
    };
    Kind::ALL
        .iter()
        .flat_map(of_kind)
        .filter(move |trial| trial.algorithm != Algorithm::Hierarchical || ranks > 2)
}

#[test]
fn every_algorithm_is_right_and_costs_what_it_says() {
    for trial in [2, 3, 4, 5, 6, 7, 8, 13, 64, 100, 256].into_iter().flat_map(trials) {
        let (Cost { steps, sent, received }, (stated_steps, stated_bytes)) =
            (trial.run(), trial.stated_cost());
        let measured = (steps, sent.max(received));
        if trial.leaders.len().is_power_of_two() && trial.algorithm != Algorithm::Hierarchical {
            assert_eq!(measured, (stated_steps, stated_bytes), "{trial:?}");
        } else {
            assert!(
                measured.0 <= stated_steps && measured.1 <= stated_bytes,
                "{measured:?} in {trial:?}"
            );
        }
    }
}

#[test]
fn every_algorithm_is_right_across_windows_and_with_uneven_blocks() {
    for ranks in [2, 3, 5, 9] {
        for trial in trials(ranks) {
            for (count, uneven) in [
                (0, false),
                (7, true),
                (8, false),
                (9, false),
                (32, false),
                (33, true),
                (100, false),
            ] {
                Trial {
                    count,
                    uneven,
                    sizes: Sizes { segment: 48, window: ranks * 32 },
                    ..trial.clone()
                }
                .run();
            }
        }
    }
}

#[test]
fn sixteen_bit_floats_are_not_rounded_at_every_hop() {
    for ranks in [3, 5, 7, 12] {
        for trial in trials(ranks)
            .filter(|trial| trial.kind.reduces() && trial.algorithm != Algorithm::Hierarchical)
        {
            Trial {
                dtype: DType::Bf16,
                count: 21,
                sizes: Sizes { segment: 48, window: ranks * 32 },
                ..trial
            }
            .run();
        }
    }
}

#[test]
fn a_chain_in_rank_order_forwards_to_the_root() {
    for ranks in [2, 4, 7] {
        let sizes = Sizes { segment: 16, window: 256 };
        let Cost { steps, .. } = Trial {
            reproducible: true,
            count: 8,
            sizes,
            ..Trial::new(Kind::Reduce, Algorithm::Chain, ranks)
        }
        .run();
        assert!(steps < 2 * ranks, "{steps} steps for {ranks} segments on {ranks} ranks");
    }
}

#[test]
fn between_two_hosts_an_all_reduce_sends_the_buffer_once() {
    let trial = Trial {
        leaders: vec![0, 0, 2, 2],
        count: 100_000,
        sizes: Sizes::for_group(4),
        cell: 4096,
        ..Trial::new(Kind::AllReduce, Algorithm::Hierarchical, 4)
    };
    assert_eq!(trial.run().sent, 2 * 4 * 100_000);
}
