//! Late, absent and disagreeing ranks, and MPI's own errors.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::time::Duration;

use c10d::mpi::rsmpi::ffi;
use c10d::{Error, Field, ProcessGroup, ReduceOp};
use c10d_testkit::conformance::{Check, Form};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;
use crate::{mpi_job, on_mpi};

const SHORT: Duration = Duration::from_millis(300);

/// Runs before each `MPI_Bcast` of this process, and gives the root to use.
static BEFORE_BROADCAST: Mutex<fn(c_int) -> c_int> = Mutex::new(|root| root);

/// MPI's profiling interface lets a program stand in for any of its functions.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Bcast(
    buffer: *mut c_void,
    count: c_int,
    dtype: ffi::MPI_Datatype,
    root: c_int,
    comm: ffi::MPI_Comm,
) -> c_int {
    // The lock must be free during the call, or two threads' broadcasts could deadlock.
    let before = *BEFORE_BROADCAST.lock().unwrap();
    // SAFETY: the arguments are the caller's, and MPI checks the root.
    unsafe { ffi::PMPI_Bcast(buffer, count, dtype, before(root), comm) }
}

fn fresh(pg: &ProcessGroup) -> ProcessGroup {
    pg.split(Some(0), 0).unwrap().unwrap()
}

#[test]
fn every_call_keeps_its_deadline_and_names_the_late_rank() {
    on_mpi(mpi_job(3), true, |pg, rank| {
        // The small ones ride on their meeting.
        let small = [(Form::AllReduce, 2), (Form::AllGather, 2)];
        let cases = Form::ALL.map(|form| (form, 100_000)).into_iter().chain(small);
        let cases: Vec<_> = cases.map(|case| (case, fresh(&pg))).collect();
        rank.meet("formed", 0..3);
        for ((form, count), group) in cases {
            let call = || {
                Check::new(&group.with_timeout(SHORT), count).try_run::<i32>(form, ReduceOp::Sum)
            };
            let early = (rank.rank != 1).then(|| failure(call));
            rank.meet(&format!("{form:?}-{count}"), 0..3);
            let error = early.unwrap_or_else(|| failure(call));
            assert_late(&error, &[1], "rank 1 has entered no call yet");
        }
        // MPI holds nothing of those calls, and goes on working.
        Check::new(&pg, 100_000).run::<i32>(Form::AllReduce, ReduceOp::Sum);
    });
}

#[test]
fn a_message_that_timed_out_leaves_its_buffer_alone() {
    on_mpi(mpi_job(2), true, |pg, rank| {
        let group = fresh(&pg);
        let mut buffer = vec![7u8; 1 << 20];
        let posted = (rank.rank == 0).then(|| group.irecv(vec![7u8; 1 << 20], 1, 1));
        if let Some(posted) = posted {
            rank.fetch::<bool>("stopped");
            sleep_ms(200);
            let error = failure(|| group.with_timeout(SHORT).recv(&mut buffer, 1, 0));
            assert_late(&error, &[1], "does not answer");
            let (error, returned) = posted.wait().unwrap_err().into_parts();
            assert!(matches!(error, Error::Timeout { .. }), "{error}");
            kill(Pid::from_raw(rank.fetch("pid-1")), Signal::SIGCONT).unwrap();
            pg.barrier().unwrap();
            assert!(buffer.iter().chain(&returned).all(|&byte| byte == 7));
        } else {
            rank.post("stopped", true);
            raise(Signal::SIGSTOP);
            // These sends may go out before this rank learns of the failure.
            let _ = [0, 1].map(|tag| group.send(&vec![1u8; 1 << 20], 0, tag));
            pg.barrier().unwrap();
        }
    });
}

#[test]
fn mismatches_are_named_before_mpi_sees_them() {
    type Call = fn(&ProcessGroup, usize) -> c10d::Result<()>;
    let cases: [(Field, Call); 9] = [
        (Field::Length, |pg, odd| pg.all_reduce(&mut vec![0f32; 2 + odd], ReduceOp::Sum)),
        (Field::Length, |pg, odd| pg.all_reduce(&mut vec![0f32; 2 + 99_999 * odd], ReduceOp::Sum)),
        (Field::Length, |pg, odd| pg.all_reduce(&mut vec![0f32; 409_600 - 2 * odd], ReduceOp::Sum)),
        (Field::ReduceOp, |pg, odd| pg.all_reduce(&mut [0], [ReduceOp::Sum, ReduceOp::Max][odd])),
        (Field::Root, |pg, odd| pg.broadcast(&mut [0], odd)),
        (
            Field::Operation,
            |pg, odd| if odd == 1 { pg.barrier() } else { pg.broadcast(&mut [0], 0) },
        ),
        (Field::Length, |pg, odd| {
            pg.all_to_all_v(&vec![0; 3 + odd], &mut [0; 3], &[1 + odd, 1, 1], &[1; 3])
        }),
        (Field::Length, |pg, odd| {
            let (next, previous) = ((pg.rank() + 1) % 3, (pg.rank() + 2) % 3);
            pg.send_recv(&vec![0; 1000 + odd], next, &mut [0; 1000], previous, 0).and(pg.barrier())
        }),
        (Field::DType, |pg, _| match pg.rank() {
            0 => pg.recv(&mut [0u32], 2, 0).map(drop),
            1 => pg.barrier(),
            _ => pg.send(&[0f32], 0, 0).and(pg.barrier()),
        }),
    ];
    on_mpi(mpi_job(3), true, |pg, rank| {
        for (index, (expected, call)) in cases.into_iter().enumerate() {
            let group = fresh(&pg);
            rank.meet(&format!("case-{index}"), 0..3);
            let error = failure(|| call(&group, usize::from(rank.rank == 2)));
            assert!(
                matches!(&error, Error::Mismatch { rank, other, field, .. } if *field == expected && [*rank, *other].contains(&2)),
                "{index}: {error}"
            );
        }
    });
}

#[test]
fn a_rank_that_has_left_is_not_waited_for() {
    on_mpi(mpi_job(2), true, |pg, rank| {
        if rank.rank == 1 {
            pg.send(&[5u8], 0, 0).unwrap();
            return;
        }
        sleep_ms(1500);
        assert_eq!(pg.recv(&mut [0u8], 1, 0).unwrap().len, 1);
        assert_lost(&failure(|| pg.barrier()), 1);
    });
}

#[test]
fn an_error_of_mpi_is_returned() {
    on_mpi(mpi_job(2), true, |pg, _| {
        *BEFORE_BROADCAST.lock().unwrap() = |_| 99;
        let error = failure(|| pg.broadcast(&mut [0u8; 8], 0));
        assert_says(&error, "MPI_Bcast failed: ");
        assert!(error.to_string().to_lowercase().contains("invalid root"), "{error}");
    });
}

#[test]
fn a_stall_inside_mpi_ends_the_job_and_names_the_rank() {
    let body = |rank: c10d_testkit::Rank| {
        let pg = c10d::init().unwrap();
        if rank.rank == 1 {
            *BEFORE_BROADCAST.lock().unwrap() = |root| {
                raise(Signal::SIGSTOP);
                // Another thread may take the signal, a moment later.
                sleep_ms(60_000);
                root
            };
        }
        rank.meet("ready", 0..2);
        let outcome = pg.with_timeout(Duration::from_secs(2)).broadcast(&mut [0u8; 8], 1);
        println!("it returned {outcome:?}");
    };
    mpi_job(2).expendable(0).expendable(1).run_and_check(body, |outcome| {
        let output = outcome.output(0);
        assert!(
            !matches!(outcome.code(0), Some(0 | 124)) && !output.contains("it returned"),
            "{outcome}"
        );
        assert!(
            output.contains("rank 1 does not answer") && output.contains("so the job ends"),
            "{outcome}"
        );
    });
}

#[test]
fn a_poisoned_rank_exits_without_waiting_for_the_others() {
    let body = |rank: c10d_testkit::Rank| {
        let pg = c10d::init().unwrap();
        rank.meet("ready", 0..2);
        sleep_ms(rank.rank as u64 * 600_000);
        assert_late(&failure(|| pg.with_timeout(SHORT).barrier()), &[1], "rank 1");
    };
    mpi_job(2)
        .expendable(1)
        .run_and_check(body, |outcome| assert_ne!(outcome.code(0), Some(124), "{outcome}"));
}

#[test]
fn a_group_that_a_busy_peer_has_dropped_fails_at_once() {
    on_mpi(mpi_job(2), true, |pg, rank| {
        let group = fresh(&pg);
        let posted = (rank.rank == 0).then(|| group.irecv([0u8], 1, 0));
        drop(group);
        let started = std::time::Instant::now();
        let is_pending = || posted.as_ref().map(|posted| !posted.is_completed());
        while pg.broadcast_object(is_pending(), 0).unwrap() {
            assert!(started.elapsed() < PROMPTLY);
        }
        if let Some(posted) = posted {
            assert_lost(posted.wait().unwrap_err().error(), 1);
        }
    });
}

#[test]
fn a_later_init_keeps_its_deadline_too() {
    on_mpi(mpi_job(2), true, |_, rank| {
        let init = || c10d::builder().timeout(SHORT).init();
        let early = (rank.rank == 0).then(|| failure(init));
        rank.meet("given-up", 0..2);
        assert_says(&early.unwrap_or_else(|| failure(init)), "init timed out after 300ms");
        assert_says(&failure(init), "an earlier init timed out");
    });
}
