//! A job's status on one screen.

use std::collections::{BTreeMap, BTreeSet};

use c10d_control::inspection::{GroupReport, Reply, Report};
use c10d_core::log::record::CallRecord;
use c10d_core::ranks::brief;

use super::{LEAST_WAIT, Listing, Status};
use crate::tally::tally;

const GROUPS_SHOWN: usize = 5;
/// Of the lines under one heading, the rarest and the commonest.
const LINES_SHOWN: [usize; 2] = [4, 2];
const COMMAND_SHOWN: usize = 60;

pub(super) fn table(listings: &[Listing]) -> Vec<String> {
    if listings.is_empty() {
        return vec!["this user has no job on this host".into()];
    }
    let row = |[job, pid, size, here, command]: [&str; 5]| {
        format!("{job:12}  {pid:>7}  {size:>5}  {here:14}  {command}")
    };
    let rows = listings.iter().map(|it| {
        let command = String::from_iter(it.command.chars().take(COMMAND_SHOWN));
        row([
            &it.job[..12],
            &it.pids[0].to_string(),
            &it.world_size.to_string(),
            &brief(&it.local_ranks),
            &command,
        ])
    });
    std::iter::once(row(["JOB", "PID", "RANKS", "HERE", "COMMAND"])).chain(rows).collect()
}

pub(super) fn status(Status { listing, holdup, stragglers, ranks }: &Status) -> Vec<String> {
    let mut lines = vec![format!("job {}", listing.job)];
    lines.push(match holdup {
        Some(holdup) => holdup.sentence.clone(),
        None => format!("nobody has been waited for as long as {} s", LEAST_WAIT.as_secs()),
    });
    lines.extend(stragglers.iter().map(ToString::to_string));
    let place = |reply: &Reply| match reply {
        Reply::Running(report) => format!("on {}", report.host),
        Reply::Stopped { .. } => "stopped".into(),
        Reply::Silent => "no answer (stopped or cut off)".into(),
        Reply::Gone => "exited or died".into(),
    };
    let (mut absent, mut present) = (Vec::new(), Vec::new());
    for (rank, reply) in ranks.iter().enumerate() {
        if reply.report().is_some() { &mut present } else { &mut absent }
            .push((rank, place(reply)));
    }
    lines.extend(fold(absent.into_iter(), |_| String::new()));
    lines.extend(fold(present.into_iter(), |_| String::new()));

    let mut groups = BTreeMap::<&str, Vec<(usize, &Report, &GroupReport)>>::new();
    for (rank, report) in
        ranks.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.report()?)))
    {
        for group in &report.groups {
            groups.entry(&group.name).or_default().push((rank, report, group));
        }
    }
    // First the groups of those who are waited for, and of those first the ones where somebody waits.
    let awaited = BTreeSet::from_iter(holdup.iter().flat_map(|it| it.waited_for.iter().copied()));
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_cached_key(|members| {
        let (_, _, group) = members[0];
        let is_calm = members.iter().all(|(_, _, it)| it.waits.is_empty() && it.failure.is_none());
        (is_calm, !group.ranks(ranks.len()).any(|it| awaited.contains(&it)), group.name != "world")
    });
    for members in groups.iter().take(GROUPS_SHOWN) {
        lines.extend(group(members, ranks.len()));
    }
    if groups.len() > GROUPS_SHOWN {
        lines.push(format!("and {} more groups, which --json shows", groups.len() - GROUPS_SHOWN));
    }
    lines
}

fn group(members: &[(usize, &Report, &GroupReport)], size: usize) -> Vec<String> {
    let (_, _, first) = members[0];
    let mut all = Vec::from_iter(first.ranks(size));
    all.sort_unstable();
    let mut lines = vec![format!("group {} ({})", first.name, brief(&all))];
    let failure = members.iter().find_map(|(_, _, group)| group.failure.as_ref());
    lines.extend(failure.map(|failure| format!("  failed: {failure}")));

    let mut seconds = BTreeMap::<String, (f64, f64)>::new();
    let mut texts = Vec::new();
    for &(rank, report, group) in members {
        for (text, since) in activities(report, group) {
            if let Some(since) = since {
                let (least, most) = seconds.entry(text.clone()).or_insert((since, since));
                (*least, *most) = (least.min(since), most.max(since));
            }
            texts.push((rank, text));
        }
    }
    let length =
        |text: &str| match seconds.get(text).map(|it| [it.0, it.1].map(|it| format!("{it:.1}"))) {
            None => String::new(),
            Some([least, most]) if least == most => format!("for {least} s "),
            Some([least, most]) => format!("for {least} to {most} s "),
        };
    lines.extend(fold(texts.into_iter(), length));
    lines
}

/// What a rank is doing in a group, each with its seconds so far.
fn activities(report: &Report, group: &GroupReport) -> Vec<(String, Option<f64>)> {
    let name = |call: &CallRecord| match call.seq {
        Some(seq) => format!("call {seq}, {}", call.describe_with_labels()),
        None => call.describe_with_labels(),
    };
    let age = |time| report.age(time).as_secs_f64();
    let mut all = Vec::from_iter(
        group.open.iter().map(|it| (format!("in {}", name(it)), Some(age(it.start_ns)))),
    );
    // The log does not have the forming of a group, nor a call that goes on on a device.
    if all.is_empty() {
        all.extend(group.waits.iter().map(|wait| {
            let call = wait.seq.map_or(String::new(), |seq| format!("call {seq}, "));
            (format!("in {call}{}", wait.op), Some(wait.waited_s))
        }));
    }
    if all.is_empty() {
        all.push(match &group.last {
            Some(last) => (format!("past {}", name(last)), last.end_ns.map(age)),
            None => ("no collective yet".into(), None),
        });
    }
    all
}

/// A line for each distinct text, after its `prefix`, as far as there is room.
fn fold(
    texts: impl Iterator<Item = (usize, String)>,
    prefix: impl Fn(&str) -> String,
) -> Vec<String> {
    let all = tally(texts);
    let mut lines = Vec::from_iter(
        all.iter().map(|(ranks, text)| format!("  {}: {}{text}", brief(ranks), prefix(text))),
    );
    let [rarest, commonest] = LINES_SHOWN;
    if lines.len() > rarest + commonest + 1 {
        let hidden = rarest..lines.len() - commonest;
        let rest = format!("  and {} more lines, which --json shows", hidden.len());
        lines.splice(hidden, [rest]);
    }
    lines
}

#[cfg(test)]
mod tests {
    use c10d_control::inspection::{Holdup, WaitReport};

    use super::*;

    #[test]
    fn a_thousand_ranks_in_many_groups_fit_a_screen_that_shows_the_culprit() {
        let reply = |rank: usize| {
            let call =
                |seq| CallRecord { seq: Some(seq), op: "barrier".into(), ..CallRecord::default() };
            let group = |name: String, members, is_waiting: bool| GroupReport {
                name,
                members: vec![members],
                last: Some(call(4 + u64::from(is_waiting))),
                open: Vec::from_iter(is_waiting.then(|| call(5))),
                waits: Vec::from_iter(is_waiting.then(|| WaitReport {
                    op: "barrier".into(),
                    seq: Some(5),
                    ranks: Vec::new(),
                    waited_s: 9.0,
                })),
                ..GroupReport::default()
            };
            let (host, is_near) = (rank / 8, rank / 8 == 777 / 8);
            let groups = vec![
                group("world".into(), 0..=999, !is_near),
                group(format!("host{host}"), host * 8..=host * 8 + 7, is_near && rank != 777),
            ];
            let now_ns = 9_000_000_000 + rank as u64 * 1_000_000;
            Reply::Running(
                Report { host: format!("n{host}"), now_ns, groups, ..Report::default() }.into(),
            )
        };
        let ranks = Vec::from_iter((0..1000).map(reply));
        let listing = Listing {
            job: "j".into(),
            world_size: 1000,
            local_ranks: Vec::new(),
            pids: Vec::new(),
            command: String::new(),
        };
        let holdup = Holdup::find(&ranks, LEAST_WAIT);
        let lines = status(&Status { listing, holdup, stragglers: None, ranks });
        assert!(lines.len() <= 24 && lines.iter().all(|line| line.len() <= 100), "{lines:#?}");
        for expected in [
            "ranks 0-776, 778-999 wait for rank 777 (pid 0 on n97), which has made no call yet",
            "  ranks 0-775, 784-999: for 9.0 to 10.0 s in call 5, barrier",
            "  rank 777: past call 4, barrier",
        ] {
            assert!(lines.contains(&expected.into()), "{lines:#?}");
        }
    }
}
