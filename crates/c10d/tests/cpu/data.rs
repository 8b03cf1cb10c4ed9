//! Awkward lengths and awkward numbers.

use c10d::{ProcessGroup, ReduceOp, Transport};
use c10d_gloo_like::testing::force_each_algorithm;
use c10d_testkit::conformance::{self, Check, Form};

use crate::support::*;

/// Runs `body` on every layout, with each algorithm of the reductions in turn.
fn with_every_reduction(size: usize, body: impl Fn(&ProcessGroup)) {
    for &layout in LAYOUTS {
        job(size, layout).run(|_| {
            for list in force_each_algorithm().into_iter().filter(|list| list.contains("reduce")) {
                body(&c10d::builder().algorithm(list).init().unwrap());
            }
        });
    }
}

#[test]
fn every_collective_takes_tiny_and_empty_buffers() {
    for size in [1, 4, 5] {
        on_every_layout(size, |pg, _| {
            for count in [0, 1, 3] {
                for form in Form::ALL {
                    Check::new(&pg, count).run::<f64>(form, ReduceOp::Sum);
                }
            }
            Check::new(&pg, 1000).run::<f32>(Form::AllReduce, ReduceOp::Sum);
        });
    }
}

#[test]
fn very_uneven_blocks_give_right_results() {
    on_every_layout(3, |pg, _| {
        // In the all-to-all, rank 1 neither sends nor receives.
        let uneven_forms = [
            Form::AllGatherV,
            Form::GatherV,
            Form::ScatterV,
            Form::ReduceScatterV,
            Form::AllToAllV,
        ];
        for form in uneven_forms {
            Check::new(&pg, 0).counts(&[5, 0, 1_000_003]).root(1).run::<i32>(form, ReduceOp::Sum);
        }
    });
}

#[test]
#[ignore = "slow: moves gigabytes"]
fn buffers_past_two_gibibytes_arrive_whole_in_bounded_memory() {
    on_every_layout(2, |pg, _| {
        let mut growth = 0;
        conformance::past_two_gibibytes(&pg, |call| growth += peak_growth(call));

        // The root of a broadcast may run 64 MiB ahead.
        assert!(growth < 96 << 20, "{growth} bytes");
    });
}

#[test]
#[ignore = "slow: moves gigabytes"]
fn scratch_memory_does_not_grow_with_the_buffer() {
    for size in [2, 4] {
        for &layout in LAYOUTS {
            let body = |rank: c10d_testkit::Rank| {
                let pg = c10d::init().unwrap();
                let mut buffer = vec![1f32; 1 << 28];
                pg.barrier().unwrap();
                let growth = peak_growth(|| pg.all_reduce(&mut buffer, ReduceOp::Sum).unwrap());
                rank.post(&format!("growth-{}", rank.rank), growth);
                assert!(buffer.iter().all(|&sum| sum == size as f32));
            };
            job(size, layout).run_and_check(body, |outcome| {
                let growth = (0..size)
                    .map(|rank| outcome.posted::<usize>(&format!("growth-{rank}")).unwrap())
                    .max()
                    .unwrap();
                println!(
                    "1 GiB all-reduce, {size} ranks, {layout:?}: peak memory rose by {:.1} MiB",
                    growth as f64 / f64::from(1 << 20)
                );
                assert!(growth < 32 << 20);
            });
        }
    }
}

#[test]
fn narrow_floats_round_once_and_integer_averages_truncate() {
    with_every_reduction(4, conformance::narrow_floats_and_averages);
}

#[test]
fn min_and_max_propagate_nan_and_order_signed_zeros() {
    with_every_reduction(3, conformance::nan_and_signed_zero);
}

#[test]
fn rounding_is_the_same_everywhere() {
    const VALUES: [f32; 4] = [1e8, 1.0, -1e8, 1.0];
    let sum = |pg: &ProcessGroup, len: usize, run: usize| {
        sleep_ms(((pg.rank() * 7 + run * 5 + len) % 11) as u64);
        let mut buffer = vec![VALUES[pg.rank()]; len];
        pg.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
        buffer
    };
    for &layout in LAYOUTS {
        job(4, layout).run(|_| {
            let runs = [c10d::init().unwrap(), c10d::init().unwrap()];
            for len in [1, 1000, 4 << 20] {
                let mut first = sum(&runs[0], len, 0);
                runs[0].broadcast(&mut first, 0).unwrap();
                assert!((0..2).all(|run| sum(&runs[run], len, run + 1) == first));
            }

            let in_rank_order = VALUES.into_iter().reduce(|a, b| a + b).unwrap();
            for transport in [Transport::Auto, Transport::Tcp] {
                let pg = c10d::builder().reproducible(true).transport(transport).init().unwrap();
                for len in [1, 1000, 4 << 20] {
                    let mut at_root = vec![VALUES[pg.rank()]; len];
                    let mut scattered = vec![0.0; len / 4];
                    pg.reduce_scatter(&at_root[..len / 4 * 4], &mut scattered, ReduceOp::Sum)
                        .unwrap();
                    pg.reduce(&mut at_root, ReduceOp::Sum, 1).unwrap();
                    let mut results = sum(&pg, len, 0);
                    results.extend(scattered);
                    if pg.rank() == 1 {
                        results.extend(at_root);
                    }
                    assert!(results.into_iter().all(|result| result == in_rank_order));
                }
            }
        });
    }
}

#[test]
#[cfg(feature = "shm")]
fn between_two_hosts_an_all_reduce_sends_its_buffer_once() {
    const BYTES: usize = 16 << 20;
    let sent = || {
        let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
        let (_, counters) = table.split_once("eth0:").unwrap();
        counters.split_whitespace().nth(8).unwrap().parse::<usize>().unwrap()
    };
    job_on_hosts(&[0, 0, 1, 1]).run(|rank| {
        let pg = c10d::init().unwrap();
        let mut buffer = vec![1f32; BYTES / 4];
        let before = sent();
        rank.meet("counted", 0..4);
        pg.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
        rank.meet("reduced", 0..4);
        // The margin is for headers, acknowledgements, and what TCP sends again to a receiver that
        // was kept waiting.
        let on_link = sent() - before;
        assert!((BYTES..BYTES + BYTES / 10).contains(&on_link), "{on_link}");
        assert!(buffer.iter().all(|&sum| sum == 4.0));
    });
}
