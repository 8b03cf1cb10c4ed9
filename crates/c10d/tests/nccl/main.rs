//! The NCCL backend: its logic against a double, the real library's loading, and on a real GPU.

#![cfg(feature = "nccl")]

mod double;
mod faults;
mod gpu;
mod groups;
mod library;
mod stand_in;
mod streams;
#[path = "../support/mod.rs"]
#[allow(dead_code)]
mod support;

use c10d::store::MemoryStore;
use c10d::{Builder, Error, ProcessGroup};
use c10d_testkit::conformance;

use crate::double::{Double, Machine};
use crate::support::*;

/// Runs `body` on ranks that are threads, and then checks that all that they took is given back.
fn with_builders(size: usize, body: impl Fn(Builder, &Double, usize) + Sync) -> Machine {
    let machine = Machine::default();
    let store = MemoryStore::new();
    std::thread::scope(|threads| {
        for rank in 0..size {
            let gpu = machine.gpu();
            let body = &body;
            let builder = c10d::builder()
                .backend("nccl")
                .gpu(gpu.clone())
                .store(store.clone())
                .rank(rank)
                .world_size(size);
            threads.spawn(move || body(builder.timeout(PROMPTLY * 6), &gpu, rank));
        }
    });
    eventually("nothing is leaked", || machine.is_empty());
    machine
}

fn on_doubles(size: usize, body: impl Fn(ProcessGroup, &Double) + Sync) -> Machine {
    let formed = std::sync::Barrier::new(size);
    with_builders(size, |builder, gpu, _| {
        let pg = builder.init();
        formed.wait();
        body(pg.unwrap(), gpu);
    })
}

#[test]
fn the_whole_suite_passes_on_staged_host_buffers() {
    for size in [1, 2, 3, 5] {
        let machine = on_doubles(size, |pg, _| {
            conformance::all(&pg, &[64 << 10]);
            conformance::random_calls(&pg, 1, 60);
            pg.close().unwrap();
        });
        let tally = machine.tally();
        assert!(
            tally.steps > 500 * size && tally.destroyed > size && tally.aborted == 0,
            "{tally:?}"
        );
    }
}

#[test]
fn the_checked_wrapper_names_a_mismatch_before_nccl_sees_it() {
    with_builders(3, |builder, _, rank| {
        let pg = builder.checked(true).init().unwrap();
        conformance::shapes(&pg);
        let group = pg.split(Some(0), 0).unwrap().unwrap();
        pg.barrier().unwrap();
        let error =
            failure(|| group.all_reduce(&mut vec![0f32; 8 + rank / 2], c10d::ReduceOp::Sum));
        assert!(matches!(error, Error::Mismatch { rank: 2, .. }), "{error}");
    });
}

#[test]
fn a_job_that_shrinks_and_grows_gets_new_communicators_on_the_same_devices() {
    let [formed, shrunk] = [3, 3].map(std::sync::Barrier::new);
    let machine = with_builders(4, |builder, gpu, rank| {
        let mut pg = if rank < 3 {
            let first = builder.world_size(3).init().unwrap();
            formed.wait();
            if rank == 0 {
                return first.close().unwrap_or_default();
            }
            let pg = first.shrink().unwrap();
            shrunk.wait();
            pg
        } else {
            shrunk.wait();
            builder.device(5).join().unwrap()
        };
        while pg.world_size() < 3 {
            pg = pg.admit().unwrap().unwrap_or(pg);
        }
        assert_eq!((pg.backend(), pg.job_ranks()), ("nccl", &[1, 2, 3][..]));
        assert_eq!(gpu.ordinal(), [0, 1, 2, 5][rank]);
        conformance::shapes(&pg);
        pg.close().unwrap();
    });
    let tally = machine.tally();
    assert_eq!(tally.aborted + tally.destroyed, 3 + 2 + 3, "{tally:?}");
}

#[test]
fn the_device_is_the_local_rank_and_shows_in_the_topology() {
    with_builders(3, |builder, gpu, rank| {
        let builder = if rank == 2 { builder.device(7) } else { builder };
        let pg = builder.init().unwrap();
        let devices = pg
            .topology()
            .ranks()
            .iter()
            .map(|rank| (rank.devices[0].ordinal, rank.devices[0].partition));
        assert_eq!(devices.collect::<Vec<_>>(), [(0, 0), (1, 0), (7, 1)]);
        assert_eq!(gpu.ordinal(), [0, 1, 7][rank]);
        pg.barrier().unwrap();
    });
    with_builders(2, |builder, _, rank| {
        let error = failure(|| builder.device(rank * 8).init());
        assert_says(&error, "rank 1 would use device 8, but sees 8 GPUs");
    });
    with_builders(3, |builder, _, rank| {
        let error = failure(|| builder.device(rank % 2).init());
        assert_says(&error, "ranks 0 and 2 would both use one double on ");
    });
    with_builders(1, |builder, _, _| {
        assert!(matches!(builder.reproducible(true).init(), Err(Error::Unsupported { .. })))
    });
}
