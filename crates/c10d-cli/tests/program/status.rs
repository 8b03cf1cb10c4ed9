//! `c10d status`, the warning of a hang, and the records of a job that is cancelled.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use c10d::{ProcessGroup, ReduceOp};
use c10d_core::log::record::FlightRecord;
use c10d_testkit::{Authority, Job, Outcome, Rank};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::*;

const RANKS: usize = 4;

/// Four ranks on two hosts, and on the first a process that is no rank.
fn watched_job() -> Job {
    Job::new(RANKS + 1)
        .on_hosts(&[0, 0, 1, 1, 0])
        .env("WORLD_SIZE", RANKS)
        .env("MASTER_ADDR", Job::address(0))
        .env("MASTER_PORT", 29500)
}

/// Runs `work` on the ranks, and `watch` beside them once they have started.
fn watch(
    job: &Job,
    work: impl FnOnce(&Rank, &ProcessGroup),
    watch: impl FnOnce(&Rank),
    check: impl FnOnce(&Outcome),
) {
    let body = |rank: Rank| {
        let pg = (rank.rank < RANKS).then(|| c10d::init().unwrap());
        rank.meet("started", 0..=RANKS);
        match &pg {
            Some(pg) => work(&rank, pg),
            None => watch(&rank),
        }
        rank.meet("ended", 0..=RANKS);
    };
    job.run_and_check(body, check);
}

fn pid(watcher: &Rank, rank: usize) -> i32 {
    watcher.fetch(&format!("pid-{rank}"))
}

fn status(watcher: &Rank, flags: &str) -> Command {
    c10d(&format!("status {} {flags}", pid(watcher, 0)))
}

fn parse(line: &str) -> Value {
    serde_json::from_str(line).unwrap()
}

/// The first status that says `text`.
#[track_caller]
fn await_status(command: &mut Command, text: &str) -> String {
    let started = Instant::now();
    loop {
        let (_, out, err) = run(command);
        if out.contains(text) {
            return out;
        }
        assert!(started.elapsed() < Duration::from_secs(30), "expected {text:?} in:\n{out}{err}");
        thread::sleep(Duration::from_millis(100));
    }
}

fn warnings(outcome: &Outcome) -> Vec<String> {
    let all = String::from_iter((0..RANKS).map(|rank| outcome.output(rank)));
    all.lines().filter(|line| line.starts_with("c10d: ")).map(String::from).collect()
}

fn await_warning(watcher: &Rank) {
    let has_warned = |rank| read(watcher.directory(), &format!("output-{rank}")).contains("c10d: ");
    eventually("a rank warns", || (0..RANKS).any(has_warned));
}

#[test]
fn a_hang_is_found_from_outside_and_warned_of_once() {
    let work = |rank: &Rank, pg: &ProcessGroup| {
        let _step = c10d::label("step", "7\x1b[2J\u{9b}");
        let pair = pg.split(Some(pg.rank() as u32 / 2), 0).unwrap().unwrap();
        match pg.rank() {
            // So the warning comes from rank 2, which waits in another group.
            0 => thread::sleep(Duration::from_millis(250)),
            // It comes to rank 0's call only after the warning.
            1 => assert!(rank.fetch::<bool>("warned")),
            3 => assert!(rank.fetch::<bool>("found")),
            _ => {}
        }
        if pg.rank() >= 2 {
            pair.barrier().unwrap();
        }
        assert_eq!(pg.all_reduce_value(1u8, ReduceOp::Sum).unwrap(), 4);
    };
    let look = |watcher: &Rank| {
        await_warning(watcher);
        watcher.post("warned", true);
        let sentence = format!("ranks 0-2 wait for rank 3 (pid {} on ", pid(watcher, 3));
        let out = await_status(&mut status(watcher, ""), &sentence);
        assert_has(
            &out,
            &[
                "which has been in no call for",
                "  ranks 0, 1: for ",
                "all_reduce(1 x u8, Sum) step=7\\u001b[2J\\u009b\n",
                "  rank 2: for ",
            ],
        );
        assert_has(
            &succeed(&mut c10d("status")),
            &[&format!("{}      4  ranks 0, 1", pid(watcher, 0))],
        );

        let records = watcher.directory().join("records");
        let line = succeed(status(watcher, "--json --collect").arg(&records));
        let trace = succeed(c10d("trace").arg(&records));
        assert_has(&trace, &["records from 4 of 4 ranks", "missing from call 1: rank 3"]);
        assert!(![out, trace, line.clone()].concat().contains(['\x1b', '\u{9b}']));
        let json = parse(&line);
        assert_eq!(json["holdup"]["waited_for"], json!([3]));
        assert_eq!(json["ranks"][1]["groups"][0]["open"][0]["labels"]["step"], "7\x1b[2J\u{9b}");
        // Long enough for rank 1 to warn again, if it would.
        thread::sleep(Duration::from_secs(1));
        watcher.post("found", true);
    };
    watch(&watched_job().env("C10D_WARN_AFTER", "1"), work, look, |outcome| {
        let [warning] = &warnings(outcome)[..] else { panic!("{outcome}") };
        assert_has(
            warning,
            &[
                "has waited",
                "ranks 0, 2 wait for ranks 1, 3, which are running",
                "see `c10d status ",
            ],
        );
    });
}

/// Takes steps of `millis` until the watcher has had enough.
fn take_steps(rank: &Rank, pg: &ProcessGroup, millis: u64) {
    loop {
        thread::sleep(Duration::from_millis(millis));
        let is_over = rank.directory().join("enough").exists();
        if pg.all_reduce_value(u8::from(is_over), ReduceOp::Max).unwrap() == 1 {
            return;
        }
    }
}

#[test]
fn ranks_that_are_stopped_or_cut_off_are_named_and_the_job_goes_on() {
    let look = |watcher: &Rank| {
        let signal = |rank, signal| kill(Pid::from_raw(pid(watcher, rank)), signal).unwrap();
        // The rank that is asked for is itself stopped, and is the one that would warn first.
        signal(0, Signal::SIGSTOP);
        let sentence =
            format!("ranks 1-3 wait for rank 0 (pid {}), which is stopped", pid(watcher, 0));
        await_status(&mut status(watcher, ""), &sentence);
        await_warning(watcher);
        signal(3, Signal::SIGSTOP);
        signal(0, Signal::SIGCONT);
        await_status(&mut status(watcher, ""), "ranks 0-2 wait for rank 3, which does not answer");
        signal(3, Signal::SIGCONT);
        watcher.network().black_hole(0, 1);
        await_status(
            &mut status(watcher, ""),
            "ranks 0, 1 wait for ranks 2, 3, which do not answer",
        );
        let (_, _, err) =
            run(status(watcher, "--collect").arg(watcher.directory().join("records")));
        assert_has(&err, &["saved 2 of 4 flight records", "none came from ranks 2, 3"]);
        watcher.network().heal();
        watcher.post("enough", true);
    };
    watch(
        &watched_job().env("C10D_WARN_AFTER", "1"),
        |rank, pg| take_steps(rank, pg, 5),
        look,
        |outcome| {
            let names_it =
                |line: &String| line.contains("ranks 1-3 wait for rank 0, which does not answer");
            assert_eq!(warnings(outcome).into_iter().filter(names_it).count(), 1, "{outcome}");
        },
    );
}

#[test]
fn a_rank_that_is_a_fifth_slower_is_named_and_in_an_even_job_nobody_is() {
    for slow in [Some(2), None] {
        let work = |rank: &Rank, pg: &ProcessGroup| {
            take_steps(rank, pg, if Some(pg.rank()) == slow { 120 } else { 100 })
        };
        let look = |watcher: &Rank| {
            await_status(&mut status(watcher, ""), "call 3");
            let calls = || {
                parse(&succeed(&mut status(watcher, "--json")))["ranks"][0]["groups"][0]["calls"]
                    .as_u64()
            };
            while calls() < Some(40) {
                thread::sleep(Duration::from_secs(1));
            }
            let records = watcher.directory().join("records");
            let json = parse(&succeed(status(watcher, "--json --collect").arg(&records)));
            let texts = [succeed(&mut status(watcher, "")), succeed(c10d("trace").arg(&records))];
            watcher.post("enough", true);
            assert!(json["ranks"].as_array().unwrap().iter().all(|rank| rank["pace"].is_object()));
            if slow.is_some() {
                assert_eq!(json["stragglers"]["ranks"], json!([2]), "{json}");
                assert!(
                    (0.1..0.25).contains(&json["stragglers"]["share"].as_f64().unwrap()),
                    "{json}"
                );
                texts.iter().for_each(|text| {
                    assert_has(text, &["rank 2 is a straggler: the others spend"])
                });
            } else {
                assert!(
                    json["stragglers"].is_null() && !texts.concat().contains("straggler"),
                    "{json}"
                );
            }
        };
        watch(&watched_job(), work, look, |outcome| assert_eq!(warnings(outcome), [""; 0]));
    }
}

#[test]
fn an_idle_receive_is_no_hang_but_one_from_a_rank_that_is_due_is() {
    let work = |rank: &Rank, pg: &ProcessGroup| match pg.rank() {
        0 => {
            let standing = pg.irecv([0u8], 3, 1);
            pg.recv_any(&mut [0u8], 0).unwrap();
            standing.wait().unwrap();
        }
        1 => drop(pg.with_timeout(Duration::MAX).recv_object::<u8>(3, 0).unwrap()),
        2 => {
            thread::sleep(Duration::from_millis(1500));
            pg.recv(&mut [0u8], 3, 0).unwrap();
        }
        _ => {
            assert!(rank.fetch::<bool>("warned"));
            [(0, 0), (0, 1), (2, 0)]
                .into_iter()
                .for_each(|(to, tag)| pg.send(&[1u8], to, tag).unwrap());
            pg.send_object(&1u8, 1, 0).unwrap();
        }
    };
    let look = |watcher: &Rank| {
        await_warning(watcher);
        watcher.post("warned", true);
    };
    watch(&watched_job().env("C10D_WARN_AFTER", "300ms"), work, look, |outcome| {
        let [warning] = &warnings(outcome)[..] else { panic!("{outcome}") };
        assert_has(warning, &["group world, recv has waited", ": rank 2 waits for rank 3 (pid"]);
    });
}

#[test]
fn a_visitor_needs_the_jobs_secret_and_certificate() {
    let job = watched_job().env("C10D_SECRET", "right");
    let look = |watcher: &Rank| {
        let refused = |command: &mut Command, reason| {
            let (code, out, err) = run(command);
            assert_eq!((code, &*out), (1, ""), "{err}");
            assert_has(&err, &[reason]);
        };
        refused(status(watcher, "").env_remove("C10D_SECRET"), "set C10D_SECRET");
        refused(status(watcher, "").env("C10D_SECRET", "wrong"), "the same C10D_SECRET");
        let elsewhere = format!("--net {C10D} status {}", pid(watcher, 0));
        refused(&mut command("unshare", &elsewhere), "another network namespace");
        refused(&mut c10d(&format!("status {}", std::process::id())), "is a rank of this user's");
        if cfg!(feature = "tls") {
            let mut bare = status(watcher, "");
            refused(
                bare.env_remove("C10D_TLS_CA")
                    .env_remove("C10D_TLS_CERT")
                    .env_remove("C10D_TLS_KEY"),
                "it uses TLS",
            );
            let foreign = Authority::new(watcher.directory(), "foreign", 1).issue("visitor", 1);
            refused(status(watcher, "").envs(foreign.clone()), "certificate");
            // This one trusts the job, which does not trust it.
            let (_, other) = foreign.iter().find(|(name, _)| name == "C10D_TLS_CA").unwrap();
            let authorities = [&std::env::var("C10D_TLS_CA").unwrap(), other];
            let both = watcher.directory().join("both.pem");
            fs::write(&both, authorities.map(|path| fs::read(path).unwrap()).concat()).unwrap();
            refused(status(watcher, "").envs(foreign).env("C10D_TLS_CA", both), "certificate");
        }
        assert_has(&succeed(&mut status(watcher, "")), &["group world (ranks 0-3)"]);
        watcher.post("enough", true);
    };
    let job = if cfg!(feature = "tls") { job.with_tls() } else { job };
    watch(&job, |rank, pg| take_steps(rank, pg, 5), look, |_| {});
}

const ENDLESS: &str = r#"echo $$ > pid-of-$RANK; exec "$0" bench all_reduce -b 1M -e 1M --iters 100000000 > /dev/null"#;

fn records(directory: &Path) -> Vec<FlightRecord> {
    let read = |entry: std::io::Result<fs::DirEntry>| {
        FlightRecord::parse(&fs::read(entry.unwrap().path()).unwrap()).unwrap()
    };
    fs::read_dir(directory).unwrap().map(read).collect()
}

#[test]
fn a_job_that_is_cancelled_on_one_host_leaves_every_record_as_it_was() {
    let body = |host: Rank| {
        let flags =
            format!("-n 2 --nnodes 2 --node-rank {} --master-addr {}", host.rank, Job::address(0));
        let mut launcher = launch(
            &flags,
            &format!("export C10D_TRACE_DIR=records; {ENDLESS}"),
            host.directory(),
            &format!("errors-{}", host.rank),
        );
        if host.rank == 0 {
            let mut status = c10d(&format!("status {}", launcher.id()));
            await_status(&mut status, "all_reduce(262144 x f32");
            let stopped = read(host.directory(), "pid-of-1").trim().parse().unwrap();
            kill(Pid::from_raw(stopped), Signal::SIGSTOP).unwrap();
            await_status(&mut status, "ranks 0, 2, 3 wait for rank 1");
            signal(&launcher, Signal::SIGTERM);
        }
        assert_ne!(launcher.wait().unwrap().code(), Some(0));
    };
    Job::new(2).on_hosts(&[0, 1]).run_and_check(body, |outcome| {
        let directory = outcome.directory().join("records");
        let records = records(&directory);
        assert_eq!(records.len(), 4);
        assert!(records.iter().flat_map(|it| &it.groups).all(|group| group.failure.is_none()));
        assert_has(&succeed(c10d("trace").arg(directory)), &["did not complete call"]);
    });
}

#[test]
fn a_job_of_one_is_watched_through_its_launcher_until_that_is_killed() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let mut launcher =
        launch("-n 1", &format!("export C10D_TRACE_DIR=records; {ENDLESS}"), path, "errors");
    await_status(&mut c10d(&format!("status {}", launcher.id())), "group world (rank 0)");
    let mut watcher = c10d(&format!("status {} --watch --json", launcher.id()));
    let mut watcher = watcher
        .stdout(fs::File::create(path.join("lines")).unwrap())
        .stdin(Stdio::null())
        .spawn()
        .unwrap();
    eventually("it has looked twice", || read(path, "lines").matches('\n').count() >= 2);
    signal(&launcher, Signal::SIGKILL);
    assert_eq!((exit_code(&mut launcher), exit_code(&mut watcher)), (None, Some(0)));
    assert_eq!(parse(read(path, "lines").lines().next().unwrap())["ranks"][0]["state"], "running");
    eventually("the record is there", || {
        run(c10d("trace").arg(path.join("records"))).1.contains("1 of 1 ranks")
    });
}
