//! Measurements that need a special set-up, and that no other library's benchmark matches.
//! `cargo xtask bench scenes` runs them.
//!
//! They are written as tests because the test kit starts ranks by a test's name.

#![cfg(all(feature = "gloo", feature = "shm"))]

#[path = "../tests/support/mod.rs"]
#[allow(dead_code)]
mod support;

use std::hint::black_box;
use std::time::Instant;

use c10d::{ProcessGroup, ReduceOp};
use c10d_testkit::Rank;

use crate::support::*;

const ROUNDS: usize = 21;
/// One element in this many of a result is checked.
const CHECK_STRIDE: usize = 1021;

type Variant<'a> = &'a dyn Fn(&mut [f32]);

/// For each variant, the median over alternating rounds of the slowest rank's milliseconds.
fn measure<const N: usize>(
    pg: &ProcessGroup,
    bytes: usize,
    variants: [Variant<'_>; N],
) -> [f64; N] {
    let mut buffer = vec![0f32; bytes / 4];
    let mut times = [[0.0; ROUNDS]; N];
    for round in 0..ROUNDS {
        for (variant, times) in variants.iter().zip(&mut times) {
            buffer.fill(1.0);
            pg.barrier().unwrap();
            let started = Instant::now();
            variant(&mut buffer);
            times[round] = started.elapsed().as_secs_f64() * 1e3;
            assert!(buffer.iter().step_by(CHECK_STRIDE).all(|&sum| sum == pg.world_size() as f32));
        }
    }
    slowest_medians(pg, times)
}

fn slowest_medians<const N: usize>(pg: &ProcessGroup, mut times: [[f64; ROUNDS]; N]) -> [f64; N] {
    pg.all_reduce(&mut times, ReduceOp::Max).unwrap();
    times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1)
}

fn report(rank: &Rank, scene: &str, plain: f64, better: f64) {
    if rank.rank == 0 {
        println!("\n| {scene} | {plain:.2} | {better:.2} | {:.2} |", plain / better);
    }
}

#[test]
fn host_aware_beside_flat() {
    let body = |rank: Rank| {
        let init = |name| c10d::builder().algorithm(format!("all_reduce={name}")).init().unwrap();
        let groups = ["hierarchical", "direct", "ring"].map(init);
        let [aware, direct, ring] = groups
            .each_ref()
            .map(|pg| move |buffer: &mut [f32]| pg.all_reduce(buffer, ReduceOp::Sum).unwrap());
        for mebibytes in [1, 16, 128] {
            let [aware, direct, ring] =
                measure(&groups[0], mebibytes << 20, [&aware, &direct, &ring]);
            let scene = format!(
                "2 hosts of 2 ranks, {mebibytes} MiB: the best flat algorithm, then host-aware"
            );
            report(&rank, &scene, direct.min(ring), aware);
        }
    };
    job_on_hosts(&[0, 0, 1, 1]).run_and_check(body, |outcome| println!("{}", outcome.output(0)));
}

fn compute(steps: u64) {
    black_box((0..steps).fold(1.0f64, |value, _| black_box(value).sqrt() + 1.0));
}

#[test]
fn enqueue_beside_blocking() {
    let body = |rank: Rank| {
        let pg = c10d::init().unwrap();
        let reduce = |buffer: &mut [f32]| pg.all_reduce(buffer, ReduceOp::Sum).unwrap();
        // Two workers and two callers would need four CPUs, so only one rank has work of its own.
        let own_work = || compute(if rank.rank == 0 { 1_000_000 } else { 0 });
        let alone = |buffer: &mut [f32]| {
            own_work();
            for sum in buffer.iter_mut().step_by(CHECK_STRIDE) {
                *sum = 2.0;
            }
        };
        let in_turn = |buffer: &mut [f32]| {
            reduce(buffer);
            own_work();
        };
        let at_once = |buffer: &mut [f32]| {
            pg.scope(|scope| {
                let work = scope.enqueue(|pg| pg.all_reduce(buffer, ReduceOp::Sum));
                own_work();
                work.wait()
            })
            .unwrap();
        };
        let [alone, in_turn, at_once] = measure(&pg, 16 << 20, [&alone, &in_turn, &at_once]);
        let scene = format!("16 MiB and {alone:.1} ms of computing: blocking, then `enqueue`d");
        report(&rank, &scene, in_turn, at_once);
    };
    plain_job(2).run_and_check(body, |outcome| println!("{}", outcome.output(0)));
}

#[test]
fn bulk_object_beside_buffer() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Bulk(#[serde(with = "c10d::bulk")] Vec<u8>);

    let body = |rank: Rank| {
        let pg = c10d::init().unwrap();
        let (mut buffer, bulk) = (vec![7u8; 8 << 20], Bulk(vec![7; 8 << 20]));
        let mut times = [[0.0; ROUNDS]; 3];
        for round in 0..ROUNDS {
            for (variant, times) in times.iter_mut().enumerate() {
                pg.barrier().unwrap();
                let started = Instant::now();
                match (pg.rank(), variant) {
                    (0, 0) => pg.send(&buffer, 1, 0).unwrap(),
                    (0, 1) => pg.send_object(&bulk, 1, 0).unwrap(),
                    (0, _) => pg.send_object(&buffer, 1, 0).unwrap(),
                    (_, 0) => assert_eq!(pg.recv(&mut buffer, 0, 0).unwrap().len, 8 << 20),
                    (_, 1) => assert_eq!(pg.recv_object::<Bulk>(0, 0).unwrap().0.len(), 8 << 20),
                    _ => assert_eq!(pg.recv_object::<Vec<u8>>(0, 0).unwrap().len(), 8 << 20),
                }
                times[round] = started.elapsed().as_secs_f64() * 1e3;
            }
        }
        let [plain, bulk, serde] = slowest_medians(&pg, times);
        report(&rank, "An object with `c10d::bulk`", bulk, plain);
        report(&rank, "A plain `Vec<u8>` in an object", serde, plain);
    };
    job(2, Layout::Shm).run_and_check(body, |outcome| println!("{}", outcome.output(0)));
}
