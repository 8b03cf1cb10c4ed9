//! The Chrome trace-event format: a process for each rank, and a track for each of its threads.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Job;

/// A row of the timeline, which the format calls a thread.
struct Track {
    tid: usize,
    busy_until_ns: u64,
}

pub(super) fn timeline(jobs: &[Job]) -> Value {
    let records = || jobs.iter().flat_map(Job::values);
    let origin =
        records().flat_map(|record| &record.calls).map(|call| call.start_ns).min().unwrap_or(0);
    let micros = |nanos: u64| nanos as f64 / 1e3;
    let mut events = Vec::new();
    for (pid, record) in (1..).zip(records()) {
        let name = format!("rank {} on {}", record.rank, record.host);
        events.push(
            json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } }),
        );
        // Slices on one track must nest, so calls that overlap go on further tracks of the thread.
        let mut tracks = BTreeMap::<&str, Vec<Track>>::new();
        for call in &record.calls {
            let end = call.end_ns.unwrap_or(record.written_ns).max(call.start_ns);
            let own = tracks.entry(&call.thread).or_default();
            let free = own.iter().position(|track| track.busy_until_ns <= call.start_ns);
            let index = free.unwrap_or_else(|| {
                let tid = events.len();
                events.push(json!({
                    "ph": "M",
                    "name": "thread_name",
                    "pid": pid,
                    "tid": tid,
                    "args": { "name": call.thread },
                }));
                own.push(Track { tid, busy_until_ns: 0 });
                own.len() - 1
            });
            own[index].busy_until_ns = end;
            events.push(json!({
                "ph": "X",
                "name": call.op,
                "cat": call.group,
                "pid": pid,
                "tid": own[index].tid,
                "ts": micros(call.start_ns - origin),
                "dur": micros(end - call.start_ns),
                "args": call,
            }));
        }
    }
    json!({ "traceEvents": events, "displayTimeUnit": "ms" })
}
