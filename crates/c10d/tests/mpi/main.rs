//! The MPI backend, under the real `mpirun`.
//!
//! The tests use the `mpirun` on the path, unless `TESTKIT_MPIRUN` names another. It must belong to
//! the MPI library that the tests were built with.

#![cfg(feature = "mpi")]

mod application;
mod conformance;
mod faults;
#[path = "../support/mod.rs"]
#[allow(dead_code)]
mod support;

use c10d::ProcessGroup;
use c10d_testkit::{Job, Rank};

fn mpi_job(size: usize) -> Job {
    let library = c10d::backends().pop().and_then(|mpi| mpi.library).unwrap();
    let flags = if library.contains("Open MPI") {
        "--allow-run-as-root --oversubscribe"
    } else {
        "-launcher fork -hosts 127.0.0.1"
    };
    let mpirun = std::env::var("TESTKIT_MPIRUN").unwrap_or("mpirun".into());
    let words: Vec<&str> = [&*mpirun].into_iter().chain(flags.split(' ')).collect();
    // Tests share their cores, and a library that spins would take a time slice for each step.
    let job = Job::new(size)
        .deadline(std::time::Duration::from_secs(300))
        .env("OMPI_MCA_mpi_yield_when_idle", 1)
        .env("UCX_TLS", "self,sm");
    job.under_mpirun(&words).env("C10D_BACKEND", "MPI")
}

/// Runs `body` on a fresh group, and checks the exit code of `mpirun`: 0 unless `is_poisoned`.
fn on_mpi(job: Job, is_poisoned: bool, body: impl FnOnce(ProcessGroup, Rank)) {
    let run = |rank: Rank| {
        let pg = c10d::init().unwrap();
        assert_eq!((pg.backend(), pg.rank(), pg.world_size()), ("mpi", rank.rank, rank.size));
        rank.meet("init", 0..rank.size);
        body(pg, rank);
    };
    job.run_and_check(run, |outcome| {
        assert!(
            outcome.code(0) == Some(0) || (is_poisoned && outcome.code(0) != Some(124)),
            "{outcome}"
        )
    });
}
