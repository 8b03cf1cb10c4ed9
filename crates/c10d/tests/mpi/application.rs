//! Beside an application that uses MPI itself.

use std::thread;

use c10d::mpi::rsmpi::topology::Color;
use c10d::mpi::rsmpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use c10d::mpi::rsmpi::{Threading, initialize_with_threading};
use c10d::{Error, ReduceOp};
use c10d_testkit::conformance;

use crate::mpi_job;
use crate::support::*;

fn succeeds(outcome: &c10d_testkit::Outcome) {
    assert_eq!(outcome.code(0), Some(0), "{outcome}");
}

#[test]
fn a_wrapped_communicator_works_and_leaves_the_applications_messages_alone() {
    let body = |rank: c10d_testkit::Rank| {
        let (universe, _) = initialize_with_threading(Threading::Multiple).unwrap();
        let world = universe.world();
        if rank.rank == 0 {
            world.process_at_rank(2).send(&77u8);
        }

        let half = world
            .split_by_color_with_key(Color::with_value(world.rank() % 2), -world.rank())
            .unwrap();
        let part = c10d::mpi::wrap(c10d::builder(), &half).unwrap();
        let all = c10d::init().unwrap();
        drop(half);
        assert_eq!(part.all_gather_object(&rank.rank).unwrap(), [rank.rank % 2 + 2, rank.rank % 2]);
        conformance::shapes(&part);
        conformance::shapes(&all);
        part.close().unwrap();

        if rank.rank == 2 {
            assert_eq!(world.process_at_rank(0).receive::<u8>().0, 77);
        }
        world.barrier();
        // The application finalises first, with a group open and a receive posted.
        let posted = all.irecv([0u8], 0, 0);
        drop(universe);
        assert_says(posted.wait().unwrap_err().error(), "MPI has been finalised");
        assert_says(&failure(c10d::init), "MPI has been finalised");
    };
    mpi_job(4).run_and_check(body, succeeds);
}

#[test]
fn the_backend_keeps_to_the_applications_thread_level() {
    for level in [Threading::Single, Threading::Funneled, Threading::Serialized] {
        let body = |_| {
            let (_universe, granted) = initialize_with_threading(level).unwrap();
            assert_eq!(granted, level);
            let pg = c10d::init().unwrap();
            conformance::shapes(&pg);
            let refusals = [
                pg.enqueue(|pg| pg.barrier()).wait(),
                pg.isend([0u8], 0, 0).wait().map(drop).map_err(Error::from),
            ];
            for refusal in refusals {
                assert!(
                    matches!(&refusal, Err(error @ Error::Unsupported { .. }) if error.to_string().contains("MPI_THREAD_MULTIPLE")),
                    "{refusal:?}"
                );
            }
            let elsewhere = thread::scope(|threads| {
                threads.spawn(|| pg.all_reduce(&mut [1u8], ReduceOp::Sum)).join().unwrap()
            });
            assert_eq!(
                matches!(elsewhere, Err(Error::Unsupported { .. })),
                level != Threading::Serialized,
                "{elsewhere:?}"
            );
            if level == Threading::Serialized {
                // A thread that waits for a message does not block the thread whose calls lead to
                // that message.
                thread::scope(|threads| {
                    threads.spawn(|| pg.recv(&mut [0u8], 1 - pg.rank(), 0).unwrap());
                    sleep_ms(100);
                    pg.barrier().unwrap();
                    pg.send(&[0u8], 1 - pg.rank(), 0).unwrap();
                });
            }
            assert!(!thread_names().contains(&"c10d-progress".into()));
            pg.barrier().unwrap();
            pg.close().unwrap();
        };
        mpi_job(2).run_and_check(body, succeeds);
    }
}

#[test]
fn ranks_that_mpi_does_not_know_of_are_refused() {
    let job = mpi_job(1).env("RANK", 0).env("WORLD_SIZE", 4);
    job.run_and_check(
        |_| {
            assert_says(&failure(c10d::init), "the launcher started 4 ranks, but MPI's world has 1")
        },
        succeeds,
    );
}
