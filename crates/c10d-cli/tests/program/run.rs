//! `c10d run` on one node.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::tempdir;

use crate::support::*;

/// Each rank is a shell with a child, a child in a session of its own, and an orphan.
const PROCESS_TREE: &str = r#"
    echo $$ >> pids; echo $PPID > supervisor
    sleep 600 & echo $! >> pids
    setsid sleep 600 & echo $! >> pids
    (setsid sh -c 'trap "" TERM; exec sleep 600' & echo $! >> pids)
    until [ -e "go-$RANK" ]; do sleep 0.02; done
    echo "a result"; echo "a warning" >&2; echo "the reason" >&2; exit 7"#;

fn start_process_tree(directory: &Path) -> Child {
    let launcher = launch("-n 3 --shutdown-timeout 1", PROCESS_TREE, directory, "errors");
    eventually("all have started", || read(directory, "pids").lines().count() == 12);
    launcher
}

fn survivors(directory: &Path) -> usize {
    let is_alive = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    };
    (read(directory, "pids") + &read(directory, "supervisor")).lines().filter(is_alive).count()
}

#[test]
fn a_failure_is_named_with_its_last_lines_and_nothing_is_left() {
    let directory = tempdir().unwrap();
    let mut launcher = start_process_tree(directory.path());
    fs::write(directory.path().join("go-1"), "").unwrap();
    assert_eq!((exit_code(&mut launcher), survivors(directory.path())), (Some(7), 0));
    let errors = read(directory.path(), "errors");
    assert_has(&errors, &["c10d: the job failed: rank 1 exited with code 7\n"]);
    assert!(errors.ends_with("standard error:\n    a warning\n    the reason\n"), "{errors}");
}

#[test]
fn nothing_is_left_however_the_launcher_ends() {
    let directory = tempdir().unwrap();
    let mut launcher = start_process_tree(directory.path());
    signal(&launcher, Signal::SIGTERM);
    assert_eq!((exit_code(&mut launcher), survivors(directory.path())), (Some(143), 0));

    let directory = tempdir().unwrap();
    let mut launcher = start_process_tree(directory.path());
    signal(&launcher, Signal::SIGKILL);
    assert_eq!(exit_code(&mut launcher), None);
    eventually("all are gone", || survivors(directory.path()) == 0);

    let directory = tempdir().unwrap();
    let mut launcher = start_process_tree(directory.path());
    let supervisor = read(directory.path(), "supervisor").trim().parse().unwrap();
    kill(Pid::from_raw(supervisor), Signal::SIGKILL).unwrap();
    assert_eq!((exit_code(&mut launcher), survivors(directory.path())), (Some(1), 0));
}

#[test]
fn a_job_that_succeeds_leaves_no_daemon() {
    let directory = tempdir().unwrap();
    let mut launcher = launch("", "setsid sleep 600 & echo $! > pids", directory.path(), "errors");
    assert_eq!((exit_code(&mut launcher), survivors(directory.path())), (Some(0), 0));
    assert_eq!(read(directory.path(), "pids").lines().count(), 1);
}

#[test]
fn signals_are_forwarded_once_and_a_slow_rank_gets_its_grace() {
    // The wrapper dies of `SIGTERM` at once, and its child takes three seconds to save its work.
    let script = r#"trap : USR1; sh -c '
        trap "echo USR1 >> seen" USR1; trap "sleep 3; echo saved >> seen; exit" TERM
        echo ready >> seen; while :; do sleep 0.02; done'; :"#;
    let directory = tempdir().unwrap();
    let mut launcher = launch("-n 2 --shutdown-timeout 15", script, directory.path(), "errors");
    for (lines, next) in [(2, Signal::SIGUSR1), (4, Signal::SIGTERM)] {
        eventually("both have seen it", || read(directory.path(), "seen").lines().count() >= lines);
        signal(&launcher, next);
    }
    assert_eq!(exit_code(&mut launcher), Some(143));
    assert_eq!(read(directory.path(), "seen"), "ready\nready\nUSR1\nUSR1\nsaved\nsaved\n");
}

#[test]
fn a_second_interrupt_ends_the_grace() {
    let directory = tempdir().unwrap();
    let mut launcher = launch(
        "--shutdown-timeout 10m",
        "trap '' INT; echo $$ > pids; sleep 600",
        directory.path(),
        "errors",
    );
    eventually("it has started", || survivors(directory.path()) == 1);
    let started = Instant::now();
    eventually("it ends", || {
        signal(&launcher, Signal::SIGINT);
        launcher.try_wait().unwrap().is_some()
    });
    assert!(started.elapsed() >= Duration::from_secs(1));
    assert_eq!((exit_code(&mut launcher), survivors(directory.path())), (Some(130), 0));
}

#[test]
fn eight_jobs_at_once_need_no_port() {
    let jobs = [(); 8]
        .map(|()| c10d("run -n 2").args([C10D, "doctor"]).stdout(Stdio::piped()).spawn().unwrap());
    for output in jobs.map(|job| job.wait_with_output().unwrap()) {
        assert_has(&String::from_utf8(output.stdout).unwrap(), &["ranks: 2", "Problems: 0"]);
    }
}

#[test]
fn a_crash_is_the_first_failure_though_its_peers_end_sooner() {
    // With a large buffer, rank 1 takes longer to go than the others take to notice.
    let script = r#"[ $RANK = 1 ] && (until [ -s out ] && [ $(grep -vc '#' out) -ge 1 ]; do sleep 0.05; done; sleep 0.5; kill -9 $$) &
        exec "$0" bench all_reduce -b 8 -e 200M -i 199M --iters 300 >> out"#;
    let directory = tempdir().unwrap();
    let mut launcher = launch("-n 3", script, directory.path(), "errors");
    assert_eq!(exit_code(&mut launcher), Some(137));
    assert_has(
        &read(directory.path(), "errors"),
        &["the job failed: rank 1 was killed by SIGKILL", "also, rank"],
    );
}

#[test]
fn restarts_are_counted_and_logged_apart() {
    let directory = tempdir().unwrap();
    let script = r#""$0" doctor > /dev/null && echo "try $TORCHELASTIC_RESTART_COUNT" && [ $TORCHELASTIC_RESTART_COUNT = 2 -o $RANK = 0 ]"#;
    let cases =
        [(1, 1, "the job failed: rank 1 exited with code 1"), (5, 0, "restart 2 of 5: rank 1")];
    for (restarts, expected, last) in cases {
        let flags = format!(
            "run --nproc_per_node=2 --max_restarts={restarts} --log_dir=logs --rdzv_id=a/b sh -c"
        );
        let (code, out, err) = run(c10d(&flags).args([script, C10D]).current_dir(&directory));
        assert_eq!((code, out.matches("try 1\n").count()), (expected, 2), "{err}");
        assert_has(&err, &["restart 1 of", last, "its logs are in /"]);
    }
    assert_eq!(read(directory.path(), "logs/a_b_0/attempt_1/0/stdout.log"), "try 1\n");
    assert_eq!(read(directory.path(), "logs/a_b_1/attempt_2/1/stdout.log"), "try 2\n");
}

#[test]
fn prefixes_go_before_whole_lines() {
    let script = "printf 'one '; sleep 0.1; echo line; printf 'no end'; echo oh >&2";
    let (_, out, err) = run(c10d("run -n 2 --rank-prefix sh -c").arg(script));
    assert_eq!(
        sorted_lines(&out),
        ["[rank 0] no end", "[rank 0] one line", "[rank 1] no end", "[rank 1] one line"]
    );
    assert_eq!(sorted_lines(&err), ["[rank 0] oh", "[rank 1] oh"]);
}

#[test]
fn output_is_complete_for_a_slow_reader_and_ends_for_one_that_left() {
    let pipeline = |script: &str| succeed(Command::new("sh").args(["-c", script, C10D]));
    assert_eq!(
        pipeline(r#""$0" run head -c 120000 /dev/zero | (sleep 3; wc -c)"#).trim(),
        "120000"
    );
    assert_eq!(pipeline(r#""$0" run yes | head -n 1"#), "y\n");
    assert_eq!(pipeline(r#"echo input | "$0" run -n 2 cat"#), "input\n");
}

#[test]
fn ranks_are_bound_within_the_launchers_cpus() {
    let cpus = |flags: &str| {
        succeed(
            c10d(&format!("run {flags} grep Cpus_allowed: /proc/self/status"))
                .env("PET_NPROC_PER_NODE", "2"),
        )
    };
    let masks = |flags: &str| -> Vec<u128> {
        let mask = |line: &str| {
            let digits = line["Cpus_allowed:".len()..].trim().replace(',', "");
            let lowest_128_bits = &digits[digits.len().saturating_sub(32)..];
            u128::from_str_radix(lowest_128_bits, 16).unwrap()
        };
        cpus(flags).lines().map(mask).collect()
    };
    let all = masks("")[0];
    let cores = masks("--bind-to core");
    let nodes = masks("--bind-to NUMA");
    assert_eq!(cores[0] | cores[1], all);
    // The two ranks' CPUs overlap only on a machine with a single physical core.
    let siblings = fs::read_to_string("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list")
        .unwrap_or_default();
    assert!(
        cores[0] & cores[1] == 0 || all.count_ones() as usize <= siblings.split([',', '-']).count()
    );
    assert!(nodes.len() == 2 && nodes.iter().all(|&node| node != 0 && node & !all == 0));
}

#[test]
fn with_continue_the_last_rank_decides() {
    for (last, expected, says) in [
        (0, 0, "the job succeeded, though rank 0 exited with code 3"),
        (4, 3, "the job failed: rank 0"),
    ] {
        let script = format!("[ $RANK = 0 ] && exit 3; sleep 2.5; exit {last}");
        let (code, _, err) = run(c10d("run -n 2 --on-failure continue sh -c").arg(script));
        assert_eq!(code, expected);
        assert_has(&err, &[says]);
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let (code, _, err) =
        run(c10d("run echo result").stdout(fs::File::create("/dev/full").unwrap()));
    assert_eq!(code, 1);
    assert_has(&err, &["cannot pass on the ranks' output: No space left"]);
}

#[test]
fn a_stuck_reader_costs_a_stopped_job_none_of_its_logs() {
    let directory = tempdir().unwrap();
    let script = "trap 'head -c 100000 /dev/zero; echo saved; exit' TERM; touch ready; while :; do sleep 0.02; done";
    let mut launcher = c10d("run --log-dir logs --rdzv-id a sh -c");
    let mut launcher = launcher
        .arg(script)
        .current_dir(&directory)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually("it has started", || directory.path().join("ready").exists());
    signal(&launcher, Signal::SIGTERM);
    assert_eq!(exit_code(&mut launcher), Some(143));
    assert!(read(directory.path(), "logs/a_0/attempt_0/0/stdout.log").ends_with("\0saved\n"));
}

#[test]
fn ranks_are_suspended_with_the_launcher_and_heed_an_interrupt_in_the_background() {
    let directory = tempdir().unwrap();
    let script = r#"trap '' INT; exec "$0" run sh -c 'echo $$ > pids; exec sleep 600'"#;
    let mut launcher = Command::new("sh")
        .args(["-c", script, C10D])
        .current_dir(&directory)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let stat =
        || read(Path::new("/proc"), &format!("{}/stat", read(directory.path(), "pids").trim()));
    for (state, next) in [
        ("(sleep) S", Signal::SIGTSTP),
        ("(sleep) T", Signal::SIGCONT),
        ("(sleep) S", Signal::SIGINT),
    ] {
        let is_stopped =
            || read(Path::new("/proc"), &format!("{}/stat", launcher.id())).contains(") T ");
        eventually(state, || stat().contains(state) && is_stopped() == (next == Signal::SIGCONT));
        signal(&launcher, next);
    }
    assert_eq!(exit_code(&mut launcher), Some(130));
}

#[test]
fn ranks_may_have_a_job_id_of_their_own() {
    assert_has(
        &succeed(c10d("run -n 2 env C10D_JOB_ID=inner").args([C10D, "doctor"])),
        &["ranks: 2"],
    );
}
