//! `join`, `admit` and `job_ranks`.

use std::time::Duration;

use c10d::store::{MemoryStore, Store};
use c10d::{Builder, Error, ProcessGroup};
use c10d_testkit::{Job, Rank, conformance};

use super::with_newcomers;
use crate::support::*;

fn admit_until(mut pg: ProcessGroup, size: usize) -> ProcessGroup {
    while pg.world_size() < size {
        pg = pg.admit().unwrap().unwrap_or(pg);
        sleep_ms(2);
    }
    pg
}

/// Calls `admit` until any rank finds that `name` has been posted, and checks that nobody comes in.
fn admit_nobody_until(pg: &ProcessGroup, rank: &Rank, name: &str) {
    while !pg.all_gather_object(&rank.directory().join(name).exists()).unwrap().contains(&true) {
        assert!(pg.admit().unwrap().is_none());
        sleep_ms(2);
    }
}

#[test]
fn newcomers_come_last_and_never_get_a_number_that_was_used() {
    for &layout in LAYOUTS {
        with_newcomers(job(5, layout), 3, 5).expendable(3).run(|rank| {
            let mut pg = match rank.rank {
                0..3 => admit_until(c10d::init().unwrap(), 4),
                3 => c10d::builder().join().unwrap(),
                _ => {
                    rank.fetch::<bool>("shrunk");
                    c10d::builder().join().unwrap()
                }
            };
            if rank.rank < 4 {
                assert_eq!((pg.rank(), pg.job_ranks()), (rank.rank, &[0, 1, 2, 3][..]));
                conformance::shapes(&pg);
                rank.meet("grown", 0..4);
                if rank.rank == 3 {
                    die();
                }
                assert_lost(&failure(|| pg.barrier()), 3);
                pg = pg.shrink().unwrap();
                rank.post("shrunk", true);
                pg = admit_until(pg, 4);
            }
            assert_eq!(pg.job_ranks(), [0, 1, 2, 4]);
            assert_eq!(pg.all_gather_object(&rank.rank).unwrap(), [0, 1, 2, 4]);
            conformance::shapes(&pg);
            let last = pg.split((pg.rank() >= 2).then_some(0), 0).unwrap();
            assert!(last.is_none_or(|last| last.job_ranks() == [2, 4]));
        });
    }
}

#[test]
fn a_job_of_one_grows_with_tls_and_a_secret() {
    let job = Wiring { sockets: 2, tls: true }.apply(job_on_hosts(&[0, 1]));
    with_newcomers(job, 1, 2).env("C10D_SECRET", "s").run(|rank| {
        let pg = if rank.rank == 0 {
            admit_until(c10d::init().unwrap(), 2)
        } else {
            c10d::builder().join().unwrap()
        };
        assert_eq!(pg.topology().host_count(), 2);
        conformance::shapes(&pg);
    });
}

#[test]
fn a_job_that_met_in_a_file_grows() {
    with_newcomers(Job::new(3), 2, 3).env("LOCAL_WORLD_SIZE", 2).run(|rank| {
        let builder =
            c10d::builder().init_method(format!("file://{}/store", rank.directory().display()));
        let pg = if rank.rank < 2 {
            admit_until(builder.init().unwrap(), 3)
        } else {
            builder.join().unwrap()
        };
        assert_eq!(pg.all_gather_object(&rank.rank).unwrap(), [0, 1, 2]);
    });
}

#[test]
fn a_newcomer_that_does_not_fit_is_told_why_and_harms_nothing() {
    type Change = fn(Builder) -> Builder;
    let misfits: [(Change, &str); 6] = [
        (|builder| builder.secret("another"), "the job's C10D_SECRET"),
        (|builder| builder.reproducible(true), "C10D_REPRODUCIBLE=1"),
        (|builder| builder.checked(true), "C10D_DEBUG=detail"),
        (|builder| builder.algorithm("all_reduce=ring"), "all_reduce=ring"),
        (|builder| builder.threads(2), "C10D_THREADS"),
        (|builder| builder.min_world_size(2), "min_world_size=2"),
    ];
    with_newcomers(plain_job(3), 2, 3).run(|rank| {
        if rank.rank < 2 {
            let pg = c10d::init().unwrap();
            admit_nobody_until(&pg, &rank, "refused");
            rank.meet("unharmed", 0..3);
            return conformance::shapes(&admit_until(pg, 3));
        }
        for (change, reason) in misfits {
            let error = failure(|| change(c10d::builder()).join());
            assert!(matches!(error, Error::Config { .. }), "{error}");
            assert_says(&error, reason);
        }
        assert_says(&failure(|| c10d::builder().elastic(0u8)), "an elastic job");
        assert_says(&failure(c10d::init), "C10D_JOIN is set");
        rank.post("refused", true);
        rank.meet("unharmed", 0..3);
        let pg = c10d::builder().join().unwrap();
        assert_eq!(pg.job_ranks(), [0, 1, 2]);
        conformance::shapes(&pg);
    });
}

#[test]
fn a_newcomer_of_another_release_is_told_so() {
    let store = MemoryStore::new();
    let pg = c10d::builder().store(store.clone()).rank(0).world_size(1).init().unwrap();
    // A knock's layout is the same in every release: a nonce, the release, a record and a proof.
    store.append("c10d/lobby", b"\x07\x059.9.9\x00\x00").unwrap();
    assert!(pg.admit().unwrap().is_none());
    let answer = || store.get(&format!("c10d/lobby/{:032x}", 7)).unwrap();
    eventually("the knock is answered", || answer().is_some());
    let answer = answer().unwrap();
    assert_eq!(answer[0], 0, "a refusal is the first variant");
    assert!(String::from_utf8_lossy(&answer).contains("it has release 9.9.9 of c10d"));
}

#[test]
fn a_newcomer_that_dies_while_it_waits_costs_nothing() {
    with_newcomers(plain_job(3), 2, 3).expendable(2).run(|rank| {
        let keys = || launchers_store().keys().unwrap();
        if rank.rank == 2 {
            std::thread::spawn(|| c10d::builder().join());
            eventually("it has knocked", || keys().iter().any(|key| key.ends_with("lobby")));
            rank.post("knocked", true);
            die();
        }
        let pg = c10d::init().unwrap();
        rank.fetch::<bool>("knocked");
        sleep_ms(100);
        assert!(pg.admit().unwrap().is_none());
        pg.barrier().unwrap();
        eventually("its knock is removed", || {
            launchers_store().get("c10d/lobby").unwrap() == Some(Vec::new())
        });
    });
}

#[test]
fn join_gives_up_at_its_deadline_and_leaves_no_knock() {
    let store = MemoryStore::new();
    let builder = c10d::builder().store(store.clone()).timeout(Duration::from_millis(300));
    let error = failure(|| builder.join());
    assert!(matches!(error, Error::Timeout { .. }), "{error}");
    assert_says(&error, "nobody has answered");
    assert_eq!(store.get("c10d/lobby").unwrap(), Some(Vec::new()));
}

#[test]
fn only_the_latest_group_of_the_whole_job_admits() {
    with_newcomers(plain_job(3), 2, 3).run(|rank| {
        if rank.rank == 2 {
            return c10d::builder().join().unwrap().barrier().unwrap();
        }
        let first = c10d::init().unwrap();
        let part = first.split(Some(0), 0).unwrap().unwrap();
        assert_says(&failure(|| part.admit()), "only the group of the whole job");
        let grown = admit_until(first.clone(), 3);
        assert_says(&failure(|| first.admit()), "has grown");
        part.barrier().unwrap();
        grown.barrier().unwrap();
        assert_says(&failure(|| first.shrink()), "has grown");
    });
}
