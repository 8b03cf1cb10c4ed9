//! `elastic`, `step` and `finish`.

use std::time::Duration;

use c10d::store::Store;
use c10d::{Error, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::{Tally, assert_finishes, run, with_newcomers};
use crate::support::*;

#[test]
fn a_killed_rank_is_replaced_and_every_step_is_applied_once() {
    for &layout in LAYOUTS {
        with_newcomers(job(4, layout), 3, 4).expendable(0).run(|rank| {
            if rank.rank == 3 {
                rank.fetch::<bool>("shrunk");
            }
            let mut job = c10d::builder().elastic(Tally::new(1000)).unwrap();
            if rank.rank == 0 {
                die_soon();
            }
            run(&mut job, |pg, _| {
                if pg.job_ranks() == [1, 2] {
                    rank.post("shrunk", true);
                }
                pg.job_ranks().contains(&3)
            })
            .unwrap();
            assert_finishes(job, &[1, 2, 3]);
        });
    }
}

/// Rank 1 has sent its part of a step's last collective, and then hears nothing until its deadline.
#[test]
fn a_rank_that_is_a_step_behind_gets_the_state_also_from_one_that_is_finishing() {
    for last_step in [9, 3] {
        job_on_hosts(&[0, 1]).env("C10D_TIMEOUT", "3s").run(|rank| {
            let mut job = c10d::builder().elastic(Tally::new(1000)).unwrap();
            let mut applied = 0;
            while !job.state().is_done {
                let compute = |pg: &c10d::ProcessGroup, tally: &Tally| {
                    let sum = tally.compute(pg, tally.steps == last_step)?;
                    if tally.steps == 3 && rank.rank == 1 {
                        rank.post("computed", true);
                    } else if tally.steps == 3 {
                        rank.fetch::<bool>("computed");
                        sleep_ms(500);
                        let network = rank.network();
                        network.isolate(1, &[]);
                        std::thread::spawn(move || (sleep_ms(3200), network.heal()));
                    }
                    Ok(sum)
                };
                job.step(compute, |tally, sum| (tally.apply(sum), applied += 1).0).unwrap();
            }
            assert_eq!(
                (job.state().steps, applied),
                (last_step + 1, last_step + 1 - rank.rank as u64)
            );
            assert_finishes(job, &[0, 1]);
        });
    }
}

#[test]
fn a_rank_that_dies_at_the_very_start_or_end_is_left_out() {
    for is_at_start in [true, false] {
        plain_job(3).expendable(0).run(|rank| {
            let mut job = c10d::builder()
                .min_world_size(if is_at_start { 2 } else { 3 })
                .elastic(Tally::new(0))
                .unwrap();
            if rank.rank == 0 && is_at_start {
                die();
            }
            run(&mut job, |_, tally| tally.steps == 5).unwrap();
            if rank.rank == 0 {
                die_soon();
                sleep_ms(60_000);
            }
            assert_finishes(job, &[1, 2]);
        });
    }
}

#[test]
fn a_stopped_rank_is_excluded_even_after_the_job_has_grown() {
    with_newcomers(plain_job(4), 3, 4).env("C10D_TIMEOUT", "3s").run(|rank| {
        if rank.rank == 3 {
            rank.fetch::<bool>("shrunk");
        }
        let mut job = c10d::builder().elastic(Tally::new(0)).unwrap();
        let outcome = run(&mut job, |pg, tally| {
            if rank.rank == 1 && tally.steps == 5 {
                raise(Signal::SIGSTOP);
            } else if pg.world_size() == 2 {
                rank.post("shrunk", true);
            }
            pg.job_ranks().contains(&3)
        });
        if rank.rank == 1 {
            assert!(matches!(outcome, Err(Error::Excluded { .. })), "{outcome:?}");
            assert!(matches!(job.finish(), Err(Error::Excluded { .. })));
            return rank.post("told", true);
        }
        outcome.unwrap();
        assert_finishes(job, &[0, 2, 3]);
        kill(Pid::from_raw(rank.fetch("pid-1")), Signal::SIGCONT).ok();
        rank.fetch::<bool>("told");
    });
}

#[test]
fn below_its_least_size_a_job_waits_until_the_deadline() {
    with_newcomers(plain_job(2), 1, 2).env("C10D_TIMEOUT", "2s").run(|rank| {
        if rank.rank == 1 {
            rank.fetch::<bool>("waited");
        }
        let mut job = c10d::builder().min_world_size(2).elastic(Tally::new(0)).unwrap();
        if rank.rank == 0 {
            let error = failure(|| run(&mut job, |_, _| panic!("a step ran on too few ranks")));
            assert!(matches!(error, Error::Timeout { .. }), "{error}");
            assert_says(&error, "1 of the 2 ranks");
            rank.post("waited", true);
        }
        run(&mut job, |_, tally| tally.steps == 3).unwrap();
        assert_finishes(job, &[0, 1]);
    });
}

#[test]
fn a_fault_of_the_program_is_returned_and_applies_nothing() {
    type Fault = fn(&c10d::ProcessGroup) -> Result<()>;
    let faults: [(Fault, [&str; 2]); 3] = [
        (
            |_| Err(Error::invalid_argument("the loss is NaN")),
            ["rank 1 aborted the group: the loss is NaN", "NaN"],
        ),
        (|pg| pg.broadcast(&mut [0u8], 0), ["disagree on the operation"; 2]),
        (
            |pg| {
                pg.abort("enough");
                pg.barrier()
            },
            ["rank 1 aborted the group: enough"; 2],
        ),
    ];
    for (fault, says) in faults {
        plain_job(2).run(|rank| {
            let mut job = c10d::builder().elastic(0u32).unwrap();
            rank.meet("formed", 0..2);
            for _ in 0..2 {
                let error = failure(|| {
                    job.step(
                        |pg, _| if pg.rank() == 1 { fault(pg) } else { Ok(()) },
                        |steps, ()| *steps += 1,
                    )
                });
                assert_says(&error, says[rank.rank]);
            }
            assert_eq!(*job.state(), 0);
        });
    }
}

#[test]
fn a_step_that_always_times_out_is_given_up() {
    plain_job(2).run(|rank| {
        let mut job = c10d::builder().elastic(()).unwrap();
        let mut tries = 0;
        let mut deadlock = |pg: &c10d::ProcessGroup, (): &()| {
            tries += 1;
            pg.with_timeout(Duration::from_millis(50)).recv(&mut [0u8], 1 - rank.rank, 0).map(drop)
        };
        let error = until_failure(|| job.step(&mut deadlock, |(), ()| {}));
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        assert_eq!(tries, 4);
    });
}

#[test]
fn a_step_that_succeeds_makes_up_for_the_regroupings_before_it() {
    plain_job(2).run(|rank| {
        let mut job = c10d::builder().elastic(0u32).unwrap();
        // The first regrouping after a step finds progress, and so does not count.
        for is_stuck in [true, true, true, false, true, true, true, true, false] {
            let compute = |pg: &c10d::ProcessGroup, _: &u32| {
                pg.barrier()?;
                let hasty = pg.with_timeout(Duration::from_millis(50));
                if is_stuck { hasty.recv(&mut [0u8], 1 - rank.rank, 0).map(drop) } else { Ok(()) }
            };
            job.step(compute, |steps, ()| *steps += 1).unwrap();
        }
        assert_eq!(job.finish().unwrap().0, 2);
    });
}

#[test]
fn a_loss_in_a_sub_group_is_survived() {
    plain_job(4).expendable(3).run(|rank| {
        let mut job = c10d::builder().elastic(Tally::new(0)).unwrap();
        while !job.state().is_done {
            let compute = |pg: &c10d::ProcessGroup, tally: &Tally| {
                let pair = pg.split(Some(pg.rank() as u32 / 2), 0)?.unwrap();
                if rank.rank == 3 && tally.steps == 3 {
                    die();
                }
                pair.barrier()?;
                tally.compute(pg, tally.steps == 6)
            };
            job.step(compute, Tally::apply).unwrap();
        }
        assert_finishes(job, &[0, 1, 2]);
    });
}

/// A state whose process dies as it takes one in.
#[derive(Serialize)]
struct Fatal;

impl<'de> Deserialize<'de> for Fatal {
    fn deserialize<D: serde::Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        die()
    }
}

#[test]
fn a_newcomer_that_cannot_take_the_state_never_becomes_a_member() {
    with_newcomers(plain_job(4), 2, 4).expendable(3).run(|rank| {
        if rank.rank == 3 {
            rank.fetch::<bool>("refused");
            c10d::builder().elastic(Fatal).unwrap();
        } else if rank.rank == 2 {
            let error = failure(|| c10d::builder().elastic(String::new()));
            assert!(matches!(error, Error::InvalidData { .. }), "{error}");
            assert_says(
                &failure(|| c10d::builder().object_limit(500).elastic(Tally::new(0))),
                "over the limit of 500",
            );
            assert_says(&failure(|| c10d::builder().join()), "a plain group");
            rank.post("refused", true);
            let process = format!("/proc/{}/status", rank.fetch::<u32>("pid-3"));
            eventually("the other has died", || {
                std::fs::read_to_string(&process).map_or(true, |it| it.contains("zombie"))
            });
        }
        let mut job = c10d::builder().elastic(Tally::new(1000)).unwrap();
        let first = job.group().clone();
        run(&mut job, |pg, _| {
            assert!(pg.world_size() == 3 || pg.name() == first.name(), "the job has regrouped");
            pg.world_size() == 3
        })
        .unwrap();
        assert_finishes(job, &[0, 1, 2]);
    });
}

#[test]
fn a_state_over_the_limit_is_refused_at_once_or_turns_newcomers_away() {
    // Nobody else is there, so this would wait if it tried to meet them first.
    let builder = c10d::builder().store(c10d::store::MemoryStore::new()).rank(0).world_size(2);
    let error = failure(|| builder.object_limit(100).elastic(Tally::new(100)));
    assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");

    with_newcomers(plain_job(2), 1, 2).run(|rank| {
        let builder = c10d::builder().object_limit(100);
        if rank.rank == 1 {
            rank.fetch::<bool>("grown");
            assert_says(&failure(|| builder.elastic(String::new())), "over the limit of 100");
            return rank.post("refused", true);
        }
        let mut job = builder.elastic(String::new()).unwrap();
        while !rank.directory().join("refused").exists() {
            job.step(|_, _| Ok(()), |text, ()| *text = "x".repeat(200)).unwrap();
            rank.post("grown", true);
        }
        assert_eq!(job.finish().unwrap().1.world_size(), 1);
    });
}

#[test]
fn newcomers_are_turned_away_from_a_job_that_has_finished() {
    with_newcomers(plain_job(4), 2, 4).run(|rank| {
        if rank.rank >= 2 {
            // One is waiting when the job finishes, and one comes later.
            rank.fetch::<bool>(["stepped-0", "finished"][rank.rank - 2]);
            let error = failure(|| c10d::builder().elastic(Tally::new(0)));
            return assert!(matches!(error, Error::Excluded { .. }), "{error}");
        }
        let mut job = c10d::builder().elastic(Tally::new(0)).unwrap();
        run(&mut job, |_, _| true).unwrap();
        rank.meet("stepped", 0..2);
        eventually("one has knocked", || launchers_store().check(&["c10d/lobby"]).unwrap());
        assert_finishes(job, &[0, 1]);
        rank.post("finished", true);
    });
}

#[test]
fn a_state_that_a_panic_has_torn_is_not_used_again() {
    let mut job = c10d::builder().elastic(0u8).unwrap();
    let step =
        std::panic::AssertUnwindSafe(|| job.step(|_, _| Ok(()), |_, ()| panic!("half done")));
    assert!(std::panic::catch_unwind(step).is_err());
    assert_says(&failure(|| job.finish()), "has panicked");
}
