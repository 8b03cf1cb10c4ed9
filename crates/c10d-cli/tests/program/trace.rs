//! `c10d trace`.

use std::fs;
use std::path::Path;

use c10d_core::log::record::FlightRecord;
use serde_json::Value;

use crate::support::*;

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
    assert_eq!(out, include_str!("../records/v1.txt"));
}

/// Release 0.1.0 wrote these files, and the report beside them. They must never be regenerated.
#[test]
fn the_records_of_the_first_release_open_whole() {
    let records = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/records/0.1.0");
    let (code, out, err) = run(c10d("trace").arg(&records));
    assert_eq!((code, &*err), (0, ""));
    assert_eq!(out, include_str!("../records/0.1.0.txt"));

    // The report shows only part of a record. No other field may be lost either.
    for entry in fs::read_dir(records).unwrap() {
        let bytes = fs::read(entry.unwrap().path()).unwrap();
        let read = serde_json::to_value(FlightRecord::parse(&bytes).unwrap()).unwrap();
        assert_eq!(read, serde_json::from_slice::<Value>(&bytes).unwrap());
    }
}
