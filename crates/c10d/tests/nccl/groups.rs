//! Several groups on one device: how they form, take turns, and close.

use std::sync::{Barrier, mpsc};
use std::time::Duration;

use c10d::{Error, ProcessGroup, ReduceOp};

use crate::double::Tensor;
use crate::on_doubles;
use crate::streams::stream;
use crate::support::*;

/// Another group of all ranks.
fn twin(pg: &ProcessGroup) -> ProcessGroup {
    pg.split(Some(0), 0).unwrap().unwrap()
}

#[test]
fn a_split_divides_the_communicator_and_a_new_group_opens_one() {
    let machine = on_doubles(4, |pg, _| {
        let rank = pg.rank();
        let part = pg.split((rank != 1).then_some(u32::MAX - rank as u32 % 2), 9 - rank).unwrap();
        let members = part.map(|part| part.all_gather_object(&rank).unwrap());
        assert_eq!(members, [Some(vec![2, 0]), None, Some(vec![2, 0]), Some(vec![3])][rank]);
        if rank < 2 {
            pg.new_group(&[1, 0]).unwrap().barrier().unwrap();
        }
        pg.close().unwrap();
    });
    let tally = machine.tally();
    assert_eq!((tally.split, tally.opened, tally.destroyed), (3, 4 + 2, 9), "{tally:?}");
}

#[test]
fn a_split_that_fails_on_one_rank_fails_the_parent_on_all() {
    for colors in [[Some(0), Some(0)], [Some(0), None], [None, Some(0)]] {
        on_doubles(2, |pg, gpu| {
            *gpu.broken.lock() = ["", "split"][pg.rank()];
            assert_says(&failure(|| pg.split(colors[pg.rank()], 0)), "the double's split failed");
            assert_says(&failure(|| pg.barrier()), "the double's split failed");
        });
    }
}

#[test]
fn two_groups_on_two_streams_run_in_the_order_of_their_calls() {
    let queued = Barrier::new(2);
    on_doubles(2, |first, gpu| {
        let second = twin(&first).with_timeout(PROMPTLY);
        gpu.crowd();
        let tensors = [1, 2].map(|number| Tensor::new(gpu, stream(&first, number), &[1]));
        // Each rank has another of the streams free.
        let finish = gpu.occupy(stream(&first, 1 + first.rank()));
        first.all_reduce(&mut tensors[0].lend(), ReduceOp::Sum).unwrap();
        second.all_reduce(&mut tensors[1].lend(), ReduceOp::Sum).unwrap();
        queued.wait();
        finish();
        second.synchronize().unwrap();
        assert_eq!(tensors.map(|tensor| tensor.read()), [[2], [2]]);
    });
}

#[test]
fn closures_on_two_groups_run_in_the_order_that_they_were_queued_in() {
    on_doubles(2, |first, gpu| {
        let second = twin(&first).with_timeout(PROMPTLY);
        gpu.crowd();
        let sum_after = |slow_rank| {
            move |pg: &ProcessGroup| {
                sleep_ms(if pg.rank() == slow_rank { 200 } else { 0 });
                pg.all_reduce_value(1u32, ReduceOp::Sum)
            }
        };
        let works = [first.enqueue(sum_after(0)), second.enqueue(sum_after(1))];
        assert_eq!(works.map(|work| work.wait().unwrap()), [2, 2]);

        let work = first.enqueue(sum_after(0));
        assert_eq!((sum_after(1)(&second).unwrap(), work.wait().unwrap()), (2, 2));

        // What a closure queues does not wait for that closure.
        let nested = first.enqueue(move |_| second.enqueue(sum_after(0)).wait());
        assert_eq!(nested.wait().unwrap(), 2);
    });
}

#[test]
fn a_closure_that_holds_up_another_group_is_named_at_the_deadline() {
    on_doubles(1, |first, _| {
        let second = twin(&first).with_timeout(Duration::from_millis(200));
        let (release, released) = mpsc::channel();
        let work = first.enqueue(move |_| Ok(released.recv().is_ok()));
        let sum = || second.all_reduce_value(1u32, ReduceOp::Sum);
        // Another thread's calls have no order with it.
        std::thread::scope(|threads| threads.spawn(sum).join()).unwrap().unwrap();
        assert_says(&failure(sum), "a closure that it had queued on group ");
        release.send(()).unwrap();
        assert!(work.wait().unwrap());
    });
}

#[test]
fn the_last_close_waits_until_nccl_has_freed_every_group() {
    on_doubles(2, |pg, gpu| {
        let part = twin(&pg);
        // The ranks close in opposite orders, and one is late.
        let mut groups = [pg, part];
        let rank = groups[0].rank();
        groups.rotate_left(rank);
        sleep_ms(3000 * rank as u64);
        for group in groups {
            group.close().unwrap();
        }
        assert_eq!(gpu.live_communicators(), 0);
    });
}

#[test]
fn a_rank_that_leaves_early_fails_the_others_and_so_is_let_go() {
    on_doubles(3, |pg, gpu| {
        if pg.rank() == 1 {
            drop(pg);
            assert_eq!(gpu.live_communicators(), 0);
        } else {
            assert_lost(&failure(|| pg.all_reduce(&mut [1u8], ReduceOp::Sum)), 1);
        }
    });
}

#[test]
fn a_close_that_nccl_does_not_finish_says_so() {
    let failed = Barrier::new(2);
    on_doubles(2, |pg, _| {
        let hasty = pg.with_timeout(Duration::from_millis(500));
        let error = (pg.rank() == 0).then(|| failure(|| hasty.close()));
        failed.wait();
        if let Some(error) = error {
            assert_late(&error, &[1], "NCCL has not freed group ");
        }
    });
    on_doubles(1, |pg, gpu| {
        *gpu.broken.lock() = "finalize";
        let error = failure(|| pg.close());
        assert!(matches!(error, Error::Io { .. }), "{error}");
    });
}
