//! On a real GPU. `cargo xtask gpu-bundle` packs these for a machine that has one.

use std::time::Duration;

use c10d::nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use c10d::nccl::cudarc::driver::{CudaContext, DevicePtr};
use c10d::nccl::{RawDevice, device, device_ref};
use c10d::{Error, ProcessGroup, ReduceOp};
use c10d_testkit::{Job, Rank, conformance};

use crate::support::*;

/// NCCL refuses two ranks of one host on one GPU. With too few GPUs it is told that each rank has a
/// host of its own, and then connects them by sockets.
fn gpu_job(size: usize) -> Job {
    let job = plain_job(size)
        .env("C10D_NCCL_LIBRARY", std::env::var("C10D_NCCL_LIBRARY").unwrap_or_default())
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_IB_DISABLE", 1);
    let sharing = if (CudaContext::device_count().unwrap() as usize) < size { size } else { 0 };
    (0..sharing).fold(job, |job, rank| job.rank_env(rank, "NCCL_HOSTID", rank))
}

fn on_gpus(size: usize, body: impl FnOnce(ProcessGroup, Rank)) {
    in_job(gpu_job(size), body);
}

fn in_job(job: Job, body: impl FnOnce(ProcessGroup, Rank)) {
    job.run(|rank| {
        let pg = c10d::builder().backend("nccl").timeout(Duration::from_secs(60)).init().unwrap();
        rank.meet("init", 0..pg.world_size());
        body(pg, rank);
    });
}

fn context(pg: &ProcessGroup) -> std::sync::Arc<CudaContext> {
    CudaContext::new(pg.topology().ranks()[pg.rank()].devices[0].ordinal).unwrap()
}

fn device_buffers(pg: &ProcessGroup) {
    let context = context(pg);
    let rank = pg.rank();
    let size = pg.world_size();
    let own = rank as f32 + 1.0;
    let total = (size * (size + 1) / 2) as f32;
    let streams =
        [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()];
    for stream in streams {
        let input = stream.clone_htod(&vec![own; 1 << 22]).unwrap();
        let mut output = stream.alloc_zeros(1 << 22).unwrap();
        pg.all_reduce_into(&device_ref(&input), &mut device(&mut output), ReduceOp::Sum).unwrap();
        drop(input);
        let work = pg.enqueue(move |pg| {
            pg.all_reduce(&mut device(&mut output), ReduceOp::Sum)?;
            Ok(output)
        });
        let output = work.wait().unwrap();
        let mut shifted = stream.alloc_zeros::<f32>(100).unwrap();
        let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);
        pg.send_recv(
            &device_ref(&output.slice(..100)),
            next,
            &mut device(&mut shifted),
            previous,
            0,
        )
        .unwrap();
        assert_eq!(stream.clone_dtoh(&shifted).unwrap(), [total * size as f32; 100]);
    }
    pg.synchronize().unwrap();
}

pub(crate) fn one_rank(pg: ProcessGroup) {
    // Before cudarc has a second stream, it does not put a thread on the device by itself.
    let stream = context(&pg).per_thread_stream();
    let mut slice = stream.alloc_zeros::<f32>(1024).unwrap();
    pg.enqueue(move |pg| pg.all_reduce(&mut device(&mut slice), ReduceOp::Sum)).wait().unwrap();
    stream.context().check_err().unwrap();

    conformance::all(&pg, &[1 << 20]);
    device_buffers(&pg);
    pg.close().unwrap();
}

#[allow(unsafe_code)]
pub(crate) fn beside_a_capture(pg: ProcessGroup) {
    let context = context(&pg);
    let [captured, other] = [(); 2].map(|()| context.new_stream().unwrap());
    let slice = other.alloc_zeros::<f32>(1024).unwrap();
    let address = slice.device_ptr(&other).0 as usize;
    let [mut captured_buffer, mut other_buffer] = [&captured, &other].map(|stream| {
        // SAFETY: the slice outlives the calls, of which only those on its own stream run.
        unsafe {
            RawDevice::<f32>::new(address, 1024, context.ordinal(), stream.cu_stream().addr())
        }
    });
    pg.all_reduce(&mut other_buffer, ReduceOp::Sum).unwrap();

    captured.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let error = pg.all_reduce(&mut captured_buffer, ReduceOp::Sum).unwrap_err();
    assert!(matches!(error, Error::Unsupported { .. }), "{error}");
    assert_says(&error, "CUDA graph");
    // The watchdog looks at the earlier call meanwhile.
    sleep_ms(100);
    pg.synchronize().unwrap();
    captured
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
        .unwrap();
    pg.close().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn one_rank_passes_the_suite_and_takes_device_buffers() {
    on_gpus(1, |pg, _| one_rank(pg));
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_survives_our_calls_and_takes_none() {
    on_gpus(1, |pg, _| beside_a_capture(pg));
}

#[test]
#[ignore = "needs a GPU"]
fn first_messages_two_streams_a_late_close_and_an_exit_all_work() {
    on_gpus(2, |pg, rank| {
        let streams = [(); 2].map(|()| context(&pg).new_stream().unwrap());
        let [mut own, mut other] =
            streams.each_ref().map(|stream| stream.clone_htod(&[rank.rank as u32 + 1]).unwrap());
        if rank.rank == 0 {
            pg.send_recv(&device_ref(&own), 1, &mut device(&mut other), 1, 0).unwrap();
        } else {
            pg.recv(&mut device(&mut other), 0, 0).unwrap();
            pg.send(&device_ref(&own), 0, 0).unwrap();
        }
        let part = pg.split(Some(0), 0).unwrap().unwrap();
        for _ in 0..100 {
            pg.all_reduce(&mut device(&mut own), ReduceOp::Max).unwrap();
            part.all_reduce(&mut device(&mut other), ReduceOp::Min).unwrap();
        }
        assert_eq!(streams[1].clone_dtoh(&other).unwrap(), [1]);
        if rank.rank == 0 {
            pg.send(&device_ref(&own), 1, 0).unwrap();
            std::process::exit(0);
        }
        sleep_ms(3000);
        pg.recv(&mut device(&mut other), 0, 0).unwrap();
        assert_eq!(streams[1].clone_dtoh(&other).unwrap(), [2]);
    });
}

/// This runs only parts of the suite: the whole uses several groups at once, which NCCL does not
/// allow between ranks.
#[test]
#[ignore = "needs a GPU"]
fn two_ranks_give_right_results_on_host_and_device_buffers() {
    on_gpus(2, |pg, _| {
        conformance::shapes(&pg);
        conformance::types(&pg);
        conformance::sizes(&pg, &[1 << 20]);
        device_buffers(&pg);
        device_buffers(&pg.new_group(&[1, 0]).unwrap());
        pg.close().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_missed_deadline_names_the_late_rank_and_frees_the_device() {
    on_gpus(2, |pg, rank| {
        let stream = context(&pg).default_stream();
        let mut slice = stream.alloc_zeros::<f32>(1024).unwrap();
        pg.all_reduce(&mut device(&mut slice), ReduceOp::Sum).unwrap();
        pg.barrier().unwrap();
        if rank.rank == 0 {
            let queued = pg
                .with_timeout(Duration::from_secs(1))
                .all_reduce(&mut device(&mut slice), ReduceOp::Sum);
            let error = failure(|| queued.and_then(|()| pg.synchronize()));
            assert_late(&error, &[1], "rank 1 last entered call 2");
            stream.synchronize().unwrap();
        }
        rank.meet("failed", 0..2);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_death_frees_the_device_and_the_survivors_go_on() {
    in_job(gpu_job(3).expendable(1), |pg, rank| {
        let stream = context(&pg).default_stream();
        let mut slice = stream.alloc_zeros::<f32>(1024).unwrap();
        pg.all_reduce(&mut device(&mut slice), ReduceOp::Sum).unwrap();
        pg.barrier().unwrap();
        let queued =
            (rank.rank != 1).then(|| pg.all_reduce(&mut device(&mut slice), ReduceOp::Sum));
        rank.meet("queued", 0..3);
        let Some(queued) = queued else { die() };

        assert_lost(&failure(|| queued.and_then(|()| pg.synchronize())), 1);
        stream.synchronize().unwrap();
        let survivors = pg.shrink().unwrap();
        device_buffers(&survivors);
        survivors.close().unwrap();
    });
}
