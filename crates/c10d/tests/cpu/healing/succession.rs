//! Going on when the store is lost, and never as two groups.

use std::time::Duration;

use c10d::store::{Store, TcpStore};
use c10d::{Error, Result};
use c10d_testkit::{Job, Rank, conformance};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Tally, assert_finishes, run, with_newcomers};
use crate::support::*;

fn resume(rank: &Rank, stopped: usize) {
    kill(Pid::from_raw(rank.fetch(&format!("pid-{stopped}"))), Signal::SIGCONT).unwrap();
}

#[test]
fn survivors_outlive_the_store_and_each_of_its_successors() {
    plain_job(4).expendable(0).expendable(1).run(|rank| {
        let (builder, _server) = store_on_rank_zero(&rank);
        let mut pg = builder.init().unwrap();
        for victim in 0..2 {
            rank.meet(&format!("formed-{victim}"), victim..4);
            if rank.rank == victim {
                die();
            }
            assert_lost(&failure(|| pg.barrier()), 0);
            pg = pg.shrink().unwrap();
            assert_eq!(pg.job_ranks(), Vec::from_iter(victim + 1..4));
        }
        conformance::shapes(&pg);
    });
}

#[test]
fn a_successor_may_leave_out_a_stopped_rank_only_once_all_have_come_to_it() {
    for is_stopped_at_once in [false, true] {
        job_on_hosts(&[0, 0, 0, 0]).env("C10D_TIMEOUT", "2s").expendable(0).expendable(3).run(
            |rank| {
                let mut pg = c10d::init().unwrap();
                rank.meet("formed", 0..4);
                match rank.rank {
                    0 => die_soon(),
                    3 if is_stopped_at_once => raise(Signal::SIGSTOP),
                    _ => {}
                }
                until_failure(|| pg.barrier());
                if is_stopped_at_once {
                    let error = pg.shrink().unwrap_err();
                    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
                    return assert_says(&error, "cannot go on without rank 3");
                }
                pg = pg.shrink().unwrap();
                rank.meet("shrunk", 1..4);
                if rank.rank == 3 {
                    raise(Signal::SIGSTOP);
                    assert!(matches!(failure(|| pg.shrink()), Error::Excluded { .. }));
                    return rank.post("told", true);
                }
                failure(|| pg.barrier());
                assert_eq!(pg.shrink().unwrap().job_ranks(), [1, 2]);
                if rank.rank == 1 {
                    resume(&rank, 3);
                }
                rank.fetch::<bool>("told");
            },
        );
    }
}

#[test]
fn a_newcomer_joins_through_any_survivor() {
    let job = with_newcomers(job_on_hosts(&[0, 1, 2, 3, 3]), 3, 5).expendable(0);
    job.rank_env(3, "MASTER_ADDR", Job::address(1))
        .rank_env(4, "MASTER_ADDR", Job::address(2))
        .run(|rank| {
            match rank.rank {
                3 => assert!(rank.fetch::<bool>("shrunk")),
                4 => assert!(rank.fetch::<bool>("grown")),
                _ => {}
            }
            let mut job = c10d::builder().elastic(Tally::new(100)).unwrap();
            if rank.rank == 0 {
                die_soon();
            }
            run(&mut job, |pg, _| {
                match pg.job_ranks() {
                    [1, 2] => rank.post("shrunk", true),
                    [1, 2, 3] => rank.post("grown", true),
                    _ => {}
                }
                pg.job_ranks().contains(&4)
            })
            .unwrap();
            assert_finishes(job, &[1, 2, 3, 4]);
        });
}

/// The others have left its generation when it wakes, and it needs nobody else to decide.
#[test]
fn a_stopped_successor_does_not_go_on_alone_once_the_others_have_grown() {
    let job = with_newcomers(job_on_hosts(&[0, 1, 2, 2, 2]), 4, 5).expendable(0);
    job.env("C10D_TIMEOUT", "2s").rank_env(4, "MASTER_ADDR", Job::address(2)).run(|rank| {
        if rank.rank == 4 {
            rank.fetch::<bool>("shrunk");
        }
        let mut job = c10d::builder().min_world_size(2).elastic(Tally::new(0)).unwrap();
        if rank.rank == 0 {
            die_soon();
        }
        let mut outcome = Ok(());
        while outcome.is_ok() && !job.state().is_done {
            let compute = |pg: &c10d::ProcessGroup, tally: &Tally| {
                match pg.job_ranks() {
                    [1, 2, 3] if rank.rank == 1 && pg.last_completed_call() == 4 => {
                        raise(Signal::SIGSTOP)
                    }
                    [2, 3] => rank.post("shrunk", true),
                    _ => {}
                }
                tally.compute(pg, pg.job_ranks().contains(&4))
            };
            outcome = job.step(compute, Tally::apply);
        }
        if rank.rank == 1 {
            assert!(matches!(outcome, Err(Error::Excluded { .. })), "{outcome:?} in {job:?}");
            return rank.post("told", true);
        }
        outcome.unwrap();
        assert_finishes(job, &[2, 3, 4]);
        if rank.rank == 2 {
            resume(&rank, 1);
        }
        rank.fetch::<bool>("told");
    });
}

/// Rank 0 is cut off together with the store, and a newcomer knocks there.
#[test]
fn a_majority_goes_on_without_the_store_and_the_side_that_keeps_it_does_not() {
    with_newcomers(job_on_hosts(&[0, 1, 2, 0]), 3, 4).env("C10D_TIMEOUT", "2s").run(|rank| {
        if rank.rank == 3 {
            rank.fetch::<bool>("cut");
        }
        let outcome =
            c10d::builder().min_world_size(2).elastic(Tally::new(0)).and_then(|mut job| {
                run(&mut job, |pg, tally| {
                    if rank.rank == 0 && tally.steps == 5 {
                        rank.network().isolate(0, &[]);
                        rank.post("cut", true);
                    }
                    pg.world_size() != 3
                })?;
                Ok(job)
            });
        match rank.rank {
            0 => assert_says(&outcome.unwrap_err(), "only a majority may go on"),
            3 => assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}"),
            _ => assert_finishes(outcome.unwrap(), &[1, 2]),
        }
        rank.meet("over", 0..4);
        rank.network().heal();
    });
}

#[test]
fn without_a_majority_rule_only_the_side_with_the_store_goes_on() {
    job_on_hosts(&[0, 1, 2]).env("C10D_TIMEOUT", "2s").run(|rank| {
        let pg = c10d::init().unwrap();
        rank.meet("formed", 0..3);
        rank.network().isolate(0, &[]);
        failure(|| pg.barrier());
        match (rank.rank, pg.shrink()) {
            (0, alone) => assert_eq!(alone.unwrap().job_ranks(), [0]),
            (_, outcome) => {
                assert!(matches!(outcome, Err(Error::Unavailable { .. })), "{outcome:?}")
            }
        }
        rank.meet("over", 0..3);
        rank.network().heal();
    });
}

/// The launcher's store, with a hook before each proposal. That is given the key.
struct HookedStore<F>(TcpStore, F);

impl<F> std::fmt::Debug for HookedStore<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<F: Fn(&str) -> Result<()> + Send + Sync + 'static> Store for HookedStore<F> {
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.1(key)?;
        self.0.compare_set(key, expected, desired)
    }

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.get(key)
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.0.add(key, amount)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.append(key, value)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.0.delete(key)
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        self.0.wait(keys, timeout)
    }
}

/// With a `min_world_size` of 2, three ranks need a majority and four do not.
#[test]
fn a_rank_that_stops_just_as_the_job_grows_out_of_its_majority_rule_is_left_out() {
    let body = |rank: Rank| {
        let is_stopping = rank.rank == 2;
        let store = HookedStore(launchers_store(), move |key: &str| {
            if is_stopping && key.ends_with("chosen") {
                raise(Signal::SIGSTOP);
            }
            Ok(())
        });
        let mut job =
            c10d::builder().store(store).min_world_size(2).elastic(Tally::new(0)).unwrap();
        run(&mut job, |pg, _| pg.job_ranks().iter().any(|&number| number > 2)).unwrap();
        let (tally, pg) = job.finish().unwrap();
        tally.assert_exact();
        assert_eq!(pg.all_gather_object(&rank.rank).unwrap(), [0, 1, 3]);
    };
    for &layout in LAYOUTS {
        let job = with_newcomers(job(4, layout), 3, 4).env("C10D_TIMEOUT", "3s");
        // Before the members answer again, they wait 5 s for rank 2 to close its old sockets.
        job.rank_env(3, "C10D_TIMEOUT", "20s").expendable(2).run(body);
    }
}

/// Only rank 0 hears that a group of all three has formed. The others give it up, and later exit.
#[test]
fn a_rank_does_not_go_on_from_a_group_that_the_majority_has_given_up() {
    plain_job(3).env("C10D_TIMEOUT", "2s").run(|rank| {
        let own = rank.clone();
        let store = HookedStore(launchers_store(), move |key: &str| match own.rank {
            _ if !key.ends_with("outcome") => Ok(()),
            0 => {
                own.post("stopping", true);
                raise(Signal::SIGSTOP);
                own.fetch::<bool>("closed");
                Ok(())
            }
            _ => {
                own.fetch::<bool>("stopping");
                sleep_ms(200);
                Err(Error::unavailable("the store is cut off"))
            }
        });
        let pg = c10d::builder().store(store).min_world_size(2).init().unwrap();
        rank.meet("formed", 0..3);
        let next = pg.shrink().unwrap();
        if rank.rank == 0 {
            assert_eq!(next.world_size(), 3);
            let outcome = next.shrink();
            assert!(matches!(outcome, Err(Error::Excluded { .. })), "{outcome:?}");
            return rank.post("told", true);
        }
        assert_eq!(next.all_gather_object(&rank.rank).unwrap(), [1, 2]);
        drop((pg, next));
        rank.meet("left", 1..3);
        if rank.rank == 1 {
            rank.post("closed", true);
            resume(&rank, 0);
        }
        rank.fetch::<bool>("told");
    });
}

/// The ports that rank 2 knows of the others all close, and so does the store that could tell it.
#[test]
fn a_rank_that_was_cut_off_does_not_take_a_job_that_has_grown_for_dead() {
    let job =
        with_newcomers(job_on_hosts(&[0, 1, 2, 1]), 2, 4).env("C10D_TIMEOUT", "2s").expendable(0);
    job.run(|rank| {
        let builder = c10d::builder();
        let mut pg = match rank.rank {
            0 | 1 => builder.init().unwrap(),
            2 => builder.join().unwrap(),
            _ => rank.fetch::<bool>("shrunk").then(|| builder.join().unwrap()).unwrap(),
        };
        let grow = |mut pg: c10d::ProcessGroup| {
            while pg.world_size() < 3 {
                pg = pg.admit().unwrap().unwrap_or(pg);
            }
            pg
        };
        pg = grow(pg);
        if rank.rank < 3 {
            rank.meet("grown", 0..3);
            if rank.rank == 2 {
                rank.network().isolate(2, &[]);
                assert!(rank.network().connections().iter().filter(|it| it.reset()).count() > 0);
                rank.fetch::<bool>("alone");
                rank.network().heal();
                let outcome = pg.with_timeout(Duration::from_secs(1)).shrink();
                assert!(outcome.is_err(), "it went on as {outcome:?}");
                return rank.post("over", true);
            }
            failure(|| pg.barrier());
            pg = pg.shrink().unwrap();
            rank.post("shrunk", true);
            pg = grow(pg);
        }
        rank.meet("regrown", [0, 1, 3]);
        if rank.rank == 0 {
            die();
        }
        failure(|| pg.barrier());
        pg = pg.shrink().unwrap();
        rank.post("alone", true);
        rank.fetch::<bool>("over");
        assert_eq!(pg.all_gather_object(&rank.rank).unwrap(), [1, 3]);
    });
}
