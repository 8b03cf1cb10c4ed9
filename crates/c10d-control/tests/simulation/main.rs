//! Jobs of real control planes and real agreements, on a simulated network and in simulated time.
//!
//! A seed decides a job, its faults and every delay, and the same seed gives the same run.
//! `SOAK_SEED=n SIMULATED_JOBS=1 cargo test --test simulation -- --ignored many` repeats one.

mod checks;
mod limits;
mod network;
mod program;
mod scenario;

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::time::Duration;
use std::{iter, thread};

use parking_lot::Mutex;

use self::scenario::{Harm, Hiccup, Scenario};

fn simulate_all(scenarios: impl Iterator<Item = Scenario> + Send) {
    let scenarios = Mutex::new(scenarios);
    let fails = |scenario: &Scenario| {
        let checked = catch_unwind(|| checks::check(scenario, &scenario.run()));
        checked.inspect_err(|_| eprintln!("{scenario:?}")).is_err()
    };
    let work = || Vec::from_iter(iter::from_fn(|| scenarios.lock().next()).filter(fails).take(5));
    // Two, because a job of 1,000 ranks takes 4 GiB.
    let failed =
        thread::scope(|scope| [scope.spawn(work), scope.spawn(work)].map(|it| it.join().unwrap()));
    let seeds = Vec::from_iter(failed.concat().iter().map(|scenario| scenario.seed));
    assert!(seeds.is_empty(), "seeds {seeds:?} failed");
}

#[test]
fn random_faults_cost_no_reachable_rank_and_leave_one_group() {
    let scenarios = (0..400).map(|seed| Scenario::draw(seed, None));
    assert_eq!(BTreeSet::from_iter(scenarios.clone().map(|it| it.harm.name())).len(), Harm::KINDS);
    simulate_all(scenarios);
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    for seed in 0..10 {
        let scenario = Scenario::draw(seed, None);
        assert_eq!(scenario.run(), scenario.run(), "seed {seed}");
    }
}

/// The last rank of two or three calls nobody as a rule. Taken for gone, it would go on as a second group
/// after a split.
#[test]
fn a_rank_that_refuses_calls_but_can_make_them_is_not_taken_for_gone() {
    let millis = Duration::from_millis;
    for (size, seed) in (2..=5).flat_map(|size| (0..10).map(move |seed| (size, seed))) {
        let last = size - 1;
        let mut scenario = Scenario::draw(seed, Some(size));
        scenario.round_trip = millis(2);
        scenario.hiccups = vec![
            (Hiccup::Refusal(last), millis(100), millis(1500)),
            (Hiccup::Reset(last, 1.0), millis(200), Duration::ZERO),
        ];
        (scenario.harm, scenario.harm_at) = (Harm::Split(scenario.host(last)), millis(2000));
        let run = scenario.run();
        assert!(run.taken_for_gone.is_empty(), "{scenario:?}");
        checks::check(&scenario, &run);
    }
}

/// The first job of `size` ranks with each kind of harm.
fn simulate_each_harm(size: usize) {
    let mut seen = BTreeSet::new();
    let scenarios = (0..).map(|seed| Scenario::draw(seed, Some(size)));
    simulate_all(scenarios.filter(|it| seen.insert(it.harm.name())).take(Harm::KINDS));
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
    simulate_all((first..first + jobs).map(|seed| Scenario::draw(seed, None)));
    println!("{jobs} simulated jobs from seed {first}: every check held");
}
