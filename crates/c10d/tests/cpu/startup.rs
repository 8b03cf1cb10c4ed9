//! Finding each other: names and addresses, job ids, store files, and Slurm's variables.

use std::fs;
use std::process::Command;
use std::time::Duration;

use c10d::{Error, ProcessGroup};
use c10d_testkit::{Job, can_run};

use crate::support::*;

/// Checks a new group. Every rank sends to the next, which takes a data link as well as the control
/// links.
fn verified(pg: c10d::Result<ProcessGroup>) -> ProcessGroup {
    let pg = pg.unwrap();
    let (rank, size) = (pg.rank(), pg.world_size());
    let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);
    let mut from = [u64::MAX];
    pg.send_recv(&[rank as u64], next, &mut from, previous, 0).unwrap();
    assert_eq!(from[0] as usize, previous);
    pg.barrier().unwrap();
    pg
}

fn shell(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

#[test]
fn init_works_when_the_masters_name_is_loopback_or_unknown_on_its_own_host() {
    for own in ["127.0.1.1 master\n", ""] {
        job_on_hosts(&[0, 0, 1, 1]).with_own_files().env("MASTER_ADDR", "master").run(|rank| {
            let elsewhere = format!("{} master\n", Job::address(0));
            let has_real_address = rank.rank > 1 || (rank.rank == 1 && own.is_empty());
            rank.resolve(if has_real_address { &elsewhere } else { own });
            assert_eq!(verified(c10d::init()).topology().host_count(), 2);
        });
    }
}

#[test]
fn a_wrong_interface_fails_at_once_and_lists_the_real_ones() {
    job_on_hosts(&[0, 1]).env("GLOO_SOCKET_IFNAME", "ib0").run(|rank| {
        let interfaces = format!("are eth0 ({}), lo (127.0.0.1)", Job::address(rank.rank));
        assert_says(&failure(c10d::init), &interfaces);
    });
}

#[test]
fn loopback_in_a_job_across_hosts_is_refused_on_every_rank() {
    job_on_hosts(&[0, 1]).rank_env(1, "C10D_SOCKET_IFNAME", "lo").run(|_| {
        assert_says(&failure(c10d::init), "rank 1 listens on loopback, but rank 0 is on another");
    });
}

#[test]
fn no_name_is_ever_looked_up_for_an_address() {
    if !can_run(&["strace", "-e", "trace=none", "true"]) {
        return;
    }
    let trace = ["strace", "-f", "-e", "trace=openat,connect"];
    job_on_hosts(&[0, 1]).wrap(0, &trace).wrap(1, &trace).run_and_check(
        |_| drop(verified(c10d::init())),
        |outcome| {
            let calls = outcome.to_string();
            assert!(calls.contains("htons(29500)"), "{calls}");
            for sign in ["/etc/hosts", "resolv.conf", "nsswitch", "nscd", "htons(53)"] {
                assert!(!calls.contains(sign), "{sign} in {calls}");
            }
        },
    );
}

#[test]
fn ranks_reach_the_store_over_ipv4_and_ipv6() {
    let assert_quiet = |outcome: &c10d_testkit::Outcome| {
        assert!(!outcome.to_string().contains("c10d"), "{outcome}")
    };
    job_on_hosts(&[0, 1, 2]).rank_env(2, "MASTER_ADDR", " [fd00::1]\r").run_and_check(
        |rank| {
            shell(&format!("ip address add fd00::{}/64 dev eth0 nodad", rank.rank + 1));
            rank.meet("addressed", 0..3);
            verified(c10d::init());
        },
        assert_quiet,
    );
    job_on_hosts(&[0, 0, 0]).run_and_check(
        |rank| {
            let hosts = ["[::1]", "127.0.0.1", "LocalHost"];
            for turn in 0..3 {
                let url = format!("tcp://{}:{}", hosts[(rank.rank + turn) % 3], 29500 + turn);
                verified(c10d::builder().init_method(url).init());
            }
        },
        assert_quiet,
    );
    job_on_hosts(&[0, 0]).env("MASTER_ADDR", "localhost").run_and_check(
        |rank| {
            fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1").unwrap();
            rank.meet("disabled", 0..2);
            verified(c10d::init());
        },
        assert_quiet,
    );
}

/// Ranks 0 and 1 are one job, and ranks 2 and 3 another.
fn two_jobs() -> Job {
    (0..4).fold(job_on_hosts(&[0; 4]).env("WORLD_SIZE", 2), |job, rank| {
        let run_id = ["first", "second"][rank / 2];
        job.rank_env(rank, "RANK", rank % 2).rank_env(rank, "TORCHELASTIC_RUN_ID", run_id)
    })
}

#[test]
fn a_job_on_anothers_port_is_told_at_once() {
    two_jobs().run(|rank| match rank.rank {
        0 => drop(verified(c10d::init())),
        1 => {
            // Stay away until the other job is refused, so that its rank 1 finds this rank free.
            rank.meet("refused", 1..4);
            verified(c10d::init());
        }
        _ => {
            eventually("the store is up", || {
                std::net::TcpStream::connect("127.0.0.1:29500").is_ok()
            });
            let error = failure(c10d::init);
            assert!(matches!(error, Error::Config { .. }), "{error}");
            let reason = ["another job has it", "belongs to the job \"first\""][rank.rank - 2];
            assert_says(&error, reason);
            rank.meet("refused", 1..4);
        }
    });
}

#[test]
fn jobs_with_ids_can_share_a_file() {
    two_jobs().run(|rank| {
        let url = format!("file://{}/store", rank.directory().display());
        let pg = verified(c10d::builder().init_method(url).init());
        let first = rank.rank / 2 * 2;
        assert_eq!(pg.all_gather_object(&rank.rank).unwrap(), [first, first + 1]);
    });
}

#[test]
fn one_store_or_one_file_serves_a_hundred_inits() {
    plain_job(3).env("LOCAL_WORLD_SIZE", 3).run(|rank| {
        for url in ["env://".into(), format!("file://{}/store", rank.directory().display())] {
            for cycle in 0..100 {
                sleep_ms(((cycle * cycle + rank.rank * cycle) % 7 / 2) as u64);
                let pg = c10d::builder().init_method(&url).init().unwrap();
                assert_eq!(pg.all_gather_object(&cycle).unwrap(), [cycle; 3]);
            }
        }
        rank.meet("done", 0..3);
        assert!(!rank.directory().join("store").exists());
    });
}

#[test]
fn a_file_left_by_a_killed_job_does_no_harm() {
    // Ranks 2 and 3 are two of an earlier job's three, and die waiting for the third.
    Job::new(4).on_hosts(&[0, 1, 0, 1]).expendable(2).expendable(3).run(|rank| {
        let path = rank.directory().join("store");
        let builder =
            c10d::builder().init_method(format!("file://{}", path.display())).rank(rank.rank % 2);
        if rank.rank >= 2 {
            std::thread::spawn(|| builder.world_size(3).init());
            eventually("both have joined", || {
                fs::read(&path)
                    .is_ok_and(|log| log.windows(6).filter(|key| key == b"/count").count() == 2)
            });
            rank.meet("joined", 2..4);
            die();
        }
        rank.meet("joined", 2..4);
        sleep_ms(if rank.rank == 0 { 600 } else { 200 });
        assert_eq!(verified(builder.world_size(2).init()).topology().host_count(), 2);
    });
}

#[test]
fn a_rank_out_of_range_or_claimed_twice_is_named_on_all() {
    for wrong in ["-1", "3"] {
        plain_job(3).env("C10D_TIMEOUT", "1s").rank_env(2, "RANK", wrong).run(|rank| {
            rank.meet("started", 0..3);
            let error = failure(c10d::init);
            if rank.rank == 2 {
                assert_says(&error, wrong)
            } else {
                assert_late(&error, &[2], "waiting for rank 2;")
            }
        });
    }
    plain_job(3).env("C10D_TIMEOUT", "20s").rank_env(2, "RANK", 0).run_and_check(
        |rank| {
            rank.meet("started", 0..3);
            println!("{}", failure(c10d::init));
        },
        |outcome| {
            for rank in 0..3 {
                assert!(outcome.output(rank).contains("two processes claim rank 0"), "{outcome}");
            }
        },
    );
}

#[test]
fn a_long_wait_says_whom_it_is_for() {
    // Two jobs side by side: one lacks its rank 0 and so its store, the other its rank 1.
    let job = job_on_hosts(&[0, 0]).rank_env(1, "MASTER_PORT", 29501);
    job.run_and_check(
        |_| {
            let outcome = c10d::builder().timeout(Duration::from_secs(13)).init();
            assert!(matches!(outcome, Err(Error::Timeout { .. })));
        },
        |outcome| {
            let notices = [
                (0, " s, for rank 1\n"),
                (1, " s, for rank 0 to serve the store at 10.77.0.1:29501: Connection refused"),
            ];
            for (rank, whom) in notices {
                let output = outcome.output(rank);
                assert!(output.contains("c10d: still waiting, after 1"), "{outcome}");
                assert!(output.contains(whom), "{outcome}");
            }
        },
    );
}

/// What `srun` sets for tasks on these nodes.
fn srun(nodes: &[usize], names: &str, counts: &str) -> Job {
    let job = Job::new(nodes.len()).on_hosts(nodes).env("RANK", "").env("WORLD_SIZE", "");
    let job = job.env("SLURM_JOB_ID", 4711).env("SLURM_STEP_ID", 0).env("SLURM_NTASKS", 64);
    let job = job
        .env("SLURM_STEP_NUM_TASKS", nodes.len())
        .env("SLURM_STEP_NODELIST", names)
        .env("SLURM_STEP_TASKS_PER_NODE", counts);
    nodes.iter().enumerate().fold(job, |job, (task, node)| {
        job.rank_env(task, "SLURM_PROCID", task).rank_env(task, "SLURM_NODEID", node)
    })
}

#[test]
fn srun_needs_no_other_variable() {
    srun(&[0, 0, 1, 1, 2], "node[007-008],gpu2", "2(x2),1").with_own_files().run(|rank| {
        rank.resolve(&format!("{} node007\n", Job::address(0)));
        let pg = verified(c10d::init());
        assert_eq!((pg.rank(), pg.local_rank(), pg.world_size()), (rank.rank, rank.rank % 2, 5));
    });
    // A job on one node need not resolve the node's name.
    srun(&[0, 0, 0], "unknown", "3")
        .run(|rank| assert_eq!(verified(c10d::init()).rank(), rank.rank));
}

#[test]
fn a_process_that_is_one_of_several_does_not_run_alone() {
    let bare = Job::new(1).env("RANK", "").env("WORLD_SIZE", "");
    let several = [
        ("PET_NNODES", "2", "2 nodes, but gives no rank; start the program with `c10d run`"),
        ("PET_NNODES", "1:4", "4 nodes"),
        ("PMIX_RANK", "3", "set RANK, WORLD_SIZE"),
        ("PMIX_SIZE", "2", "PMIx shows a job of several ranks"),
    ];
    for (name, value, says) in several {
        let job = bare.clone().env(name, value);
        job.run(|_| assert_says(&failure(c10d::init), says));
        job.env("WORLD_SIZE", 1).run(|_| assert_eq!(c10d::init().unwrap().world_size(), 1));
    }
    let one = bare.env("PET_NNODES", "1:1").env("PMIX_RANK", 0);
    one.run(|_| assert_eq!(c10d::init().unwrap().world_size(), 1));
}

#[test]
fn a_batch_script_is_no_job_and_contradictions_are_named() {
    let batch = Job::new(1)
        .env("RANK", "")
        .env("WORLD_SIZE", "")
        .env("SLURM_PROCID", 0)
        .env("SLURM_NTASKS", 8);
    batch.run(|_| assert_eq!(c10d::init().unwrap().world_size(), 1));
    let step = batch.env("SLURM_STEP_NUM_TASKS", 8);
    step.clone()
        .env("WORLD_SIZE", 16)
        .run(|_| assert_says(&failure(c10d::init), "WORLD_SIZE is 16, but srun started 8"));
    step.clone()
        .env("SLURM_STEP_NODELIST", "node[1")
        .run(|_| assert_says(&failure(c10d::init), "SLURM_STEP_NODELIST is \"node[1\""));
    // `mpirun` inside an allocation, on two hosts.
    let mpirun = step
        .env("OMPI_COMM_WORLD_RANK", 1)
        .env("OMPI_COMM_WORLD_SIZE", 2)
        .env("OMPI_COMM_WORLD_LOCAL_SIZE", 1);
    mpirun.run(|_| {
        assert_says(
            &failure(c10d::init),
            "MASTER_ADDR is not set; on several hosts, have Open MPI's mpirun pass it on",
        );
    });
}
