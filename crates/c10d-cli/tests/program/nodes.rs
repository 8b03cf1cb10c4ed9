//! `c10d run` on several nodes. Each process of a test is a host that runs one launcher.

use std::process::Child;
use std::thread;
use std::time::Duration;

use c10d::store::{Store, TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d_testkit::{Job, Rank, skip};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

fn on_two_hosts(body: impl FnOnce(Rank)) {
    Job::new(2).on_hosts(&[0, 1]).run(body);
}

fn start(host: &Rank, flags: &str, script: &str) -> Child {
    let flags = format!(
        "--nnodes {} --node-rank {} --master-addr {} {flags}",
        host.size,
        host.rank,
        Job::address(0)
    );
    launch(&flags, script, host.directory(), &format!("errors-{}", host.rank))
}

#[track_caller]
fn assert_ends(host: &Rank, mut launcher: Child, code: i32, says: &[&str]) {
    let actual = exit_code(&mut launcher);
    let errors = read(host.directory(), &format!("errors-{}", host.rank));
    assert_eq!(actual, Some(code), "{errors}");
    assert_has(&errors, says);
}

fn await_lines(host: &Rank, name: &str, count: usize) {
    eventually("the ranks get there", || read(host.directory(), name).lines().count() == count);
}

fn unplug() {
    succeed(command("sh", "-c").arg("PATH=$PATH:/usr/sbin:/sbin ip link set eth0 down"));
}

#[test]
fn a_reader_of_standard_input_that_no_node_has_is_pointed_out() {
    on_two_hosts(|host| {
        assert_ends(&host, start(&host, "--stdin-rank 2", "true"), 0, &["has no such rank"]);
    });
}

#[test]
fn nodes_of_unequal_size_make_one_job() {
    on_two_hosts(|host| {
        let script = r#"echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK >> places; "$0" doctor >> report"#;
        assert_ends(&host, start(&host, &format!("-n {}", 2 - host.rank), script), 0, &[]);
        assert_eq!(
            sorted_lines(&read(host.directory(), "places")),
            ["0/3 0/2 0", "1/3 1/2 0", "2/3 0/1 1"]
        );
        let within = if cfg!(feature = "shm") {
            "within host 0: shared memory"
        } else {
            "within host 0: TCP"
        };
        assert_has(
            &read(host.directory(), "report"),
            &["ranks: 3, hosts: 2", "ranks [0, 1]", within, "host 0 to host 1: TCP"],
        );
    });
}

#[test]
fn with_an_endpoint_nodes_number_themselves() {
    Job::new(3).on_hosts(&[0, 1, 2]).run(|host| {
        let flags = format!(
            "--nnodes 3:3 --rdzv_backend=c10d --rdzv_endpoint={} --rdzv_id=7",
            Job::address(2)
        );
        let script = format!(r#"echo $RANK > host-{}; "$0" doctor"#, host.rank);
        assert_ends(
            &host,
            launch(&flags, &script, host.directory(), &format!("errors-{}", host.rank)),
            0,
            &[],
        );
        assert_eq!(read(host.directory(), "host-2"), "0\n");
    });
}

#[test]
fn all_nodes_restart_together_and_exit_with_the_first_failure() {
    on_two_hosts(|host| {
        // In the second attempt node 0 has long been done when rank 1 fails.
        let script = r#""$0" doctor > /dev/null; echo $TORCHELASTIC_RESTART_COUNT $RANK >> tries
            case $TORCHELASTIC_RESTART_COUNT$RANK in 00) sleep 600;; 10) exit 0;; *) sleep 0.5; exit 9;; esac"#;
        assert_ends(
            &host,
            start(&host, "--max-restarts 1", script),
            9,
            &["restart 1 of 1: rank 1 on node 1", "the job failed: rank 1 on node 1"],
        );
        assert_eq!(sorted_lines(&read(host.directory(), "tries")), ["0 0", "0 1", "1 0", "1 1"]);
    });
}

#[test]
fn a_launcher_that_is_stopped_or_killed_ends_the_job_everywhere() {
    for (victim, how) in [(0, Signal::SIGTERM), (1, Signal::SIGKILL)] {
        on_two_hosts(|host| {
            let mut launcher = start(&host, "--max-restarts 3", "echo >> started; sleep 600");
            await_lines(&host, "started", 2);
            if host.rank == victim {
                signal(&launcher, how);
                assert_ne!(exit_code(&mut launcher), Some(0));
            } else {
                assert_ends(
                    &host,
                    launcher,
                    128 + how as i32,
                    &[&format!("failed: node {victim} ("), how.as_str()],
                );
            }
        });
    }
}

#[test]
fn launchers_whose_store_connections_are_reset_go_on_and_restart() {
    on_two_hosts(|host| {
        let script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit
            echo >> started; until [ -e go ]; do sleep 0.02; done; exit 7";
        let launcher = start(&host, "--max-restarts 1", script);
        await_lines(&host, "started", 2);
        let ss = format!("ss --kill --tcp --no-header dst {}:29500", Job::address(0));
        let (_, reset, _) = run(command("sh", "-c").arg(ss));
        if reset.is_empty() {
            skip("`ss --kill` does not work here");
        }
        host.meet("reset", 0..2);
        host.post("go", "");
        assert_ends(&host, launcher, 0, &["restart 1 of 1"]);
    });
}

#[test]
fn a_suspension_of_all_launchers_is_not_a_silence() {
    on_two_hosts(|host| {
        let script =
            "echo $PPID > launcher-$RANK; echo >> started; until [ -e go ]; do sleep 0.02; done";
        let launcher = start(&host, "--node-timeout 3s", script);
        await_lines(&host, "started", 2);
        let pid = read(host.directory(), &format!("launcher-{}", host.rank));
        let pid = Pid::from_raw(pid.trim().parse().unwrap());
        kill(pid, Signal::SIGSTOP).unwrap();
        // Node 0 wakes first, and finds no new heartbeat of node 1.
        thread::sleep(Duration::from_millis(3200 + 300 * host.rank as u64));
        kill(pid, Signal::SIGCONT).unwrap();
        host.meet("continued", 0..2);
        host.post("go", "");
        assert_ends(&host, launcher, 0, &[]);
    });
}

#[test]
fn a_node_that_is_cut_off_is_named() {
    on_two_hosts(|host| {
        let launcher = start(&host, "--node-timeout 4s", "echo >> started; sleep 600");
        await_lines(&host, "started", 2);
        if host.rank == 1 {
            unplug();
        }
        assert_ends(
            &host,
            launcher,
            1,
            &[["node 1 has been silent for 4 s", "lost the others"][host.rank]],
        );
    });
}

#[test]
fn a_silent_node_is_noticed_when_node_0_is_silent_too() {
    Job::new(3).on_hosts(&[0, 1, 2]).run(|host| {
        let _server = (host.rank == 1).then(|| {
            TcpStoreServer::bind(([0; 4], 29400).into(), &TcpStoreOptions::default()).unwrap()
        });
        host.meet("serving", 0..3);
        let flags = format!(
            "--on-failure continue --node-timeout 4s --rdzv-endpoint {}:29400",
            Job::address(1)
        );
        let launcher = start(&host, &flags, "echo >> started; [ $RANK = 1 ] || sleep 600");
        await_lines(&host, "started", 3);
        if host.rank == 1 {
            assert_ends(&host, launcher, 1, &["node 0 has been silent for 4 s"]);
        } else {
            unplug();
            signal(&launcher, Signal::SIGTERM);
            assert_ends(&host, launcher, 143, &[]);
        }
    });
}

#[test]
fn with_continue_a_job_outlives_either_node() {
    for victim in [0, 1] {
        on_two_hosts(|host| {
            let launcher = start(
                &host,
                "--on-failure continue",
                "echo >> started; until [ -e go ]; do sleep 0.02; done",
            );
            await_lines(&host, "started", 2);
            if host.rank == victim {
                signal(&launcher, Signal::SIGTERM);
                assert_ends(&host, launcher, 143, &[]);
                host.post("go", "");
            } else {
                assert_ends(&host, launcher, 0, &[]);
            }
        });
    }
}

#[test]
fn nodes_that_do_not_fit_together_all_say_why() {
    on_two_hosts(|host| {
        let launcher = start(&host, &format!("--max-restarts {}", host.rank), "true");
        assert_ends(
            &host,
            launcher,
            1,
            &["node 1 has --max-restarts 1 --on-failure stop but node 0 has --max-restarts 0"],
        );
    });
    on_two_hosts(|host| {
        let flags = format!(
            "--nnodes 3 --node-rank {} --master-addr {} --node-timeout 3",
            host.rank,
            Job::address(0)
        );
        host.meet("ready", 0..2);
        assert_ends(
            &host,
            launch(&flags, "true", host.directory(), &format!("errors-{}", host.rank)),
            1,
            &["waiting for node 2;"],
        );
    });
}

#[test]
fn a_second_job_is_refused_and_an_interrupt_ends_the_wait() {
    on_two_hosts(|host| {
        let first = (host.rank == 0).then(|| start(&host, "--rdzv-id first", "touch started"));
        eventually("the store is up", || {
            std::net::TcpStream::connect((Job::address(0), 29500)).is_ok()
        });
        let says = ["another job has it", "belongs to the job \"first\""][host.rank];
        for id in ["--rdzv-id second", ""] {
            assert_ends(&host, start(&host, id, "touch started"), 1, &[says]);
        }
        host.meet("refused", 0..2);
        if let Some(first) = first {
            signal(&first, Signal::SIGINT);
            assert_ends(&host, first, 130, &[]);
        }
        assert!(!host.directory().join("started").exists());
    });
}

#[test]
fn one_launch_can_follow_another_on_the_same_port() {
    on_two_hosts(|host| {
        for id in ["", "", "--rdzv-id third"] {
            // Node 0 keeps its store for a second after node 1 has gone on.
            assert_ends(&host, start(&host, id, "[ $RANK = 1 ] || (sleep 1 &)"), 0, &[]);
        }
    });
}

#[test]
fn a_node_that_is_stopped_before_a_restart_calls_it_off() {
    on_two_hosts(|host| {
        let script = "[ $RANK = 0 ] || { (trap 'touch ending' TERM; while :; do sleep 0.02; done) & exit 5; }";
        let launcher = start(&host, "--max-restarts 3 --shutdown-timeout 3", script);
        eventually("the attempt has failed", || host.directory().join("ending").exists());
        if host.rank == 1 {
            signal(&launcher, Signal::SIGTERM);
        }
        assert_ends(
            &host,
            launcher,
            5,
            &[["cannot restart: a node has been stopped", "the job failed"][host.rank]],
        );
    });
}

#[test]
fn a_node_can_be_started_again_while_the_others_wait() {
    Job::new(3).on_hosts(&[0, 1, 2]).run(|host| {
        if host.rank == 1 {
            let first_try = start(&host, "", "true");
            let store =
                TcpStore::connect((Job::address(0), 29500), &TcpStoreOptions::default()).unwrap();
            let has_joined =
                |key: &String| key.ends_with("/count") && store.add(key, 0).unwrap() == 2;
            eventually("it has joined", || store.keys().unwrap().iter().any(has_joined));
            signal(&first_try, Signal::SIGINT);
            assert_ends(&host, first_try, 130, &[]);
        }
        if host.rank > 0 {
            host.meet("stopped", 1..3);
        }
        assert_ends(&host, start(&host, "", "true"), 0, &[]);
    });
}

#[test]
fn a_node_that_is_started_again_draws_the_number_that_it_gave_up() {
    Job::new(1).on_hosts(&[0]).run(|host| {
        let flags = format!("--nnodes 4 --rdzv-endpoint {}:29400", Job::address(0));
        let start = || launch(&flags, "echo $RANK >> ranks", host.directory(), "errors-0");
        let mut launchers = vec![start()];
        let store =
            TcpStore::connect((Job::address(0), 29400), &TcpStoreOptions::default()).unwrap();
        for count in [2, 3] {
            launchers.push(start());
            let has_joined =
                |key: &String| key.ends_with("/count") && store.add(key, 0).unwrap() == count;
            eventually("it has joined", || store.keys().unwrap().iter().any(has_joined));
        }
        signal(&launchers[2], Signal::SIGINT);
        assert_ends(&host, launchers.remove(2), 130, &[]);
        launchers.extend([start(), start()]);
        for launcher in launchers {
            assert_ends(&host, launcher, 0, &[]);
        }
        assert_eq!(sorted_lines(&read(host.directory(), "ranks")), ["0", "1", "2", "3"]);
    });
}

#[test]
fn a_restart_leaves_the_keys_of_a_shared_store_alone() {
    on_two_hosts(|host| {
        let server = (host.rank == 1).then(|| {
            TcpStoreServer::bind(([0; 4], 29400).into(), &TcpStoreOptions::default()).unwrap()
        });
        let store =
            TcpStore::connect((Job::address(1), 29400), &TcpStoreOptions::default()).unwrap();
        store.set("another job's", b"").unwrap();
        let flags = format!("--max-restarts 1 --rdzv-endpoint {}:29400", Job::address(1));
        assert_ends(
            &host,
            start(&host, &flags, "[ $TORCHELASTIC_RESTART_COUNT = 1 ]"),
            0,
            &["restart 1 of 1"],
        );
        assert!(store.check(&["another job's"]).unwrap());
        host.meet("checked", 0..2);
        drop(server);
    });
}
