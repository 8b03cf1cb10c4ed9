//! Carrying on without a rank.

use std::sync::Arc;
use std::time::Duration;

use c10d::store::{Route, Store, TcpStore, TcpStoreOptions};
use c10d::{Error, ProcessGroup, ReduceOp, Result};
use c10d_testkit::conformance;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

/// Checks that a shrunk group works, and is made of `ranks` of the job.
fn assert_made_of(pg: &ProcessGroup, own: usize, ranks: &[usize]) {
    assert_eq!(pg.all_gather_object(&own).unwrap(), ranks);
    conformance::shapes(pg);
}

#[test]
fn survivors_go_on_twice_and_know_the_last_common_call() {
    for &layout in LAYOUTS {
        job(5, layout).expendable(0).expendable(3).run(|rank| {
            let pg = c10d::init().unwrap();
            assert_eq!((pg.parent_ranks(), pg.last_common_call()), (None, None));
            rank.meet("formed", 0..5);
            if rank.rank == 0 {
                die_soon();
            }
            assert_lost(&until_failure(|| pg.all_reduce(&mut [1f32; 50_000], ReduceOp::Sum)), 0);

            let smaller = pg.shrink().unwrap();
            assert_eq!(smaller.parent_ranks(), Some(&[1, 2, 3, 4][..]));
            let common = smaller.last_common_call();
            let completed = smaller.all_gather_object(&pg.last_completed_call()).unwrap();
            assert_eq!(common, completed.into_iter().min());
            assert!(matches!(pg.shrink(), Err(Error::InvalidArgument { .. })));
            drop(pg);
            assert_made_of(&smaller, rank.rank, &[1, 2, 3, 4]);

            rank.meet("checked", 1..5);
            if rank.rank == 3 {
                die();
            }
            assert_lost(&failure(|| smaller.barrier()), 2);
            let smallest = smaller.shrink().unwrap();
            assert_eq!(smallest.parent_ranks(), Some(&[0, 1, 3][..]));
            assert_made_of(&smallest, rank.rank, &[1, 2, 4]);
        });
    }
}

/// A store that kills its process just before or just after the first request for some key.
#[derive(Debug)]
struct KillingStore {
    inner: Arc<TcpStore>,
    key: &'static str,
    after: bool,
}

impl KillingStore {
    fn guard<T>(&self, key: &str, request: impl FnOnce() -> T) -> T {
        let is_fatal = key.contains("shrink/") && key.ends_with(self.key);
        if is_fatal && !self.after {
            die();
        }
        let outcome = request();
        if is_fatal {
            die();
        }
        outcome
    }
}

impl Store for KillingStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.inner.set(key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.guard(key, || self.inner.get(key))
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.inner.add(key, amount)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.guard(key, || self.inner.compare_set(key, expected, desired))
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.guard(key, || self.inner.append(key, value))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.inner.delete(key)
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        self.inner.wait(keys, timeout)
    }

    fn keys(&self) -> Result<Vec<String>> {
        self.inner.keys()
    }

    fn queue_push(&self, key: &str, item: &[u8]) -> Result<()> {
        self.inner.queue_push(key, item)
    }

    fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.inner.queue_pop(key, timeout)
    }

    fn queue_len(&self, key: &str) -> Result<usize> {
        self.inner.queue_len(key)
    }

    fn route(&self) -> Option<Route> {
        self.inner.route()
    }
}

#[test]
fn survivors_agree_when_another_dies_at_any_stage() {
    let stages = [("joined", false), ("joined", true), ("chosen", true), ("outcome", false)];
    for &layout in LAYOUTS {
        for (key, after) in stages {
            job(5, layout).expendable(1).expendable(2).run(|rank| {
                let address = ("127.0.0.1", std::env::var("MASTER_PORT").unwrap().parse().unwrap());
                let inner =
                    Arc::new(TcpStore::connect(address, &TcpStoreOptions::default()).unwrap());
                let key = if rank.rank == 2 { key } else { "never" };
                let mut pg =
                    c10d::builder().store(KillingStore { inner, key, after }).init().unwrap();
                rank.meet("formed", 0..5);
                if rank.rank == 1 {
                    die();
                }

                // To all survivors, a death at the very end of a shrink is one in the new group.
                let mut history = Vec::new();
                while pg.barrier().is_err() {
                    pg = pg.shrink().unwrap();
                    history.push(pg.parent_ranks().unwrap().to_vec());
                }
                assert!(
                    history == [[0, 3, 4]] || history == [vec![0, 2, 3, 4], vec![0, 2, 3]],
                    "{history:?}"
                );
                assert_eq!(pg.all_gather_object(&history).unwrap(), vec![history; 3]);
                assert_made_of(&pg, rank.rank, &[0, 3, 4]);
            });
        }
    }
}

#[test]
fn a_rank_that_was_left_out_is_told() {
    on_every_layout(3, |pg, rank| {
        rank.meet("formed", 0..3);
        if pg.rank() == 1 {
            raise(Signal::SIGSTOP);
            rank.fetch::<bool>("resumed");
            assert!(pg.barrier().and_then(|()| pg.barrier()).is_err());
            assert!(matches!(failure(|| pg.shrink()), Error::Excluded { .. }));
            return;
        }
        let error = failure(|| pg.with_timeout(Duration::from_millis(500)).barrier());
        assert_late(&error, &[1], "rank 1 does not answer");
        let smaller = pg.shrink().unwrap();
        if pg.rank() == 0 {
            kill(Pid::from_raw(rank.fetch("pid-1")), Signal::SIGCONT).unwrap();
            rank.post("resumed", true);
        }
        assert_made_of(&smaller, rank.rank, &[0, 2]);
    });
}

#[test]
fn a_healthy_group_shrinks_to_all_who_are_still_there() {
    job(8, Layout::Tcp).run(|rank| {
        let pg = c10d::init().unwrap();
        rank.meet("formed", 0..8);
        if pg.rank() != 3 {
            assert_made_of(&pg.shrink().unwrap(), rank.rank, &[0, 1, 2, 4, 5, 6, 7]);
        }
    });
}

#[test]
fn a_rank_that_waits_in_a_sub_group_is_called_to_the_shrink() {
    for &layout in LAYOUTS {
        // The deadline is longer than `failure` allows, so no rank may wait it out.
        job(4, layout).env("C10D_TIMEOUT", "12s").expendable(3).run(|rank| {
            let world = c10d::init().unwrap();
            let [row, column] = [rank.rank / 2, rank.rank % 2]
                .map(|color| world.split(Some(color as u32), 0).unwrap().unwrap());
            rank.meet("formed", 0..4);
            match rank.rank {
                // Its row has lost nobody, but rank 1 will never come.
                0 => {
                    let error = failure(|| row.barrier());
                    assert!(matches!(error, Error::Aborted { rank: 1, .. }), "{error}");
                    assert_says(&error, "shrink");
                }
                1 => assert_lost(&failure(|| column.barrier()), 1),
                2 => assert_lost(&failure(|| row.barrier()), 1),
                _ => die(),
            }
            assert_made_of(&world.shrink().unwrap(), rank.rank, &[0, 1, 2]);
            if rank.rank != 1 {
                assert_made_of(&column, rank.rank, &[0, 2]);
            }
        });
    }
}

/// The key of the list of replaced groups, and one that the first of them had.
fn ledger_and_key_of_first_group(store: &impl Store) -> (String, String) {
    #[derive(serde::Deserialize)]
    struct Line {
        g: u64,
    }
    let ledger = store.keys().unwrap().into_iter().find(|key| key.ends_with("/finished")).unwrap();
    let line: Line = ciborium::from_reader(&store.get(&ledger).unwrap().unwrap()[..]).unwrap();
    let key = ledger.replace("finished", &format!("{:016x}/0/joined", line.g));
    (ledger, key)
}

#[test]
fn a_key_that_a_dying_rank_wrote_too_late_is_deleted_in_time() {
    plain_job(2).run(|rank| {
        let mut pg = c10d::init().unwrap().shrink().unwrap();
        pg.barrier().unwrap();
        let store = launchers_store();
        let (_, late) = ledger_and_key_of_first_group(&store);
        store.append(&late, b"late").unwrap();
        for round in 0..16 {
            assert!(store.check(&[&late]).unwrap());
            rank.meet(&format!("checked-{round}"), 0..2);
            pg = pg.shrink().unwrap();
            pg.barrier().unwrap();
        }
        assert!(!store.check(&[&late]).unwrap());

        // As if the rank that was to delete it had died.
        rank.meet("swept", 0..2);
        store.append(&late, b"late").unwrap();
        rank.meet("undone", 0..2);
        pg.shrink().unwrap().barrier().unwrap();
        assert!(!store.check(&[&late]).unwrap());
    });
}

#[test]
fn keys_that_a_dying_rank_was_to_delete_are_deleted_by_the_next_shrink() {
    plain_job(2).run(|rank| {
        let pg = c10d::init().unwrap().shrink().unwrap();
        pg.barrier().unwrap();
        let store = launchers_store();
        let (ledger, left) = ledger_and_key_of_first_group(&store);
        rank.meet("read", 0..2);
        // What the store holds if that rank dies as soon as the group stands.
        store.delete(&ledger).unwrap();
        store.append(&left, b"left").unwrap();
        rank.meet("undone", 0..2);
        pg.shrink().unwrap().barrier().unwrap();
        assert!(!store.check(&[&left]).unwrap());
    });
}

#[test]
fn keys_do_not_pile_up_yet_a_rank_that_wakes_very_late_is_told() {
    plain_job(3).run(|rank| {
        let mut pg = c10d::init().unwrap();
        rank.meet("formed", 0..3);
        if rank.rank == 2 {
            raise(Signal::SIGSTOP);
            rank.fetch::<bool>("resumed");
            let error = failure(|| pg.shrink());
            assert!(matches!(error, Error::Excluded { .. }), "{error}");
            return rank.post("told", true);
        }
        let store = launchers_store();
        failure(|| pg.with_timeout(Duration::from_millis(500)).barrier());
        let mut keys = Vec::new();
        for round in 1..=20 {
            pg = pg.shrink().unwrap();
            assert_eq!(pg.all_gather_object(&rank.rank).unwrap(), [0, 1]);
            rank.meet(&format!("shrunk-{round}"), 0..2);
            keys.push(store.keys().unwrap().len());
            rank.meet(&format!("counted-{round}"), 0..2);
        }
        if rank.rank == 0 {
            kill(Pid::from_raw(rank.fetch("pid-2")), Signal::SIGCONT).unwrap();
            rank.post("resumed", true);
        }
        rank.fetch::<bool>("told");
        assert_made_of(&pg, rank.rank, &[0, 1]);
        assert!(keys[19] <= keys[1], "the number of keys after each shrink: {keys:?}");
    });
}
