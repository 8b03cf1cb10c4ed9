//! Async tasks that share a thread or a group.

use std::num::ParseIntError;
use std::time::Duration;

use c10d::{Error, Field, ProcessGroup, ReduceOp};
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::support::*;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

#[test]
fn receives_under_a_timeout_lose_nothing_and_keep_the_order() {
    on_every_layout(3, |pg, _| {
        if pg.rank() > 0 {
            for index in 0..150u32 {
                sleep_ms((index % 4).into());
                pg.send(&[index], 0, 0).unwrap();
            }
            return pg.barrier().unwrap();
        }
        let (mut next, mut timeouts) = ([0; 3], 0);
        block_on(async {
            while next != [0, 150, 150] {
                match timeout(Duration::ZERO, pg.irecv_any([0u32], 0)).await {
                    Ok(received) => {
                        let ([index], status) = received.unwrap();
                        assert_eq!(index, next[status.source]);
                        next[status.source] += 1;
                    }
                    Err(_) => timeouts += 1,
                }
            }
        });
        assert!(timeouts > 0);
        pg.barrier().unwrap();
    });
}

#[test]
fn branches_that_a_select_never_polls_take_no_message() {
    on_every_layout(2, |pg, _| {
        let peer = 1 - pg.rank();
        pg.send_object("early", peer, 0).unwrap();
        pg.send(&[7u8], peer, 1).unwrap();
        pg.probe(peer, 1, PROMPTLY).unwrap().unwrap();
        block_on(async {
            tokio::select! {
                biased;
                () = async {} => {}
                _ = pg.irecv_object::<String>(peer, 0) => unreachable!(),
                _ = async { pg.irecv([0u8], peer, 1).await } => unreachable!(),
            }
        });
        let pg = pg.with_timeout(PROMPTLY);
        assert_eq!(pg.recv_object::<String>(peer, 0).unwrap(), "early");
        assert_eq!(pg.recv_vec::<u8>(peer, 1).unwrap().0, [7]);
    });
}

#[test]
fn a_dropped_receive_has_no_deadline_left_to_miss() {
    on_every_layout(2, |pg, _| {
        let hasty = pg.with_timeout(Duration::from_millis(200));
        block_on(async {
            assert!(timeout(Duration::ZERO, hasty.irecv_any([0u8], 0)).await.is_err());
            assert!(timeout(Duration::ZERO, hasty.irecv_object::<u8>(0, 0)).await.is_err());
        });
        sleep_ms(500);
        pg.barrier().unwrap();
    });
}

#[test]
fn a_label_follows_its_task() {
    let complaint = async |pg: &ProcessGroup| {
        yield_now().await;
        pg.broadcast(&mut [0u8], 9).unwrap_err().to_string()
    };
    let check = |pg: &ProcessGroup| {
        let guarded = async {
            let _step = c10d::label("step", 7);
            complaint(pg).await
        };
        let (first, second, third) = block_on(async {
            tokio::join!(
                c10d::with_label("task", "a", guarded),
                c10d::with_label("task", "b", c10d::with_label("part", 2, complaint(pg))),
                complaint(pg),
            )
        });
        assert!(first.contains("[task=a step=7]"), "{first}");
        assert!(second.contains("[task=b part=2]"), "{second}");
        assert!(!third.contains('['), "{third}");
        Ok(())
    };
    c10d::run_on_threads(1, check).unwrap();
}

#[test]
fn named_calls_in_opposite_orders_are_a_mismatch() {
    for (odd, shown) in [("loss", r#""loss""#), ("", "none")] {
        on_every_layout(3, |pg, _| {
            pg.named("same").barrier().unwrap();
            let handle = pg.named(if pg.rank() == 1 { odd } else { "accuracy" });
            let work = handle.enqueue(|pg| pg.all_reduce_value(1.0, ReduceOp::Sum));
            let error = work.wait().unwrap_err();
            assert!(
                matches!(error, Error::Mismatch { rank: 1, field: Field::Name, .. }),
                "{error}"
            );
            assert_says(&error, &format!("rank 1 has {shown} where"));
        });
    }
}

#[derive(Debug)]
enum Failure {
    Group(Error),
    Parse(ParseIntError),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Group(error)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Group(error) => error.fmt(f),
            Self::Parse(error) => error.fmt(f),
        }
    }
}

fn parse_and_sum(pg: &ProcessGroup) -> Result<u32, Failure> {
    let own = ["1", "x"][pg.rank()].parse().map_err(Failure::Parse)?;
    Ok(pg.all_reduce_value(own, ReduceOp::Sum)?)
}

#[test]
fn a_callers_own_error_comes_back_and_aborts_the_others() {
    on_every_layout(2, |pg, _| match pg.try_enqueue(parse_and_sum).wait().unwrap_err() {
        Failure::Parse(_) => assert_eq!(pg.rank(), 1),
        Failure::Group(error) => {
            assert_says(&error, "rank 1 aborted the group: a queued closure failed: invalid digit")
        }
    });
}

#[test]
fn threads_return_the_callers_own_error() {
    assert!(matches!(c10d::try_run_on_threads(2, parse_and_sum), Err(Failure::Parse(_))));
}

#[test]
fn closing_waits_for_queued_work_and_not_on_the_tasks_thread() {
    on_every_layout(2, |pg, _| {
        let (go, gate) = std::sync::mpsc::channel();
        let queued = pg.enqueue(move |pg| gate.recv().map(|()| pg.barrier()).unwrap());
        let closing = pg.clone().close_async();
        assert!(!closing.wait_timeout(Duration::from_millis(20)));
        go.send(()).unwrap();
        block_on(closing).unwrap();
        queued.wait().unwrap();
        assert!(matches!(pg.barrier(), Err(Error::Closed { .. })));
    });
}

#[test]
fn a_function_that_panics_in_a_reduction_aborts_the_group() {
    on_every_layout(2, |pg, _| {
        let fold = |_: &mut u32, _: &u32| assert_eq!(pg.rank(), 0, "as the test intends");
        let call = std::panic::AssertUnwindSafe(|| pg.all_reduce_with(&mut vec![0; 1 << 20], fold));
        match std::panic::catch_unwind(call) {
            Ok(outcome) => {
                assert_says(&outcome.unwrap_err(), "the function of all_reduce_with panicked")
            }
            Err(_) => assert_eq!(pg.rank(), 1),
        }
    });
}
