//! How costs grow with the number of transfers and of ranks. `cargo xtask bench scale` runs this.
//!
//! It is written as tests because the test kit starts ranks by a test's name.

#![cfg(all(feature = "gloo", feature = "shm"))]

#[path = "../tests/support/crowd.rs"]
mod crowd;
#[path = "../tests/support/mod.rs"]
#[allow(dead_code)]
mod support;

use std::time::Instant;

use c10d::ProcessGroup;
use c10d_testkit::Outcome;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::support::*;

const COUNTS: [u32; 2] = [5_000, 50_000];
const ROUNDS: usize = 7;

fn print(outcome: &Outcome) {
    println!("{}", outcome.output(0));
}

fn report(what: &str, [few, many]: [f64; 2]) {
    println!("\n| {what} | {few:.2} | {many:.2} | {:.1} |", many / few);
}

/// Rank 1 sends a message for each tag, the highest first, so that a search would pass all others.
fn send_backwards(pg: &ProcessGroup, count: u32) {
    if pg.rank() == 1 {
        (0..count).rev().for_each(|tag| pg.send(&[tag], 0, tag).unwrap());
    }
}

fn outstanding_receives(pg: &ProcessGroup, count: u32) {
    let tags = 0..if pg.rank() == 0 { count } else { 0 };
    let receives: Vec<_> = tags.map(|tag| (tag, pg.irecv([0u32], 1, tag))).collect();
    pg.barrier().unwrap();
    send_backwards(pg, count);
    for (tag, receive) in receives {
        assert_eq!(receive.wait().unwrap().0, [tag]);
    }
}

fn early_messages(pg: &ProcessGroup, count: u32) {
    send_backwards(pg, count);
    for tag in 0..if pg.rank() == 0 { count } else { 0 } {
        let mut received = [0u32];
        pg.recv(&mut received, 1, tag).unwrap();
        assert_eq!(received, [tag]);
    }
}

fn cancellations(pg: &ProcessGroup, count: u32) {
    let receives: Vec<_> = (0..count).map(|tag| pg.irecv([0u32], 1 - pg.rank(), tag)).collect();
    assert!(receives.iter().rev().all(|receive| receive.cancel()));
}

/// The percentage of a CPU that this process uses while it sleeps with receives outstanding.
fn idle_load(pg: &ProcessGroup, count: u32) -> f64 {
    let used = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds() as f64
    };
    let receives: Vec<_> = (0..count).map(|tag| pg.irecv([0u32], 1 - pg.rank(), tag)).collect();
    let before = used();
    sleep_ms(5000);
    let load = (used() - before) / 5e6 * 100.0;
    assert!(receives.iter().all(|receive| receive.cancel()));
    pg.barrier().unwrap();
    load
}

#[test]
fn many_transfers() {
    type Work = fn(&ProcessGroup, u32);
    let works: [(&str, Work); 3] = [
        ("Outstanding receives", outstanding_receives),
        ("Early messages", early_messages),
        ("Cancellations", cancellations),
    ];
    for (layout, via) in [(Layout::Shm, "shared memory"), (Layout::Tcp, "TCP")] {
        let body = |_| {
            let pg = c10d::init().unwrap();
            for (name, work) in works {
                let time = |count| {
                    pg.barrier().unwrap();
                    let started = Instant::now();
                    work(&pg, count);
                    started.elapsed().as_secs_f64() * 1e3
                };
                let rounds = [(); ROUNDS].map(|()| COUNTS.map(time));
                let median = |index: usize| {
                    *rounds
                        .map(|times| times[index])
                        .select_nth_unstable_by(ROUNDS / 2, f64::total_cmp)
                        .1
                };
                report(
                    &format!("{name} on {via}: milliseconds for 5,000, then 50,000"),
                    [0, 1].map(median),
                );
            }
            let loads = COUNTS.map(|count| idle_load(&pg, count));
            report(&format!("An idle rank with as many receives on {via}: % of a CPU"), loads);
        };
        job(2, layout).run_and_check(body, print);
    }
}

#[test]
fn many_ranks() {
    let body = |process| {
        let loads = [1000, 10_000]
            .map(|ranks| crowd::load_on_the_store(&process, ranks).unwrap_or_default());
        report(
            "Start-up: MB through the store for 1,000 ranks, then 10,000",
            loads.map(|it| it.0 as f64 / 1e6),
        );
        report("Start-up: thousands of requests, likewise", loads.map(|it| it.1 as f64 / 1e3));
    };
    crowd::job().run_and_check(body, print);
}
