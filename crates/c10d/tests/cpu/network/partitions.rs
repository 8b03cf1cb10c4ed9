//! Living ranks that cannot reach each other, or the store.

use std::time::{Duration, Instant};

use c10d::Error;
use c10d_testkit::Network;

use super::bed::*;
use crate::support::*;

const CALL_DEADLINE: Duration = Duration::from_secs(2);
const SHRINK_DEADLINE: Duration = Duration::from_secs(5);

/// Cuts up 4 ranks, which all still reach the store on host 4. Each must get a timeout that says
/// `text`, and after `shrink` one of the `choices` must go on.
fn survive(cut: fn(Network), text: &str, choices: &[&[usize]]) {
    spread_job(4).run(|rank| {
        let pg = start(&rank);
        if rank.rank == 0 {
            cut(rank.network());
        }
        rank.meet("cut", 0..4);
        let timed = pg.with_timeout(CALL_DEADLINE);
        let error = failure(|| exchange(&timed, 1000).and_then(|()| timed.barrier()));
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        let members = regroup(&pg.with_timeout(SHRINK_DEADLINE), &rank, &[0, 1, 2, 3]);
        assert!(choices.contains(&&members[..]), "{members:?} went on");
        assert_says(&error, text);
    });
}

#[test]
fn three_go_on_without_a_rank_that_reaches_only_the_store() {
    survive(|network| network.isolate(0, &[4]), "timed out", &[&[1, 2, 3]]);
}

#[test]
fn one_half_goes_on_after_an_even_split() {
    survive(|network| network.partition(&[0, 1], &[2, 3]), "timed out", &[&[0, 1], &[2, 3]]);
}

#[test]
fn a_dead_link_is_named_and_costs_one_of_its_ends() {
    let cut = |network: Network| network.black_hole(1, 2);
    survive(cut, "between rank 1 and rank 2", &[&[0, 1, 3], &[0, 2, 3]]);
}

#[test]
fn shrink_keeps_its_deadline_on_a_rank_cut_off_from_the_store() {
    spread_job(2).deadline(2 * PROMPTLY).run(|rank| {
        let pg = start(&rank);
        if rank.rank == 1 {
            rank.network().isolate(1, &[]);
            let error = failure(|| pg.with_timeout(Duration::from_secs(1)).shrink());
            assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        }
        rank.meet("over", 0..2);
        rank.network().heal();
    });
}

#[test]
#[ignore = "slow: waits out a minute's outage"]
fn traffic_resumes_soon_after_a_long_black_hole() {
    // Only since Linux 6.15 can the pause between retransmissions be limited.
    if !c10d_testkit::can_run(&["test", "-e", "/proc/sys/net/ipv4/tcp_rto_max_ms"]) {
        return;
    }
    spread_job(3).deadline(Duration::from_secs(180)).run(|rank| {
        let pg = start(&rank);
        let network = rank.network();
        network.isolate(rank.rank, &[]);
        rank.meet("cut", 0..3);
        let healer = std::thread::spawn(move || {
            sleep_ms(60_000);
            network.heal();
            Instant::now()
        });
        exchange(&pg, 100_000).unwrap();
        pg.barrier().unwrap();
        let healed = healer.join().unwrap();
        assert!(healed.elapsed() < PROMPTLY, "it resumed {:?} later", healed.elapsed());
        rank.meet("resumed", 0..3);
        assert_all_go_on(&pg, &rank, &[0, 1, 2]);
    });
}
