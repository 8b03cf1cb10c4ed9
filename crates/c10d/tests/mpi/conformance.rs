//! The conformance suite, and other checks of results, on MPI.

use c10d::{Error, ReduceOp};
use c10d_testkit::conformance::{self, Check, Form};

use crate::support::*;
use crate::{mpi_job, on_mpi};

#[test]
fn the_whole_suite_passes() {
    for size in [1, 2, 3, 5] {
        let edges = if size == 2 {
            &[8 << 10, 16 << 10, 128 << 10, 2 << 20, 16 << 20][..]
        } else {
            &[(16 << 10) / size, 16 << 10, 128 << 10]
        };
        on_mpi(mpi_job(size), false, |pg, _| {
            conformance::all(&pg, edges);
            for seed in 0..3 {
                conformance::random_calls(&pg, seed, 60);
            }
            assert!(matches!(pg.shrink(), Err(Error::Unsupported { .. })));
            assert!(matches!(pg.admit(), Err(Error::Unsupported { .. })));
            assert!(matches!(c10d::builder().join(), Err(Error::Unsupported { .. })));
            assert!(matches!(c10d::builder().elastic(()), Err(Error::Unsupported { .. })));
            assert_eq!(pg.job_ranks(), Vec::from_iter(0..pg.world_size()));
            pg.close().unwrap();
        });
    }
}

#[test]
fn arithmetic_is_ours_and_not_mpis() {
    on_mpi(mpi_job(4), false, |pg, _| {
        conformance::narrow_floats_and_averages(&pg);
        let Some(three) = pg.split((pg.rank() > 0).then_some(0), 0).unwrap() else { return };
        conformance::nan_and_signed_zero(&three);
        let uneven_forms = [
            Form::AllGatherV,
            Form::GatherV,
            Form::ScatterV,
            Form::ReduceScatterV,
            Form::AllToAllV,
        ];
        for form in uneven_forms {
            Check::new(&three, 0)
                .counts(&[5, 0, 1_000_003])
                .root(1)
                .run::<i32>(form, ReduceOp::Sum);
        }
    });
}

#[test]
fn a_checked_and_reproducible_group_gives_right_results_in_rank_order() {
    on_mpi(mpi_job(4).env("C10D_REPRODUCIBLE", 1).env("C10D_DEBUG", "detail"), false, |pg, _| {
        conformance::shapes(&pg);
        conformance::types(&pg);
        for len in [1, 1000, 1 << 20] {
            let mut buffer = vec![[1e8f32, 1.0, -1e8, 1.0][pg.rank()]; len];
            pg.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
            assert!(buffer.iter().all(|&sum| sum == 1.0));
        }
    });
}

#[test]
fn transfers_progress_by_themselves_and_no_tag_blocks_another() {
    on_mpi(mpi_job(2), false, |pg, _| {
        let peer = 1 - pg.rank();
        // More eager messages than the peer will buffer.
        let sends: Vec<_> =
            (0..700u32).map(|index| pg.isend(vec![index; 32 << 10], peer, 1)).collect();
        let large = pg.isend(vec![7u8; 65 << 20], peer, 2);
        pg.send_recv(&[0u8], peer, &mut [0u8], peer, 3).unwrap();
        let receive = pg.irecv(vec![0u8; 65 << 20], peer, 2);
        eventually("the receive ends", || receive.is_completed());
        assert!(receive.wait().unwrap().0 == large.wait().unwrap());
        let mut message = vec![0u32; 32 << 10];
        for index in 0..700 {
            pg.recv(&mut message, peer, 1).unwrap();
            assert!(message.iter().all(|&value| value == index));
        }
        assert!(sends.into_iter().all(|send| send.wait().is_ok()));
    });
}

#[test]
fn groups_and_inits_outnumber_mpis_communicators() {
    on_mpi(mpi_job(2), false, |pg, _| {
        // MPICH has only 2,048 communicators.
        for _ in 0..2100 {
            pg.new_group(&[1, 0]).unwrap().close().unwrap();
        }
        let before = entries("/proc/self/fd");
        for cycle in 0..20 {
            assert_eq!(c10d::init().unwrap().all_gather_object(&cycle).unwrap(), [cycle; 2]);
        }
        eventually("descriptors are given back", || entries("/proc/self/fd") <= before);
    });
}

#[test]
#[ignore = "needs 13 GiB of memory; `cargo xtask soak` runs it"]
fn buffers_past_two_gibibytes_arrive_whole_in_bounded_memory() {
    on_mpi(mpi_job(2), false, |pg, _| {
        conformance::past_two_gibibytes(&pg, |call| assert!(peak_growth(call) < 100 << 20));
        for form in [Form::AllGather, Form::Gather, Form::Scatter, Form::ReduceScatter] {
            Check::new(&pg, (1 << 30) + 4096).run::<u8>(form, ReduceOp::Sum);
        }
    });
}
