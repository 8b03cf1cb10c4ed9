//! The `c10d` program, run as a user would.

#![cfg(feature = "gloo")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

const C10D: &str = env!("CARGO_BIN_EXE_c10d");

fn c10d(words: &str) -> Command {
    let mut command = Command::new(C10D);
    command.args(words.split_whitespace());
    command
}

/// The exit code, standard output and standard error.
fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "expected {part:?} in:\n{text}"));
}

#[test]
fn bench_checks_every_collective_on_both_transports() {
    let collectives = [
        "all_reduce",
        "broadcast",
        "reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "gather",
        "scatter",
        "send_recv",
    ];
    let variants =
        ["-d float", "-d bf16 -o avg", "-d int8 -o prod", "-d half -o max -r 2", "-d u64 -o avg"];
    for (index, (collective, transport)) in collectives
        .iter()
        .flat_map(|collective| [(collective, "auto"), (collective, "tcp")])
        .enumerate()
    {
        let words = format!(
            "bench {collective} -n 3 -b 24 -e 96K -f 64 --iters 2 --json {}",
            variants[index % 5]
        );
        let (code, out, err) = run(c10d(&words).env("C10D_TRANSPORT", transport));
        assert_eq!(code, 0, "{words}: {err}");
        let report: Value = serde_json::from_str(&out).unwrap();
        let rows = report["results"].as_array().unwrap();
        assert_eq!(rows.iter().map(|row| &row["size"]).collect::<Vec<_>>(), [24, 1536, 98_304]);
        let timings: Vec<_> = rows
            .iter()
            .flat_map(|row| [&row["out_of_place"], &row["in_place"]])
            .filter(|timing| !timing.is_null())
            .collect();
        assert!(
            timings.len() >= 3
                && timings
                    .iter()
                    .all(|timing| timing["wrong"] == 0 && timing["busbw"].as_f64() > Some(0.0)),
            "{out}"
        );
    }
}

#[test]
fn bench_joins_the_launcher_it_runs_under() {
    let (code, out, _) = run(c10d("run -n 2 --")
        .arg(C10D)
        .args("bench all_reduce -b 1K -e 1K --iters 1".split(' ')));
    assert_eq!((code, out.lines().filter(|line| !line.starts_with('#')).count()), (0, 1));
    assert_has(&out, &["ranks: 2", "#wrong", "1024          256     float    sum"]);
}

#[test]
fn bad_input_gets_a_clear_error() {
    let cases = [
        ("bench all_reduce -b 1X", "64K"),
        ("bench all_reduce -b 2M -e 1M", "above the largest"),
        ("bench all_reduce -f 1", "2.."),
        ("bench broadcast -r 1", "less than 1"),
        ("run -n 0 true", "from 1 to 65536"),
        ("run -n 2 /no/such/program", "cannot start /no/such/program"),
        ("trace /no/such/directory", "cannot read /no/such/directory"),
    ];
    for (words, message) in cases {
        let (code, _, err) = run(&mut c10d(words));
        assert_ne!(code, 0, "{words}");
        assert_has(&err, &[message]);
    }
}

#[test]
fn run_names_the_first_failure_and_stops_the_rest() {
    let script = r#"echo "$RANK/$WORLD_SIZE/$LOCAL_RANK $1"; [ $RANK = 1 ] && exit 7; sleep 600"#;
    let (code, out, err) = run(c10d("run -n 3 sh -c").args([script, "sh", "-n"]));
    assert_eq!(code, 7);
    assert_has(&out, &["0/3/0 -n", "1/3/1 -n", "2/3/2 -n"]);
    assert_eq!(err.trim(), "c10d: rank 1 failed (exit status: 7)");
}

#[test]
fn run_forwards_a_signal() {
    let script = "trap 'echo stopped; exit' TERM; echo ready; while :; do sleep 0.05; done";
    let mut launcher = c10d("run -n 2 sh -c")
        .arg(script)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.by_ref().take(2).collect::<Vec<_>>(), ["ready"; 2]);
    kill(Pid::from_raw(launcher.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(lines.collect::<Vec<_>>(), ["stopped"; 2]);
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
}

#[test]
fn trace_says_where_the_ranks_diverged_and_skips_other_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let script = r#"exec "$0" bench all_reduce -e 8 --iters 1 -d $([ $RANK = 2 ] && echo int32 || echo float)"#;
    let (code, _, err) =
        run(c10d("run -n 4 sh -c").args([script, C10D]).env("C10D_TRACE_DIR", path));
    assert_ne!(code, 0);
    assert_has(&err, &["disagree on the dtype of call 2"]);

    let records: Vec<_> = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()).collect();
    let last =
        records.iter().find(|record| record.to_str().unwrap().ends_with("rank3.json")).unwrap();
    fs::write(last, &fs::read(last).unwrap()[..100]).unwrap();
    fs::write(path.join("notes.json"), "[1]").unwrap();
    fs::write(path.join("future.json"), r#"{"format": "c10d-flight-record", "version": 99}"#)
        .unwrap();

    let (code, out, err) = run(c10d("trace").arg(path).arg("--chrome").arg(path.join("timeline")));
    assert_eq!(code, 0);
    assert_has(
        &out,
        &["no record from rank 3", "diverged at call 2:", "    rank 2: all_reduce(2 x i32, Sum)\n"],
    );
    assert_has(
        &err,
        &[
            "rank3.json: it is truncated",
            "notes.json: it is not a c10d flight record",
            "future.json: it has format version 99",
        ],
    );
    let timeline: Value =
        serde_json::from_slice(&fs::read(path.join("timeline")).unwrap()).unwrap();
    let slices = timeline["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "X" && event["name"] == "barrier");
    assert_eq!(slices.map(|slice| &slice["pid"]).collect::<Vec<_>>(), [1, 2, 3]);

    let kept = records.iter().find(|record| *record != last).unwrap();
    assert_has(&run(c10d("trace").arg(path).arg("--chrome").arg(kept)).2, &["is a flight record"]);
}

/// These files were written by this program, and must open in every later release.
#[test]
fn trace_reads_format_version_1() {
    let (code, out, err) =
        run(c10d("trace").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/records/v1")));
    assert_eq!((code, &*err), (0, ""));
    assert_eq!(out, include_str!("records/v1.txt"));
}
