//! The code that calls CUDA and NCCL, against a library that stands in for both.

use c10d::Error;
use c10d_testkit::{Job, StandIn};

use crate::support::*;

fn job(size: usize, stand_in: &StandIn) -> Job {
    stand_in.variables().iter().fold(plain_job(size), |job, (name, value)| job.env(name, value))
}

#[test]
fn the_gpu_test_of_one_rank_passes() {
    let Some(stand_in) = StandIn::build() else { return };
    job(1, &stand_in).run(|_| crate::gpu::one_rank(c10d::init().unwrap()));
}

#[test]
fn an_exit_closes_the_groups_before_nccls_own_handler_runs() {
    let Some(stand_in) = StandIn::build() else { return };
    job(1, &stand_in).run_and_check(
        |_| {
            let pg = c10d::init().unwrap();
            let _part = pg.split(Some(0), 0).unwrap();
            std::process::exit(0);
        },
        |outcome| {
            let output = outcome.output(0);
            assert_eq!(
                (outcome.code(0), output.matches("destroyed").count()),
                (Some(0), 2),
                "{output}"
            );
        },
    );
}

#[test]
fn a_capture_survives_our_calls_and_takes_none() {
    let Some(stand_in) = StandIn::build() else { return };
    job(1, &stand_in).run(|_| crate::gpu::beside_a_capture(c10d::init().unwrap()));
}

#[test]
fn a_version_that_can_hang_gets_one_warning_for_each_host() {
    let Some(stand_in) = StandIn::build() else { return };
    for (version, warnings) in [(22_605, [1, 0]), (22_700, [0, 0])] {
        let job = job(2, &stand_in).env("STAND_IN_VERSION", version);
        job.env("NCCL_MULTI_RANK_GPU_ENABLE", 1).run_and_check(
            |_| c10d::init().unwrap().close().unwrap(),
            |outcome| {
                let count = |rank| outcome.output(rank).matches("use 2.27 or later").count();
                assert_eq!([0, 1].map(count), warnings);
            },
        );
    }
}

#[test]
fn two_ranks_share_a_gpu_only_if_nccl_takes_them_for_two_hosts() {
    let Some(stand_in) = StandIn::build() else { return };
    job(2, &stand_in).run(|_| {
        let error = failure(c10d::init);
        assert!(matches!(error, Error::Config { .. }), "{error}");
        assert_says(&error, "ranks 0 and 1 would both use one stand-in on ");
    });
    job(2, &stand_in)
        .rank_env(1, "NCCL_HOSTID", "other")
        .run(|_| c10d::init().unwrap().close().unwrap());
}

#[test]
fn our_interfaces_reach_nccl_unless_it_has_its_own() {
    let Some(stand_in) = StandIn::build() else { return };
    let cases: [(&[_], _); 3] = [
        (&[("C10D_SOCKET_IFNAME", "lo, absent")], "=lo,absent"),
        (&[("C10D_SOCKET_IFNAME", "lo"), ("NCCL_SOCKET_IFNAME", "ib")], "ib"),
        (&[("GLOO_SOCKET_IFNAME", "lo")], "unset"),
    ];
    for (variables, seen) in cases {
        let job =
            variables.iter().fold(job(1, &stand_in), |job, (name, value)| job.env(name, value));
        job.run_and_check(
            |_| drop(c10d::init().unwrap()),
            |outcome| assert!(outcome.output(0).contains(&format!("interfaces {seen}\n"))),
        );
    }
}

#[test]
fn settings_in_nccls_own_file_count_too() {
    let Some(stand_in) = StandIn::build() else { return };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        "# Ours\nNCCL_MULTI_RANK_GPU_ENABLE=1\nNCCL_COMM_SPLIT_SHARE_RESOURCES=1\n",
    )
    .unwrap();
    job(2, &stand_in)
        .env("NCCL_CONF_FILE", file.path().display())
        .run(|_| drop(c10d::init().unwrap()));
    job(1, &stand_in).env("NCCL_CONF_FILE", file.path().display()).run_and_check(
        |_| drop(c10d::init().unwrap().split(Some(0), 0).unwrap()),
        // The stand-in prints this for each new id, and a real split needs none.
        |outcome| assert_eq!(outcome.output(0).matches("interfaces").count(), 2),
    );
}
