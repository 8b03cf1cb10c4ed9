//! Jobs of real control planes and real agreements, on a simulated network and in simulated time.
//!
//! A seed decides a job, its faults and every delay, and the same seed gives the same run.
//! `SOAK_SEED=n SIMULATED_JOBS=1 cargo test --test simulation -- --ignored` repeats one.

mod checks;
mod limits;
mod network;
mod program;
mod scenario;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::catch_unwind;
use std::thread;

use self::scenario::{Harm, Scenario};

fn simulate(scenario: &Scenario) {
    checks::check(scenario, &scenario.run());
}

fn simulate_all(seeds: Range<u64>) {
    let threads = thread::available_parallelism().unwrap().get();
    let fails = |&seed: &u64| {
        let scenario = Scenario::draw(seed, None);
        catch_unwind(|| simulate(&scenario)).inspect_err(|_| eprintln!("{scenario:?}")).is_err()
    };
    let failed: Vec<u64> = thread::scope(|scope| {
        let share = |first| {
            let seeds = seeds.clone().skip(first).step_by(threads);
            scope.spawn(move || Vec::from_iter(seeds.filter(fails).take(5)))
        };
        let shares: Vec<_> = (0..threads).map(share).collect();
        shares.into_iter().flat_map(|share| share.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "seeds {failed:?} failed");
}

#[test]
fn random_faults_cost_no_reachable_rank_and_leave_one_group() {
    let seeds = 0..400;
    let harm = |seed| Scenario::draw(seed, None).harm.name();
    assert_eq!(BTreeSet::from_iter(seeds.clone().map(harm)).len(), Harm::KINDS);
    simulate_all(seeds);
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    for seed in 0..10 {
        let scenario = Scenario::draw(seed, None);
        assert_eq!(scenario.run(), scenario.run(), "seed {seed}");
    }
}

/// The first job of `size` ranks with each kind of harm.
fn simulate_each_harm(size: usize) {
    let mut seen = BTreeSet::new();
    let scenarios = (0..).map(|seed| Scenario::draw(seed, Some(size)));
    for scenario in scenarios.filter(|it| seen.insert(it.harm.name())).take(Harm::KINDS) {
        println!("{size} ranks, seed {}: {}", scenario.seed, scenario.harm.name());
        simulate(&scenario);
    }
}

/// A timeout in a group of this size follows the chain of waiting ranks, and asks no others.
#[test]
fn a_job_of_seventy_ranks_survives_each_harm() {
    simulate_each_harm(70);
}

#[test]
#[ignore = "slow: every shrink checks half a million links"]
fn a_job_of_a_thousand_ranks_survives_each_harm() {
    simulate_each_harm(1000);
}

#[test]
#[ignore = "slow: simulates 100,000 jobs"]
fn many_random_faults_cost_no_reachable_rank_and_leave_one_group() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    let (first, jobs) = (setting("SOAK_SEED", 1000), setting("SIMULATED_JOBS", 100_000));
    simulate_all(first..first + jobs);
    println!("{jobs} simulated jobs from seed {first}: every check held");
}
