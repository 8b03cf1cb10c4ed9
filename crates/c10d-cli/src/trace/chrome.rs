//! The Chrome trace-event format: a process for each rank, and a track for each of its threads.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Job;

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
        let mut tracks = BTreeMap::<&str, Vec<(usize, u64)>>::new();
        for call in &record.calls {
            let end = call.end_ns.unwrap_or(record.written_ns).max(call.start_ns);
            let own = tracks.entry(&call.thread).or_default();
            let index = own.iter().position(|&(_, busy_until)| busy_until <= call.start_ns).unwrap_or_else(|| {
                own.push((events.len(), 0));
                events.push(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": events.len(), "args": { "name": call.thread } }));
                own.len() - 1
            });
            own[index].1 = end;
            events.push(json!({
                "ph": "X",
                "name": call.op,
                "cat": call.group,
                "pid": pid,
                "tid": own[index].0,
                "ts": micros(call.start_ns - origin),
                "dur": micros(end - call.start_ns),
                "args": call,
            }));
        }
    }
    json!({ "traceEvents": events, "displayTimeUnit": "ms" })
}
