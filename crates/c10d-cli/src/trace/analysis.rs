//! Lining up the ranks of a job. All ranks here are ranks of the job, not of a sub-group.

use std::collections::{BTreeMap, BTreeSet};

use c10d_core::log::pace::{Pace, Stragglers};
use c10d_core::log::record::{CAPACITY, CallRecord, CallState, FlightRecord, GroupRecord};
use c10d_core::ranks::in_full as ranks;

use super::Job;

fn tally(texts: impl Iterator<Item = (usize, String)>) -> Vec<String> {
    let line = |(who, text): (Vec<usize>, String)| format!("    {}: {text}", ranks(&who));
    crate::tally::tally(texts).into_iter().map(line).collect()
}

pub(super) fn report(job: &Job) -> Vec<String> {
    let Some(first) = job.values().next() else { return Vec::new() };
    let mut lines = vec![format!(
        "job {}: records from {} of {} ranks",
        first.job,
        job.len(),
        first.world_size
    )];
    let absent: Vec<usize> = (0..first.world_size).filter(|rank| !job.contains_key(rank)).collect();
    if !absent.is_empty() {
        lines.push(format!(
            "  no record from {}: dead, stopped, or its file is on another host",
            ranks(&absent)
        ));
    }
    let paces = job.iter().filter_map(|(&rank, record)| Some((rank, Pace::of(&record.calls)?)));
    lines.extend(Stragglers::among(paces).map(|stragglers| format!("  {stragglers}")));
    let groups: BTreeMap<_, _> = job
        .values()
        .flat_map(|record| &record.groups)
        .map(|group| ((group.name != "world", &group.name), group))
        .collect();
    for group in groups.into_values() {
        lines.extend(report_group(job, group));
    }
    lines
}

fn report_group(job: &Job, group: &GroupRecord) -> Vec<String> {
    let records: BTreeMap<usize, &FlightRecord> =
        group.members.iter().filter_map(|rank| Some((*rank, job.get(rank)?))).collect();
    let calls = |rank: usize| records[&rank].calls.iter().filter(|call| call.group == group.name);
    let mut by_seq = BTreeMap::<u64, BTreeMap<usize, &CallRecord>>::new();
    for &rank in records.keys() {
        for call in calls(rank) {
            if let Some(seq) = call.seq {
                by_seq.entry(seq).or_default().insert(rank, call);
            }
        }
    }

    let mut lines = vec![format!("group {} ({})", group.name, ranks(&group.members))];
    let failures: BTreeSet<_> = records
        .values()
        .flat_map(|record| &record.groups)
        .filter(|known| known.name == group.name)
        .filter_map(|known| known.failure.as_ref())
        .collect();
    for failure in failures {
        lines.push(format!("  failed: {failure}"));
    }

    let differs = |made: &BTreeMap<usize, &CallRecord>| {
        made.values().map(|call| call.describe()).collect::<BTreeSet<_>>().len() > 1
    };
    if let Some((seq, made)) = by_seq.iter().find(|(_, made)| differs(made)) {
        lines.push(format!("  diverged at call {seq}:"));
        let texts = made.iter().map(|(&rank, call)| (rank, call.describe_with_labels()));
        lines.extend(tally(texts));
    } else if let Some(last) = by_seq.keys().next_back() {
        lines.push(format!("  the recorded calls agree, up to call {last}"));
    }

    let last_call = |rank: usize| calls(rank).rfind(|call| call.seq.is_some());
    let unfinished = by_seq
        .iter()
        .find(|(_, made)| made.values().any(|call| call.state != CallState::Completed));
    if let Some((&seq, _)) = unfinished {
        let missing: Vec<usize> = records
            .keys()
            .copied()
            .filter(|&rank| match last_call(rank) {
                Some(call) => call.seq < Some(seq),
                // Messages, or other groups' calls, may have pushed the call out of a full record.
                None => records[&rank].calls.len() < CAPACITY,
            })
            .collect();
        if !missing.is_empty() {
            lines.push(format!("  missing from call {seq}: {}", ranks(&missing)));
        }
    }
    let state = |call: &CallRecord| match call.state {
        CallState::Completed => "completed",
        _ => "did not complete",
    };
    let progress = |call: &CallRecord| {
        format!("{} call {}, {}", state(call), call.seq.unwrap_or(0), call.describe_with_labels())
    };
    lines.push("  last collective:".into());
    let last_calls = records
        .keys()
        .map(|&rank| (rank, last_call(rank).map_or("none on record".into(), progress)));
    lines.extend(tally(last_calls));

    let pending = |rank: usize| {
        calls(rank)
            .filter(|call| call.seq.is_none() && call.state != CallState::Completed)
            .map(move |call| (rank, call.describe_with_labels()))
    };
    let pending = tally(records.keys().flat_map(|&rank| pending(rank).collect::<BTreeSet<_>>()));
    if !pending.is_empty() {
        lines.push("  unfinished messages:".into());
        lines.extend(pending);
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_whose_record_has_overflowed_is_not_called_missing() {
        let group = GroupRecord { name: "world".into(), members: vec![0, 1, 2], failure: None };
        let call = |seq| CallRecord { group: "world".into(), seq, ..CallRecord::default() };
        let calls = [vec![call(Some(1))], vec![call(None); CAPACITY], vec![call(None)]];
        let record =
            |(rank, calls)| (rank, FlightRecord { rank, calls, ..FlightRecord::default() });
        let lines = report_group(&calls.into_iter().enumerate().map(record).collect(), &group);
        assert!(lines.contains(&"  missing from call 1: rank 2".into()), "{lines:#?}");
    }
}
