//! The flight record, and the caller's context.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use c10d::{Error, ReduceOp};
use serde_json::{Value, json};
use tracing_subscriber::registry::Registry;

use crate::support::*;

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn the_record_holds_the_last_2000_calls_with_their_context() {
    plain_job(1).run(|rank| {
        let pg = c10d::init().unwrap();
        let began = now_us() * 1000;
        assert!(matches!(pg.write_trace(None), Err(Error::Config { .. })));
        for step in 1..=2500 {
            let _step = c10d::label("step", step);
            pg.barrier().unwrap();
        }
        let _outer = c10d::label("phase", "train");
        let _inner = c10d::label("phase", "eval");
        pg.enqueue(|pg| pg.reduce(&mut [0f32; 3], ReduceOp::Max, 0)).wait().unwrap();
        let _unmatched = pg.irecv([0u8; 5], 0, 9);

        let directory = rank.directory().join("new/directory");
        let record = read(&pg.write_trace(Some(&directory)).unwrap());
        assert_eq!(record["format"], json!("c10d-flight-record"));
        assert_eq!(record["version"], json!(1));
        let calls = record["calls"].as_array().unwrap();
        let pick = |index: usize, keys: &[&str]| {
            Value::from_iter(keys.iter().map(|&key| calls[index][key].clone()))
        };
        assert_eq!(calls.len(), 2000);
        assert_eq!(pick(0, &["seq", "op", "labels"]), json!([503, "barrier", {"step": "503"}]));
        let keys =
            ["seq", "op", "dtype", "count", "reduce_op", "root", "state", "thread", "labels"];
        let labels = json!({"phase": "eval"});
        let expected =
            json!([2501, "reduce", "f32", 3, "Max", 0, "completed", "c10d-worker", labels]);
        assert_eq!(pick(1998, &keys), expected);
        let keys = ["op", "peer", "tag", "state", "end_ns"];
        assert_eq!(pick(1999, &keys), json!(["irecv", 0, 9, "started", null]));
        let times: Vec<u64> = calls[..1999]
            .iter()
            .flat_map(|call| {
                [&call["start_ns"], &call["end_ns"]].map(|time| time.as_u64().unwrap())
            })
            .collect();
        assert!(times.is_sorted() && times[0].abs_diff(began) < 10_000_000_000);
    });
}

#[test]
fn a_busy_group_pushes_neither_a_stuck_one_nor_an_open_receive_out_of_the_record() {
    plain_job(2).run(|rank| {
        let pg = c10d::init().unwrap();
        let [stuck, gone] = [(); 2].map(|()| pg.split(Some(0), 0).unwrap().unwrap());
        gone.barrier().unwrap();
        let gone_name = gone.name().to_owned();
        drop(gone);
        let receive = pg.irecv([0u8], pg.rank(), 7);
        let waiting = (pg.rank() == 0).then(|| stuck.enqueue(|pg| pg.broadcast(&mut [0u8; 3], 1)));
        let calls = || read(&pg.write_trace(Some(rank.directory())).unwrap())["calls"].clone();
        let open = || {
            let calls = calls();
            let open = calls.as_array().unwrap().iter().filter(|call| call["state"] == "started");
            open.map(|call| call["op"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
        };
        let has_gone = || calls().as_array().unwrap().iter().any(|call| call["group"] == gone_name);
        let expected = &["irecv", "broadcast"][..2 - pg.rank()];
        eventually("the broadcast has begun", || open() == expected);
        assert!(has_gone());

        for _ in 0..3000 {
            pg.barrier().unwrap();
            pg.send_recv(&[0u8], pg.rank(), &mut [0u8], pg.rank(), 0).unwrap();
        }
        assert_eq!(open(), expected);
        assert_eq!(calls().as_array().unwrap().len(), 2000 + expected.len());
        assert!(!has_gone());
        assert!(receive.cancel());
        assert_eq!(open(), expected[1..]);
        pg.barrier().unwrap();
        match waiting {
            Some(waiting) => waiting.wait().unwrap(),
            None => stuck.broadcast(&mut [0u8; 3], 1).unwrap(),
        }
    });
}

#[test]
fn every_living_rank_writes_its_record_on_failure_even_one_that_is_busy() {
    for &layout in LAYOUTS {
        job(3, layout).run(|rank| {
            let directory = rank.directory().join("traces");
            let pg = c10d::builder().trace_dir(&directory).init().unwrap();
            pg.barrier().unwrap();
            if pg.rank() != 2 {
                failure(|| pg.with_timeout(Duration::from_millis(500)).barrier());
            }
            let is_own = |entry: &fs::DirEntry| {
                entry.file_name().to_str().unwrap().ends_with(&format!("-rank{}.json", rank.rank))
            };
            let own = || fs::read_dir(&directory).ok()?.flatten().find(is_own);
            // A rank that got an error has its record on disk already.
            if pg.rank() == 2 {
                eventually("the record is written", || own().is_some());
            }
            let record = read(&own().unwrap().path());
            let calls = record["calls"].as_array().unwrap();
            assert_eq!(calls.len(), if pg.rank() == 2 { 1 } else { 2 });
            let cause = record["groups"][0]["failure"].as_str().unwrap();
            assert!(cause.contains("rank 2 last entered call 1"));
        });
    }
}

#[test]
fn context_follows_work_and_is_restored_after_a_panic() {
    plain_job(1).run(|_| {
        let pg = c10d::init().unwrap();
        let site = |pg: &c10d::ProcessGroup| pg.broadcast(&mut [0u8], 9).unwrap_err().to_string();
        let span = || tracing::Span::current().metadata().map(|metadata| metadata.name());

        let (message, name) = tracing::subscriber::with_default(Registry::default(), || {
            let _step = c10d::label("step", 42);
            let _span = tracing::info_span!("backward").entered();
            pg.enqueue(move |pg| Ok((site(pg), span()))).wait().unwrap()
        });
        assert!(
            message.starts_with("group world, broadcast [step=42]: ") && name == Some("backward"),
            "{message}"
        );

        let unwound = pg.enqueue(move |pg| {
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let _inner = c10d::label("layer", 7);
                panic!("{}", site(pg));
            }));
            Ok((site(pg), span()))
        });
        let (message, name) = unwound.wait().unwrap();
        assert!(message.starts_with("group world, broadcast: ") && name.is_none(), "{message}");

        let posted = {
            let _step = c10d::label("step", 43);
            pg.irecv([0u8], 0, 0)
        };
        pg.abort("enough");
        assert_says(posted.wait().unwrap_err().error(), "irecv [step=43]: ");
        // A thread takes its name when it first runs.
        for name in ["c10d-control", "c10d-progress", "c10d-worker"] {
            eventually(&format!("{name} runs"), || thread_names().contains(&name.into()));
        }
    });
}
