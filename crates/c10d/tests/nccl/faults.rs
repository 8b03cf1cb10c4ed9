//! Deadlines, deaths and errors of the device.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use c10d::{Error, ProcessGroup, ReduceOp, Result};

use crate::double::{Machine, Tensor};
use crate::streams::stream;
use crate::support::*;
use crate::{on_doubles, with_builders};

const SHORT: Duration = Duration::from_millis(300);

#[test]
fn the_watchdog_keeps_a_deadline_with_nobody_waiting_and_survivors_shrink() {
    let failed = Barrier::new(3);
    let machine = on_doubles(3, |pg, gpu| {
        let tensor = Tensor::new(gpu, stream(&pg, 1), &[1]);
        if pg.rank() != 2 {
            pg.with_timeout(SHORT).all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
            // Only the abort frees the stream.
            tensor.read();
        }
        failed.wait();
        eventually("the news has come", || pg.synchronize().is_err());
        let error = failure(|| pg.synchronize());
        assert_late(
            &error,
            &[2],
            "all_reduce (call 1) timed out after 300ms: rank 2 has entered no call",
        );

        let pg = pg.shrink().unwrap();
        pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
        assert_eq!(tensor.read(), [3]);
    });
    assert_eq!((machine.tally().aborted, machine.tally().destroyed), (3, 3));
}

#[test]
fn a_deadline_counts_from_when_the_calls_before_have_ended() {
    on_doubles(1, |pg, gpu| {
        let pg = pg.with_timeout(Duration::from_secs(2));
        let tensor = Tensor::new(gpu, stream(&pg, 1), &[1]);
        let kernels = [(); 3].map(|()| {
            let finish = gpu.occupy(stream(&pg, 1));
            pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
            finish
        });
        for finish in kernels {
            sleep_ms(800);
            finish();
        }
        pg.close().unwrap();
    });
}

#[test]
fn a_call_that_waits_spends_none_of_its_deadline_on_those_before() {
    let calls: [fn(&ProcessGroup) -> Result<()>; 2] =
        [ProcessGroup::barrier, |pg| pg.all_reduce(&mut [1u8], ReduceOp::Sum)];
    std::thread::scope(|threads| {
        for call in calls {
            threads.spawn(move || {
                on_doubles(2, |pg, gpu| {
                    let tensor = Tensor::new(gpu, stream(&pg, 1), &[1]);
                    sleep_ms(3000 * pg.rank() as u64);
                    pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
                    sleep_ms(200 * pg.rank() as u64);
                    call(&pg.with_timeout(Duration::from_secs(2))).unwrap();
                    pg.close().unwrap();
                })
            });
        }
    });
}

#[test]
fn a_staged_call_times_out_and_is_not_taken_for_done() {
    let failed = Barrier::new(2);
    on_doubles(2, |pg, _| {
        let error = (pg.rank() == 0)
            .then(|| failure(|| pg.with_timeout(SHORT).all_reduce(&mut [1u8], ReduceOp::Sum)));
        failed.wait();
        if let Some(error) = &error {
            assert_late(error, &[1], "rank 1");
        }
    });
}

#[test]
fn an_error_at_any_step_reaches_every_rank_and_leaks_nothing() {
    let methods =
        ["allocate", "upload", "submit", "is_ready", "record", "has_happened", "download"];
    for method in methods {
        let machine = on_doubles(2, |pg, gpu| {
            if pg.rank() == 1 {
                *gpu.broken.lock() = method;
            }
            let error = until_failure(|| pg.all_reduce(&mut [1f32; 4], ReduceOp::Sum));
            assert_says(&error, &format!("the double's {method} failed"));
            assert_eq!(matches!(error, Error::Aborted { rank: 1, .. }), pg.rank() == 0, "{error}");
        });
        assert_eq!(machine.tally().aborted, 2);
    }
}

#[test]
fn the_watchdog_finds_an_asynchronous_error() {
    let failed = Barrier::new(2);
    on_doubles(2, |pg, gpu| {
        if pg.rank() == 1 {
            let tensor = Tensor::new(gpu, stream(&pg, 1), &[1]);
            pg.broadcast(&mut tensor.lend(), 0).unwrap();
            *gpu.broken.lock() = "is_ready";
            tensor.read();
        }
        failed.wait();
        let error = failure(|| pg.barrier());
        assert_says(&error, "rank 1 aborted the group: the double's is_ready failed");
    });
}

#[test]
fn init_fails_on_all_ranks_and_keeps_its_deadline() {
    for method in ["create_stream", "open"] {
        with_builders(2, |builder, gpu, rank| {
            *gpu.broken.lock() = ["", method][rank];
            assert_says(&failure(|| builder.init()), &format!("the double's {method} failed"));
        });
    }
    with_builders(2, |builder, gpu, rank| {
        *gpu.stuck.lock() = ["", "open"][rank];
        std::thread::scope(|threads| {
            let init = threads.spawn(|| builder.timeout(Duration::from_secs(2)).init());
            sleep_ms(3500 * rank as u64);
            *gpu.stuck.lock() = "";
            assert_late(&init.join().unwrap().unwrap_err(), &[1], "init timed out");
        });
    });
}

#[test]
fn a_drop_neither_hangs_nor_panics() {
    std::thread::scope(|threads| {
        for (stuck, broken) in [("destroy", ""), ("abort", "finalize"), ("", "has_happened")] {
            threads.spawn(move || {
                with_builders(1, |builder, gpu, _| {
                    let pg = builder.timeout(Duration::from_secs(2)).init().unwrap();
                    let tensor = Tensor::new(gpu, stream(&pg, 1), &[1]);
                    pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
                    (*gpu.stuck.lock(), *gpu.broken.lock()) = (stuck, broken);
                    let started = Instant::now();
                    drop(pg);
                    assert!(started.elapsed() < PROMPTLY * 2);
                    *gpu.stuck.lock() = "";
                })
            });
        }
        // The peer never makes the call.
        let dropped = Barrier::new(2);
        let machine = on_doubles(2, |pg, gpu| {
            let tensor = Tensor::new(gpu, stream(&pg, 1), &[1]);
            if pg.rank() == 0 {
                pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
                drop(pg);
                tensor.read();
                dropped.wait();
            } else {
                dropped.wait();
                eventually("the news has come", || pg.synchronize().is_err());
                let error = failure(|| pg.synchronize());
                assert_says(&error, "rank 0 aborted the group: it was dropped");
            }
        });
        assert_eq!(machine.tally().aborted, 2);
    });
}

/// Each process has a machine of its own, on which no call ever ends.
#[test]
fn a_death_aborts_the_communicator_and_is_named() {
    plain_job(3).expendable(1).run(|rank| {
        let machine = Machine::default();
        let builder = c10d::builder().backend("nccl");
        let gpu = machine.gpu();
        let pg = builder.gpu(gpu.clone()).init().unwrap();
        let tensor = Tensor::new(&gpu, stream(&pg, 1), &[1]);
        pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
        rank.meet("queued", 0..3);
        if rank.rank == 1 {
            die();
        }
        assert_lost(&failure(|| pg.synchronize()), 1);
        assert_eq!(machine.tally().aborted, 1);
    });
}
