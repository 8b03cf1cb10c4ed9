//! From the ranks' reports to the ranks that a job is waiting for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use c10d_core::ranks;
use serde::Serialize;

use super::{GroupReport, Reply, Report};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Holdup {
    pub waiting: Vec<usize>,
    /// The ends of the chains of waits. If those have no end, the ranks that they go through.
    pub waited_for: Vec<usize>,
    pub sentence: String,
}

impl Holdup {
    /// `None` unless some call has waited for `least`. There is a reply for each rank of the job.
    pub fn find(replies: &[Reply], least: Duration) -> Option<Self> {
        let (mut waiting, mut awaited) = (BTreeSet::new(), BTreeSet::new());
        let mut missing = BTreeMap::new();
        for (rank, reply) in replies.iter().enumerate() {
            let groups = reply.report().into_iter().flat_map(|report| &report.groups);
            for group in groups.filter(|group| group.failure.is_none()) {
                for wait in group.waits.iter().filter(|it| it.waited_s >= least.as_secs_f64()) {
                    waiting.insert(rank);
                    // An algorithm waits for a neighbour, but the call for all who have not come.
                    let is_explained = wait.seq.is_some_and(|seq| {
                        *missing.entry((&group.name, seq)).or_insert_with(|| {
                            let late = missing_from(replies, group, seq);
                            awaited.extend(&late);
                            !late.is_empty()
                        })
                    });
                    if !is_explained {
                        awaited.extend(wait.ranks.iter().filter(|&&it| it < replies.len()));
                    }
                }
            }
        }
        let ends = Vec::from_iter(awaited.difference(&waiting).copied());
        let waiting = Vec::from_iter(waiting);
        let (subject, verb) =
            (ranks::brief(&waiting), if waiting.len() == 1 { "waits" } else { "wait" });
        let (sentence, waited_for) = match (&waiting[..], &ends[..]) {
            ([], _) => return None,
            ([_], []) => (format!("{subject} waits for itself"), waiting.clone()),
            (_, []) => (
                format!(
                    "{subject} wait for each other, which is a deadlock, or a slow or cut link"
                ),
                Vec::from_iter(awaited),
            ),
            _ => (format!("{subject} {verb} for {}", describe(replies, &ends)), ends),
        };
        Some(Self { waiting, waited_for, sentence })
    }
}

/// The members that have not entered a collective, or cannot say.
fn missing_from(replies: &[Reply], group: &GroupReport, seq: u64) -> Vec<usize> {
    let entered = |rank: usize| Some(replies[rank].report()?.group(&group.name)?.entered());
    group.ranks(replies.len()).filter(|&rank| entered(rank) < Some(seq)).collect()
}

/// Ranks in the same state share a clause.
fn describe(replies: &[Reply], ends: &[usize]) -> String {
    let mut by_state = BTreeMap::<_, Vec<usize>>::new();
    for &rank in ends {
        let state = match &replies[rank] {
            Reply::Running(_) => ("", "are running, and have not made the call"),
            Reply::Stopped { .. } => ("is stopped", "are stopped"),
            Reply::Silent => {
                ("does not answer (stopped or cut off)", "do not answer (stopped or cut off)")
            }
            Reply::Gone => ("has exited or died", "have exited or died"),
        };
        by_state.entry(state).or_default().push(rank);
    }
    let clause = |((one, many), ranks): (_, Vec<usize>)| match (&ranks[..], &replies[ranks[0]]) {
        ([rank], Reply::Running(it)) => {
            format!("rank {rank} (pid {} on {}), which {}", it.pid, it.host, occupation(it))
        }
        ([rank], Reply::Stopped { pid }) => format!("rank {rank} (pid {pid}), which {one}"),
        ([rank], _) => format!("rank {rank}, which {one}"),
        _ => format!("{}, which {many}", ranks::brief(&ranks)),
    };
    Vec::from_iter(by_state.into_iter().map(clause)).join(", and for ")
}

fn occupation(report: &Report) -> String {
    let open = report.groups.iter().flat_map(|group| &group.open);
    match (open.max_by_key(|call| (call.needs_other_ranks(), call.start_ns)), report.idle_since_ns)
    {
        (Some(call), _) => format!("has {} open in group {}", call.describe(), call.group),
        (None, Some(time)) => format!("has been in no call for {} s", report.age(time).as_secs()),
        (None, None) => "has made no call yet".into(),
    }
}

#[cfg(test)]
mod tests {
    use c10d_core::log::record::CallRecord;

    use super::super::WaitReport;
    use super::*;

    /// A member of a group that has entered a collective, and may have a wait.
    fn group(
        name: &str,
        members: [usize; 2],
        entered: u64,
        wait: Option<(Option<u64>, usize)>,
    ) -> GroupReport {
        let wait = wait.map(|(seq, rank)| WaitReport {
            op: String::new(),
            seq,
            ranks: vec![rank],
            waited_s: 2.0,
        });
        GroupReport {
            name: name.into(),
            members: vec![members[0]..=members[1]],
            last: Some(CallRecord { seq: Some(entered), ..CallRecord::default() }),
            waits: Vec::from_iter(wait),
            ..GroupReport::default()
        }
    }

    fn running<const N: usize>(groups: [GroupReport; N]) -> Reply {
        Reply::Running(
            Report { host: "h".into(), pid: 7, groups: groups.into(), ..Report::default() }.into(),
        )
    }

    fn sentence(replies: &[Reply]) -> String {
        Holdup::find(replies, Duration::from_secs(1)).unwrap().sentence
    }

    #[test]
    fn waits_are_followed_across_groups_to_their_end() {
        let replies = [
            running([group("a", [0, 1], 5, Some((Some(5), 1)))]),
            running([group("a", [0, 1], 4, None), group("b", [1, 2], 9, Some((None, 2)))]),
            running([group("b", [1, 2], 9, None)]),
        ];
        assert_eq!(
            sentence(&replies),
            "ranks 0, 1 wait for rank 2 (pid 7 on h), which has made no call yet"
        );
        assert_eq!(Holdup::find(&replies, Duration::from_secs(3)), None);
    }

    #[test]
    fn a_circle_is_called_a_deadlock() {
        let replies = [1, 0].map(|peer| running([group("a", [0, 1], 5, Some((None, peer)))]));
        assert!(sentence(&replies).starts_with("ranks 0, 1 wait for each other"));
    }

    #[test]
    fn a_thousand_ranks_fit_one_sentence() {
        let reply = |rank: usize| match rank {
            8..16 => Reply::Silent,
            500 => Reply::Stopped { pid: 9 },
            _ => running([group("a", [0, 999], 5, Some((Some(5), rank ^ 1)))]),
        };
        assert_eq!(
            sentence(&Vec::from_iter((0..1000).map(reply))),
            "ranks 0-7, 16-499, 501-999 wait for ranks 8-15, which do not answer (stopped or cut off), \
             and for rank 500 (pid 9), which is stopped"
        );
    }
}
