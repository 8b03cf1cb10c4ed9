//! Measurements on links with a rate and a delay. `cargo xtask bench links hosts sockets` runs them.
//!
//! They are written as tests because the test kit starts ranks by a test's name.

#![cfg(all(feature = "gloo", feature = "shm", feature = "tls"))]

mod choice;
mod rate;
mod sockets;
#[path = "../../tests/support/mod.rs"]
#[allow(dead_code)]
mod support;

use std::time::{Duration, Instant};

use c10d::{ProcessGroup, ReduceOp};
use c10d_testkit::{Job, Link, Rank};

/// One way.
const DELAYS_MS: [u64; 2] = [2, 10];

fn gigabit(delay_ms: u64) -> Link {
    Link::default().mbit_per_s(1000.0).round_trip(Duration::from_millis(2 * delay_ms))
}

/// Runs a job, and prints what its rank 0 has printed.
fn run(job: Job, body: impl FnOnce(Rank)) {
    job.deadline(Duration::from_secs(3600))
        .run_and_check(body, |outcome| println!("{}", outcome.output(0)));
}

fn row(rank: &Rank, cells: &[String]) {
    if rank.rank == 0 {
        println!("\n| {} |", cells.join(" | "));
    }
}

/// The median, over `rounds` after one to warm up, of the slowest rank's seconds.
fn time(pg: &ProcessGroup, rounds: usize, mut call: impl FnMut()) -> f64 {
    let once = |_| {
        pg.barrier().unwrap();
        let started = Instant::now();
        call();
        started.elapsed().as_secs_f64()
    };
    let mut times: Vec<f64> = (0..=rounds).map(once).collect();
    pg.all_reduce(&mut times, ReduceOp::Max).unwrap();
    *times[1..].select_nth_unstable_by(rounds / 2, f64::total_cmp).1
}
