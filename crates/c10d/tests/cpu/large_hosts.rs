//! Hosts with many ranks, or with many CPUs for each.

#![cfg(feature = "shm")]

use c10d::{Error, ReduceOp};
use c10d_testkit::conformance;

use crate::support::*;

fn helpers() -> usize {
    thread_names().iter().filter(|name| *name == "c10d-helper").count()
}

#[test]
fn several_threads_give_right_results_and_end_with_the_job() {
    for (size, layout) in [(2, Layout::Shm), (3, Layout::Shm), (4, Layout::Mixed)] {
        job(size, layout).env("C10D_THREADS", 3).run(|_| {
            let pg = c10d::init().unwrap();
            eventually("the helpers run", || helpers() == 2);
            conformance::sizes(&pg, &[300_000, (9 << 20) + 4096]);
            conformance::shared_buffers(&pg, &[100_003], true);
            drop(pg);
            eventually("the helpers end", || helpers() == 0);
        });
    }
}

#[test]
fn several_threads_change_no_bit() {
    job(3, Layout::Shm).run(|rank| {
        let sum = |threads| {
            let value = |index: usize| [1e8, 1.0, -1e8][(rank.rank + index) % 3] + index as f32;
            let mut buffer: Vec<f32> = (0..1_000_003).map(value).collect();
            let pg = c10d::builder().threads(threads).init().unwrap();
            pg.all_reduce(&mut buffer, ReduceOp::Avg).unwrap();
            buffer
        };
        assert!(sum(1) == sum(4));
    });
}

#[test]
fn the_number_of_threads_is_checked() {
    plain_job(2).run(|rank| {
        for wrong in [0, 65] {
            assert_says(&c10d::builder().threads(wrong).init().unwrap_err(), "from 1 to 64");
        }
        let error = failure(|| c10d::builder().threads(1 + rank.rank).init());
        assert!(matches!(error, Error::Config { .. }), "{error}");
        assert_says(&error, "C10D_THREADS=2");
    });
}

#[test]
fn shared_memory_follows_use() {
    // Each ring, and each slot at the board, would take 256 KiB or more if it were allocated whole.
    job(16, Layout::Shm).run(|_| {
        let pg = c10d::init().unwrap();
        pg.barrier().unwrap();
        let formed = resident("memfd:shm-transport");
        assert!(formed < segments() * (128 << 10), "{formed} bytes in {} segments", segments());
        let (next, previous) = ((pg.rank() + 1) % 16, (pg.rank() + 15) % 16);
        pg.barrier().unwrap();
        pg.send_recv(&vec![1u8; 1 << 20], next, &mut vec![0u8; 1 << 20], previous, 0).unwrap();
        assert!(resident("memfd:shm-transport") > formed + (512 << 10));
        // A rank that left would take its rings with it.
        pg.barrier().unwrap();
    });
}

#[test]
fn a_ring_that_cannot_grow_is_an_error() {
    job(2, Layout::Shm).run(|rank| {
        let pg = c10d::init().unwrap();
        rank.meet("init", 0..2);
        let mut buffer = vec![0u8; 100_000];
        if pg.rank() == 0 {
            fail_with(&[libc::SYS_madvise], libc::ENOMEM);
            assert_says(&failure(|| pg.send(&buffer, 1, 0)), "cannot allocate shared memory");
        } else {
            assert!(matches!(
                failure(|| pg.recv(&mut buffer, 0, 0)),
                Error::Aborted { rank: 0, .. }
            ));
        }
    });
}
