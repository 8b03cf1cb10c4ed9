//! Device buffers: their order on streams, their lifetime, and what NCCL cannot do with them.

use std::sync::Barrier;
use std::time::Duration;

use c10d::{Error, ProcessGroup, ReduceOp, Transfer};
use c10d_nccl::gpu::Stream;

use crate::double::Tensor;
use crate::on_doubles;

/// A stream of the caller's own, or the per-thread one as in candle.
pub(crate) fn stream(pg: &ProcessGroup, number: usize) -> Stream {
    if number == 0 { Stream::PER_THREAD } else { Stream(1 + 2 * (number * 8 + pg.rank())) }
}

#[test]
fn a_call_returns_at_once_and_keeps_its_place_on_each_buffers_stream() {
    for (reading, writing) in [(0, 0), (1, 1), (1, 2), (0, 1), (1, 0)] {
        let queued = Barrier::new(2);
        on_doubles(2, |pg, gpu| {
            let reading = stream(&pg, reading);
            let writing = stream(&pg, writing);
            let own = pg.rank() as u32 + 1;
            let finish = [reading, writing].map(|stream| gpu.occupy(stream));
            let input = Tensor::new(gpu, reading, &[own, 10]);
            let output = Tensor::new(gpu, writing, &[0, 0]);
            pg.all_reduce_into(&input.lend(), &mut output.lend(), ReduceOp::Sum).unwrap();
            // Neither the write nor the drop may take effect before the call has.
            input.write(&[99, 99]);
            drop(input);
            assert_ne!(output.peek(), [3, 20]);

            queued.wait();
            // Each rank frees another of its streams first, and rank 1 is slow.
            let mut finish = Vec::from(finish);
            finish.rotate_left(pg.rank());
            for finish in finish {
                crate::sleep_ms(20 * pg.rank() as u64);
                finish();
            }
            assert_eq!(output.read(), [3, 20]);
            pg.close().unwrap();
        });
    }
}

#[test]
fn synchronize_and_barrier_wait_for_the_device() {
    for wait in [ProcessGroup::synchronize, ProcessGroup::barrier] {
        on_doubles(2, |pg, gpu| {
            let finish = gpu.occupy(stream(&pg, 1));
            let tensor = Tensor::new(gpu, stream(&pg, 1), &[2]);
            pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    crate::sleep_ms(100);
                    finish();
                });
                wait(&pg).unwrap();
                assert_eq!(tensor.peek(), [4]);
            });
        });
    }
}

#[test]
fn queued_work_follows_the_callers_stream_and_ends_when_the_device_has() {
    on_doubles(2, |pg, gpu| {
        let finish = gpu.occupy(Stream::PER_THREAD);
        let tensor = Tensor::new(gpu, Stream::PER_THREAD, &[5]);
        pg.scope(|scope| {
            let work = scope.enqueue(|pg| {
                pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum)?;
                // A kernel of the closure's own, on the worker's stream.
                tensor.write(&[tensor.peek()[0] + 1]);
                Ok(())
            });
            // The caller's later work is not the closure's concern.
            let later = gpu.occupy(Stream::PER_THREAD);
            assert!(!work.wait_timeout(Duration::from_millis(100)));
            finish();
            work.wait()?;
            assert_eq!(tensor.peek(), [11]);
            later();
            Ok(())
        })
        .unwrap();
    });
}

#[test]
fn a_closures_own_kernels_count_as_its_work() {
    on_doubles(1, |pg, gpu| {
        let (sender, kernels) = std::sync::mpsc::channel();
        pg.scope(|scope| {
            let work = scope.enqueue(move |_| {
                sender.send(gpu.occupy(Stream::PER_THREAD)).unwrap();
                Ok(())
            });
            let finish = kernels.recv().unwrap();
            assert!(!work.wait_timeout(Duration::from_millis(100)));
            finish();
            work.wait()
        })
        .unwrap();
    });
}

#[test]
fn host_and_device_buffers_meet_in_one_collective() {
    on_doubles(3, |pg, gpu| {
        let own = Tensor::new(gpu, stream(&pg, 1), &[pg.rank() as u32]);
        let mut host = [9u32; 3];
        match pg.rank() {
            0 => pg.all_gather(&[0u32], &mut host),
            _ => pg.all_gather(&own.lend(), &mut host),
        }
        .unwrap();
        assert_eq!(host, [0, 1, 2]);

        // A root-only buffer that is left empty elsewhere makes no rank wait for its device.
        let all = Tensor::new(gpu, stream(&pg, 1), &[0; 3]);
        let finish = gpu.occupy(stream(&pg, 1));
        match pg.rank() {
            1 => pg.gather(&own.lend(), &mut all.lend(), 1),
            _ => pg.gather(&own.lend(), &mut [0u32; 0], 1),
        }
        .unwrap();
        finish();
        assert_eq!(all.read(), if pg.rank() == 1 { [0, 1, 2] } else { [0; 3] });
    });
}

#[test]
fn a_batch_between_devices_cannot_deadlock() {
    on_doubles(3, |pg, gpu| {
        let rank = pg.rank();
        let tensor = |number, value| Tensor::new(gpu, stream(&pg, number), &[value; 4]);
        let (previous, next) = ((rank + 2) % 3, (rank + 1) % 3);
        let own = tensor(0, rank as u32);
        let left = tensor(1, 9);
        let right = tensor(2, 9);
        let sent = own.lend();
        let mut from_left = left.lend();
        let mut from_right = right.lend();
        let transfers = [
            Transfer::recv(&mut from_left, previous, 0),
            Transfer::send(&sent, next, 0),
            Transfer::send(&sent, previous, 0),
            Transfer::recv(&mut from_right, next, 0),
        ];
        let statuses = pg.batch(transfers).unwrap();
        let sources: Vec<_> = statuses
            .iter()
            .map(|status| status.map(|status| (status.source, status.len)))
            .collect();
        assert_eq!(sources, [Some((previous, 4)), None, None, Some((next, 4))]);
        assert_eq!([left.read(), right.read()], [[previous as u32; 4], [next as u32; 4]]);
    });
}

#[test]
fn the_first_messages_of_a_pair_need_not_be_grouped_alike() {
    for size in [2, 3, 4] {
        on_doubles(size, |pg, gpu| {
            let (rank, last) = (pg.rank(), size - 1);
            let own = Tensor::new(gpu, stream(&pg, 1), &[rank as u32]);
            let other = Tensor::new(gpu, stream(&pg, 1), &[9]);
            if rank == 0 {
                pg.send_recv(&own.lend(), last, &mut other.lend(), last, 0).unwrap();
                assert_eq!(other.read(), [last as u32]);
            } else if rank == last {
                pg.recv(&mut other.lend(), 0, 0).unwrap();
                pg.send(&own.lend(), 0, 0).unwrap();
                assert_eq!(other.read(), [0]);
            }
            // A collective has connected some directions of the other pairs by now.
            pg.gather(&[1u8], &mut vec![0u8; size], 1).unwrap();
            let (previous, next) = ((rank + last) % size, (rank + 1) % size);
            pg.send_recv(&own.lend(), next, &mut other.lend(), previous, 0).unwrap();
            assert_eq!(other.read(), [previous as u32]);
            pg.close().unwrap();
        });
    }
}

#[test]
fn pairs_that_a_collective_has_connected_take_any_pattern() {
    on_doubles(3, |pg, gpu| {
        pg.all_to_all(&[0u8; 3], &mut [0u8; 3]).unwrap();
        let [own, passed] = [7, 9].map(|value| Tensor::new(gpu, stream(&pg, 1), &[value]));
        match pg.rank() {
            0 => drop(pg.send_recv(&own.lend(), 2, &mut passed.lend(), 1, 0).unwrap()),
            rank => {
                pg.recv(&mut passed.lend(), (rank + 1) % 3, 0).unwrap();
                pg.send(&passed.lend(), rank - 1, 0).unwrap();
            }
        }
        assert_eq!(passed.read(), [7]);
        pg.close().unwrap();
    });
}

#[test]
#[allow(unsafe_code)]
fn what_nccl_cannot_do_is_refused_and_the_group_goes_on() {
    on_doubles(1, |pg, gpu| {
        let tensor = Tensor::new(gpu, stream(&pg, 1), &[3]);
        let refusals = [
            ("no BitXor of u32", pg.all_reduce(&mut tensor.lend(), ReduceOp::BitXor)),
            ("no tags", pg.send(&tensor.lend(), 0, 5)),
            ("any rank", pg.recv_any(&mut tensor.lend(), 0).map(drop)),
            ("shorter", pg.recv_up_to(&mut tensor.lend(), 0, 0).map(drop)),
            ("two calls", pg.send_recv(&[0u32], 0, &mut tensor.lend(), 0, 0).map(drop)),
            ("`batch`", pg.isend(tensor.lend(), 0, 0).wait().map(drop).map_err(Error::from)),
        ];
        for (says, refusal) in refusals {
            assert!(
                matches!(&refusal, Err(error @ Error::Unsupported { .. }) if error.to_string().contains(says)),
                "{refusal:?}"
            );
        }
        // SAFETY: the buffer is on another device, so the call refuses it before using the address.
        let mut elsewhere = unsafe { c10d::nccl::RawDevice::<u32>::new(64, 1, 3, 0) };
        assert!(matches!(pg.broadcast(&mut elsewhere, 0), Err(Error::InvalidArgument { .. })));

        pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum).unwrap();
        assert_eq!((pg.last_completed_call(), tensor.read()), (1, vec![3]));
    });
}

#[test]
fn a_closure_that_never_runs_frees_its_buffers_after_the_callers_kernels() {
    on_doubles(1, |pg, gpu| {
        let (fail, failure) = std::sync::mpsc::channel();
        let outcome = pg.scope(|scope| {
            drop(scope.enqueue(move |_| Err::<(), _>(failure.recv().unwrap())));
            // The double panics if this tensor's kernel finds it freed.
            let finish = gpu.occupy(Stream::PER_THREAD);
            let tensor = Tensor::new(gpu, Stream::PER_THREAD, &[5]);
            let skipped = scope.enqueue(move |pg| pg.all_reduce(&mut tensor.lend(), ReduceOp::Sum));
            fail.send(Error::unavailable("no data")).unwrap();
            assert!(!skipped.wait_timeout(Duration::from_millis(200)));
            finish();
            skipped.wait()
        });
        assert!(matches!(outcome, Err(Error::Aborted { .. })), "{outcome:?}");
    });
}
