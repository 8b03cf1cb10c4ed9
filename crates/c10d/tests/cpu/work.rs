//! Queued closures, and the handle on them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use c10d::{Error, ProcessGroup, ReduceOp, Result, Work};

use crate::support::*;

fn sum(pg: &ProcessGroup, value: u32) -> Result<u32> {
    let mut buffer = [value];
    pg.all_reduce(&mut buffer, ReduceOp::Sum).map(|()| buffer[0])
}

fn queued_sum(pg: &ProcessGroup, value: u32) -> Work<u32> {
    pg.enqueue(move |pg| sum(pg, value))
}

/// Holds up the queue until the sender is dropped.
fn gate(pg: &ProcessGroup) -> (mpsc::Sender<()>, Work<bool>) {
    let (open, opened) = mpsc::channel();
    (open, pg.enqueue(move |_| Ok(opened.recv().is_err())))
}

#[test]
fn work_can_be_waited_on_polled_awaited_dropped_or_forgotten() {
    on_every_layout(2, |pg, _| {
        let (open, gate) = gate(&pg);
        let [waited, polled, plain, under_tokio, dropped, forgotten] =
            [1, 2, 3, 4, 5, 6].map(|value| queued_sum(&pg, value));
        assert!(!waited.wait_timeout(Duration::from_millis(20)) && !polled.is_completed());
        drop((open, dropped));
        std::mem::forget(forgotten);
        assert_eq!(sum(&pg, 7).unwrap(), 14);

        assert!(gate.wait().unwrap() && polled.is_completed());
        assert_eq!(
            [waited.wait(), polled.wait(), futures_executor::block_on(plain)].map(Result::unwrap),
            [2, 4, 6]
        );
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            assert_eq!((under_tokio.await.unwrap(), queued_sum(&pg, 8).await.unwrap()), (8, 16));
            // Neither `init` nor the drop needs this runtime, or minds it.
            let other = c10d::init().unwrap();
            let receive = tokio::spawn(other.irecv([0u8], 1 - pg.rank(), 0));
            other.isend([9u8], 1 - pg.rank(), 0).await.unwrap();
            assert_eq!(receive.await.unwrap().unwrap().0, [9]);
        });
    });
}

#[test]
fn detached_work_finishes_after_the_last_handle_and_at_exit() {
    on_every_layout(2, |pg, _| {
        let sub = pg.split(Some(0), 0).unwrap().unwrap();
        if pg.rank() == 1 {
            assert_eq!((sum(&sub, 1).unwrap(), sum(&pg, 1).unwrap()), (3, 4));
            return;
        }
        drop(pg.enqueue(move |pg| {
            sleep_ms(300);
            sum(&sub, 2).and(sum(pg, 3))
        }));
    });
}

#[test]
fn inside_a_closure_calls_run_inline_and_later_work_cannot_be_waited_for() {
    plain_job(2).run(|_| {
        let pg = c10d::init().unwrap();
        let outer = pg.clone();
        let (hand_over, handed) = mpsc::channel::<Work<u32>>();
        let first = pg.enqueue(move |pg| {
            let refusal = handed.recv().unwrap().wait().unwrap_err();
            assert!(matches!(refusal, Error::InvalidArgument { .. }), "{refusal}");
            assert_eq!(std::thread::current().name(), Some("c10d-worker"));
            Ok([
                sum(&outer, 1)?,
                queued_sum(pg, 2).wait()?,
                pg.scope(|scope| scope.enqueue(|pg| sum(pg, 3)).wait())?,
            ])
        });
        hand_over.send(queued_sum(&pg, 4)).unwrap();
        assert_eq!(first.wait().unwrap(), [2, 4, 6]);
        pg.close().unwrap();
    });
}

#[test]
fn a_panic_reaches_the_waiter_and_frees_the_peers() {
    on_every_layout(3, |pg, _| {
        if pg.rank() == 1 {
            let work = pg.enqueue(|_| -> Result<()> { panic!("out of cheese") });
            let behind = queued_sum(&pg, 1);
            let payload = catch_unwind(AssertUnwindSafe(|| work.wait())).unwrap_err();
            assert_eq!(payload.downcast_ref::<&str>(), Some(&"out of cheese"));
            assert!(matches!(behind.wait(), Err(Error::Aborted { rank: 1, .. })));
        }
        let error = failure(|| sum(&pg, 1));
        assert!(matches!(error, Error::Aborted { rank: 1, .. }), "{error}");
        assert_says(&error, "out of cheese");
    });
}

#[test]
fn close_reports_a_failure_that_nobody_saw() {
    plain_job(1).run(|_| {
        let pg = c10d::init().unwrap();
        let failed = pg.enqueue(|pg| pg.broadcast(&mut [0u8], 5));
        assert!(failed.wait_timeout(PROMPTLY));
        drop((failed, queued_sum(&pg, 1), pg.isend([0u8], 0, 0)));
        assert_says(&failure(|| pg.close()), "root 5 is not a rank");

        let pg = c10d::init().unwrap();
        let mut seen = [0u8];
        let error = failure(|| {
            pg.scope(|scope| Ok(scope.enqueue(|pg| pg.broadcast(&mut seen, 5)).is_completed()))
        });
        assert!(matches!(error, Error::InvalidArgument { .. }));
        pg.close().unwrap();

        let pg = c10d::init().unwrap();
        let other = pg.clone();
        let unmatched = pg.irecv([0u8], 0, 0);
        pg.close().unwrap();
        assert!(matches!(
            (other.barrier(), unmatched.wait().unwrap_err().error()),
            (Err(Error::Closed { .. }), Error::Closed { .. })
        ));
    });
}

#[test]
fn abort_fails_every_pending_call_on_every_rank() {
    on_every_layout(3, |pg, rank| {
        let sub = pg.split(Some(0), 0).unwrap().unwrap();
        let posted = pg.irecv(vec![5u8], 2, 0);
        // On rank 1 the call is still waiting for its turn.
        let gate = (pg.rank() == 1).then(|| gate(&pg));
        rank.meet("ready", 0..3);
        if pg.rank() == 2 {
            sleep_ms(100);
            pg.abort("the loss is NaN");
        }
        let barrier_error = failure(|| pg.barrier());
        let (posted_error, buffer) = posted.wait().unwrap_err().into_parts();
        for error in [barrier_error, posted_error] {
            assert!(matches!(error, Error::Aborted { rank: 2, .. }), "{error}");
            assert_says(&error, "the loss is NaN");
        }
        assert_eq!((buffer, sum(&sub, 1).unwrap()), (vec![5], 3));
        drop(gate);
    });
}

#[test]
fn the_worker_gets_the_stack_that_was_asked_for() {
    plain_job(1).run(|_| {
        let pg = c10d::builder().stack_size(64 << 20).init().unwrap();
        let deep = pg.enqueue(|_| Ok(std::hint::black_box(&mut [1u8; 16 << 20]).len()));
        assert_eq!(deep.wait().unwrap(), 16 << 20);
        assert_says(
            &failure(|| c10d::builder().stack_size(1 << 60).init()),
            "cannot start thread c10d-control",
        );
    });
}

#[test]
fn a_group_in_a_thread_local_is_dropped_as_its_thread_exits() {
    struct SumOnDrop(ProcessGroup, mpsc::Sender<u32>);

    impl Drop for SumOnDrop {
        fn drop(&mut self) {
            let _label = c10d::label("phase", "exit");
            self.1.send(sum(&self.0, 1).unwrap() + queued_sum(&self.0, 2).wait().unwrap()).unwrap();
        }
    }

    thread_local!(static GROUP: std::cell::OnceCell<SumOnDrop> = const { std::cell::OnceCell::new() });

    on_every_layout(2, |pg, _| {
        let (sender, receiver) = mpsc::channel();
        // `GROUP` is set first, so that it is destroyed after the library's own thread-locals.
        let body = move || {
            GROUP.with(|group| {
                let SumOnDrop(pg, _) = group.get_or_init(|| SumOnDrop(pg, sender));
                pg.barrier().map(|()| drop(c10d::label("a", 1)))
            })
        };
        std::thread::spawn(body).join().unwrap().unwrap();
        assert_eq!(receiver.recv().unwrap(), 6);
        eventually("the library's threads end", || {
            thread_names().iter().all(|name| !name.starts_with("c10d-"))
        });
    });
}
