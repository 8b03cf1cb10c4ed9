//! `c10d run` with `--on-failure shrink` and `replace`, and with a range of nodes.
//!
//! The ranks are this test's own binary, which then runs [`be_a_rank`]. Tests steer them through files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{self, Child};
use std::time::Duration;
use std::{env, thread};

use c10d::store::{TcpStoreOptions, TcpStoreServer};
use c10d_testkit::{Job, Rank};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

/// Set for the ranks, to their `min_world_size`.
const LEAST: &str = "HEALING_LEAST";

/// An elastic job that runs until there is a file `finish`. Each rank keeps a file with its process
/// id, named after its number, and rank 0 one with the members.
fn be_a_rank(least: usize) -> c10d::Result<()> {
    let is_set = |name: &str| Path::new(name).exists();
    if is_set(&format!("never-start-{}", env::var("RANK").unwrap())) {
        process::exit(5);
    } else if is_set("warm-up") && env::var("C10D_JOIN").is_err() {
        c10d::builder().elastic(())?.finish()?;
    }
    let mut job = c10d::builder().min_world_size(least).elastic(false)?;
    let number = job.group().job_ranks()[job.group().rank()];
    fs::write(format!("pid-{number}"), format!("{}\n", process::id())).unwrap();
    while !job.state() {
        let compute = |pg: &c10d::ProcessGroup, _: &bool| {
            if is_set(&format!("err-{number}")) {
                return Err(c10d::Error::invalid_argument("the loss is NaN"));
            } else if pg.rank() == 0 {
                fs::write("members", format!("{:?}", pg.job_ranks())).unwrap();
            }
            thread::sleep(Duration::from_millis(10));
            Ok(pg.all_gather_object(&is_set("finish"))?.contains(&true))
        };
        job.step(compute, |is_done, finish| *is_done = finish)?;
    }
    let (_, pg) = job.finish()?;
    process::exit(if pg.rank() == 0 && is_set("disk-full") { 9 } else { 0 })
}

/// A test's directory, and the launchers that it starts there.
struct Stage {
    directory: PathBuf,
    test: String,
    /// The test's own process, which is on the last host.
    host: Rank,
}

/// Runs `body`, unless this process is one of the ranks that it starts.
fn on_hosts(hosts: usize, body: impl FnOnce(&Stage)) {
    if let Ok(least) = env::var(LEAST) {
        eprintln!("{}", be_a_rank(least.parse().unwrap()).unwrap_err());
        process::exit(1);
    }
    let test = thread::current().name().unwrap().to_owned();
    let director = hosts - 1;
    Job::new(hosts).on_hosts(&Vec::from_iter(0..hosts)).run(|host| {
        if host.rank == director {
            body(&Stage { directory: host.directory().join("job"), test, host: host.clone() });
            host.post("over", true);
        }
        host.fetch::<bool>("over");
    });
}

struct Launcher {
    process: Child,
    errors: PathBuf,
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        if thread::panicking() {
            eprintln!("A launcher said:\n{}", fs::read_to_string(&self.errors).unwrap());
        }
    }
}

impl Launcher {
    #[track_caller]
    fn says(&self, text: &str) {
        eventually(&format!("it says {text:?}"), || {
            fs::read_to_string(&self.errors).unwrap().contains(text)
        });
    }

    #[track_caller]
    fn ends(mut self, code: i32, says: &[&str]) {
        let actual = exit_code(&mut self.process);
        let errors = fs::read_to_string(&self.errors).unwrap();
        assert_eq!(actual, Some(code), "{errors}");
        assert_has(&errors, says);
    }

    /// Kills both of its processes, as a crash of its host would.
    fn crash(self) {
        let pid = self.process.id();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        signal(&self.process, Signal::SIGSTOP);
        kill(Pid::from_raw(children.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    }
}

impl Stage {
    fn start(
        &self,
        host: usize,
        flags: &str,
        program: &[&str],
        variables: &[(&str, &str)],
    ) -> Launcher {
        fs::create_dir_all(&self.directory).unwrap();
        let errors = tempfile::NamedTempFile::new_in(&self.directory).unwrap().keep().unwrap().1;
        let holder: u32 = self.host.fetch(&format!("pid-{host}"));
        let mut launcher = command("nsenter", &format!("-n --target={holder} {C10D} run {flags}"));
        launcher.args(program).envs(variables.iter().copied()).current_dir(&self.directory);
        let process = launcher.stderr(File::create(&errors).unwrap()).spawn().unwrap();
        Launcher { process, errors }
    }

    /// A launcher of [`be_a_rank`].
    fn launch(&self, host: usize, flags: &str, least: usize) -> Launcher {
        let program = env::current_exe().unwrap().display().to_string();
        let words = [&*program, &self.test, "--exact", "--nocapture", "--quiet"];
        self.start(host, flags, &words, &[(LEAST, &least.to_string()), ("C10D_TIMEOUT", "3s")])
    }

    /// A launcher of ranks that note their size, and wait for a file `finish` or `fail`.
    fn launch_script(&self, host: usize, flags: &str) -> Launcher {
        let script = r#""$0" doctor > /dev/null; echo $TORCHELASTIC_RESTART_COUNT $RANK/$WORLD_SIZE >> started
            until [ -e finish ]; do [ -e fail ] && exit 7; sleep 0.02; done"#;
        self.start(host, flags, &["sh", "-c", script, C10D], &[])
    }

    fn set(&self, name: &str) {
        fs::create_dir_all(&self.directory).unwrap();
        fs::write(self.directory.join(name), "").unwrap();
    }

    #[track_caller]
    fn await_members(&self, members: &[usize]) {
        let expected = format!("{members:?}");
        eventually(&format!("the members are {expected}"), || {
            read(&self.directory, "members") == expected
        });
    }

    #[track_caller]
    fn await_attempt(&self, attempt: usize, size: usize) {
        let has =
            |rank| read(&self.directory, "started").contains(&format!("{attempt} {rank}/{size}\n"));
        eventually(&format!("attempt {attempt} has {size} ranks"), || (0..size).all(has));
    }

    fn signal(&self, number: usize, signal: Signal) {
        let pid = || read(&self.directory, &format!("pid-{number}"));
        eventually("the rank has started", || pid().ends_with('\n'));
        kill(Pid::from_raw(pid().trim().parse().unwrap()), signal).unwrap();
    }
}

fn endpoint(host: usize) -> String {
    format!("--rdzv-id job --last-call 1s --rdzv-endpoint {}", Job::address(host))
}

#[test]
fn replace_starts_only_the_lost_rank_again_until_no_restart_is_left() {
    on_hosts(1, |stage| {
        let launcher = stage.launch(0, "-n 3 --on-failure replace --max-restarts 2", 1);
        stage.await_members(&[0, 1, 2]);
        stage.signal(0, Signal::SIGKILL);
        stage.await_members(&[1, 2, 3]);
        stage.signal(2, Signal::SIGSTOP);
        stage.await_members(&[1, 3, 4]);
        stage.signal(3, Signal::SIGKILL);
        stage.await_members(&[1, 4]);
        stage.set("finish");
        let says = [
            "rank 0 was killed by SIGKILL; starting it again, as restart 1 of 2",
            "the job has gone on without rank 2, so it is killed",
            "rank 0 was killed by SIGKILL, and no restart is left",
            "the job succeeded",
        ];
        launcher.ends(0, &says);
    });
}

#[test]
fn replace_without_restarts_says_why_it_replaces_nobody() {
    on_hosts(1, |stage| {
        let launcher = stage.launch(0, "-n 3 --on-failure replace", 1);
        stage.await_members(&[0, 1, 2]);
        stage.signal(1, Signal::SIGKILL);
        stage.await_members(&[0, 2]);
        stage.set("finish");
        launcher.ends(0, &["is not replaced, since --max-restarts is 0", "the job succeeded"]);
    });
}

#[test]
fn a_member_that_fails_at_the_end_fails_the_job_whoever_ends_last() {
    on_hosts(1, |stage| {
        let launcher = stage.launch(0, "-n 3 --on-failure shrink", 1);
        stage.await_members(&[0, 1, 2]);
        stage.signal(0, Signal::SIGKILL);
        stage.await_members(&[1, 2]);
        stage.set("disk-full");
        stage.set("finish");
        launcher.ends(9, &["the job failed: rank 1 exited with code 9"]);
    });
}

#[test]
fn an_error_of_the_program_fails_the_job_although_restarts_are_left() {
    on_hosts(1, |stage| {
        let launcher = stage.launch(0, "-n 3 --on-failure replace --max-restarts 9", 1);
        stage.await_members(&[0, 1, 2]);
        stage.set("err-1");
        launcher.ends(1, &["the job failed", "the loss is NaN"]);
    });
}

#[test]
fn a_job_that_cannot_start_or_has_only_stopped_ranks_left_is_ended() {
    on_hosts(1, |stage| {
        let launcher = stage.launch(0, "-n 2 --on-failure shrink", 1);
        stage.await_members(&[0, 1]);
        stage.signal(0, Signal::SIGSTOP);
        stage.signal(1, Signal::SIGKILL);

        stage.set("never-start-1");
        let program = env::current_exe().unwrap().display().to_string();
        let words = [&*program, &stage.test, "--exact"];
        let other = stage.start(0, "-n 2 --on-failure shrink", &words, &[(LEAST, "1")]);
        other.ends(5, &["the job failed: rank 1 exited with code 5"]);
        launcher.ends(137, &["the job failed: rank 1 was killed by SIGKILL"]);
    });
}

#[test]
fn the_job_outlives_node_0_and_a_new_node_joins_through_a_survivor() {
    on_hosts(4, |stage| {
        let flags =
            |host| format!("--nnodes 3 --on-failure replace --max-restarts 1 {}", endpoint(host));
        let [first, second, third] = [0, 1, 2].map(|host| stage.launch(host, &flags(0), 1));
        stage.await_members(&[0, 1, 2]);
        first.crash();
        stage.await_members(&[1, 2]);
        second.says("node 0 (");
        third.says("is lost: the launcher of node 0");

        // This leaves its node with no member, so the replacement has to knock on another.
        stage.signal(1, Signal::SIGKILL);
        stage.await_members(&[2, 3]);
        let fourth = stage.launch(3, &flags(1), 1);
        stage.await_members(&[2, 3, 4]);
        stage.set("finish");
        fourth.ends(0, &["joins the running job as node 3"]);
        second.ends(0, &["node 3 (", ") joins the job"]);
        third.ends(0, &[]);
    });
}

#[test]
fn node_0_that_is_started_again_joins_the_job_and_starts_no_second() {
    for nodes in ["2", "1:2"] {
        on_hosts(2, |stage| {
            let flags = format!("--nnodes {nodes} --on-failure replace {}", endpoint(0));
            let [first, second] = [0, 1].map(|host| stage.launch(host, &flags, 1));
            stage.await_members(&[0, 1]);
            first.crash();
            stage.await_members(&[1]);
            let again = stage.launch(0, &flags, 1);
            stage.await_members(&[1, 2]);
            stage.set("finish");
            again.ends(0, &["joins the running job"]);
            second.ends(0, &[]);
        });
    }
}

#[test]
fn the_launcher_follows_the_latest_of_several_jobs_in_its_ranks() {
    on_hosts(1, |stage| {
        stage.set("warm-up");
        let launcher = stage.launch(0, "-n 2 --on-failure replace --max-restarts 1", 1);
        stage.await_members(&[0, 1]);
        stage.signal(1, Signal::SIGKILL);
        stage.await_members(&[0, 2]);
        stage.set("finish");
        launcher.ends(0, &[]);
    });
}

#[test]
fn all_nodes_give_the_code_of_a_member_on_any_of_them() {
    on_hosts(2, |stage| {
        let flags = format!("--nnodes 2 --on-failure shrink {}", endpoint(0));
        let [first, second] = [0, 1].map(|host| stage.launch(host, &flags, 1));
        stage.await_members(&[0, 1]);
        // Its launcher has no other rank that could tell it.
        stage.signal(0, Signal::SIGSTOP);
        first.says("the job has gone on without rank 0");
        stage.set("disk-full");
        stage.set("finish");
        for launcher in [first, second] {
            launcher.ends(9, &["the job failed: rank 1 on node 1"]);
        }
    });
}

#[test]
fn a_majority_finishes_although_node_0_has_fallen_silent() {
    on_hosts(3, |stage| {
        let flags = format!("--nnodes 3 --on-failure shrink {}", endpoint(0));
        let [first, second, third] = [0, 1, 2].map(|host| stage.launch(host, &flags, 2));
        stage.await_members(&[0, 1, 2]);
        stage.host.network().isolate(0, &[]);
        stage.await_members(&[1, 2]);
        stage.set("finish");
        second.ends(0, &["has been silent"]);
        third.ends(0, &[]);
        drop(first);
    });
}

#[test]
fn with_replace_nodes_come_and_go_and_nobody_restarts() {
    on_hosts(3, |stage| {
        let flags = format!("--nnodes 1:2 -n 2 --on-failure replace {}", endpoint(0));
        let first = stage.launch(0, &flags, 1);
        stage.await_members(&[0, 1]);
        let second = stage.launch(1, &flags, 1);
        stage.await_members(&[0, 1, 2, 3]);
        stage
            .launch(2, &format!("{flags} --max-restarts 1"), 1)
            .ends(1, &["but the job has --max-restarts 0"]);

        let spare = stage.launch(2, &flags, 1);
        thread::sleep(Duration::from_millis(500));
        stage.await_members(&[0, 1, 2, 3]);
        signal(&second.process, Signal::SIGTERM);
        second.ends(143, &[]);
        stage.await_members(&[0, 1, 4, 5]);
        stage.set("finish");
        first.ends(0, &["node 1 (", "is lost", "got SIGTERM", "node 2 ("]);
        spare.ends(0, &[]);
    });
}

#[test]
fn any_program_is_restarted_when_a_node_comes_or_goes() {
    on_hosts(3, |stage| {
        let flags = format!("--nnodes 1:2 {}", endpoint(0));
        let first = stage.launch_script(0, &flags);
        stage.await_attempt(0, 1);
        let second = stage.launch_script(1, &flags);
        stage.await_attempt(1, 2);
        signal(&second.process, Signal::SIGTERM);
        second.ends(143, &[]);
        stage.await_attempt(2, 1);
        let third = stage.launch_script(2, &flags);
        stage.await_attempt(3, 2);

        let spare = stage.launch_script(1, &flags);
        thread::sleep(Duration::from_secs(1));
        stage.set("finish");
        first.ends(0, &["a node joins; starting again, with 2 of 1:2 nodes", "a node is lost"]);
        third.ends(0, &[]);
        spare.ends(0, &["before there was room"]);
    });
}

#[test]
fn with_a_range_of_nodes_only_failures_use_up_the_restarts() {
    on_hosts(3, |stage| {
        let _store =
            TcpStoreServer::bind(([0; 4], 29400).into(), &TcpStoreOptions::default()).unwrap();
        let flags = format!("--nnodes 1:2 --max-restarts 1 --node-timeout 4s {}", endpoint(2));
        let first = stage.launch_script(0, &flags);
        stage.await_attempt(0, 1);
        let second = stage.launch_script(1, &flags);
        stage.await_attempt(1, 2);
        first.crash();
        stage.await_attempt(2, 1);
        stage.set("fail");
        second.ends(7, &["a node is lost", "restart 1 of 1; starting again", "no restart is left"]);

        // What that job has left in the store does not hold up the next.
        stage.set("finish");
        stage.launch_script(0, &flags).ends(0, &[]);
    });
}
