//! From the ranks' answers to the cause of a failure. No I/O.

use std::collections::{BTreeMap, HashSet};

use c10d_core::Field;
use c10d_core::call::{CallId, Op, Signature, Stamp};
use c10d_core::failure::{Cause, Lateness};
use c10d_core::log::{LoggedCall, RankStatus};
use c10d_core::ranks::Identity;

use crate::wire::Answer;

/// What came of asking a rank.
#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Alive(Answer),
    Silent,
    Gone,
}

/// Replies by rank in the group.
pub(crate) type Replies = BTreeMap<usize, Reply>;

impl Reply {
    fn answer(&self) -> Option<&Answer> {
        if let Self::Alive(answer) = self { Some(answer) } else { None }
    }

    pub(crate) fn into_answer(self) -> Option<Answer> {
        if let Self::Alive(answer) = self { Some(answer) } else { None }
    }

    pub(crate) fn blocked_on(&self) -> &[usize] {
        self.answer().map_or(&[], |answer| &answer.blocked_on)
    }

    pub(crate) fn status(&self) -> Option<&RankStatus> {
        self.answer()?.status.as_ref()
    }
}

fn logged_call(status: &RankStatus, seq: u64) -> Option<&LoggedCall> {
    status.calls.iter().find(|logged| logged.seq == seq)
}

/// The first call on which this rank and another differ, as each of them made it.
pub(crate) struct Divergence {
    pub(crate) rank: usize,
    ours: LoggedCall,
    theirs: LoggedCall,
}

impl Divergence {
    /// Compares our calls with those of every rank that replied, and gives the earliest difference.
    pub(crate) fn find(own: &RankStatus, replies: &Replies) -> Option<Self> {
        let first_difference = |(&rank, reply): (&usize, &Reply)| {
            let status = reply.status()?;
            let mut pairs =
                own.calls.iter().filter_map(|ours| Some((ours, logged_call(status, ours.seq)?)));
            let (ours, theirs) = pairs.find(|(ours, theirs)| ours.stamp != theirs.stamp)?;
            Some(Self { rank, ours: ours.clone(), theirs: theirs.clone() })
        };
        replies.iter().filter_map(first_difference).min_by_key(|divergence| divergence.ours.seq)
    }

    /// What a stamp alone shows, when its sender can no longer be asked.
    pub(crate) fn from_stamp(own: &RankStatus, rank: usize, stamp: Stamp) -> Option<Self> {
        let seq = stamp.seq(own.entered);
        let ours = logged_call(own, seq).or(own.calls.last())?.clone();
        let decoded = stamp.signature().filter(|_| ours.seq == seq).unwrap_or(ours.signature);
        let signature = Signature { counts: ours.signature.counts, ..decoded };
        Some(Self {
            rank,
            ours,
            theirs: LoggedCall { seq, signature, stamp, counts: None, name: None },
        })
    }

    /// How many more witnesses made the call as this rank did than as the other rank did.
    pub(crate) fn margin(&self, replies: &Replies) -> isize {
        let witnesses = replies
            .iter()
            .filter(|(rank, _)| **rank != self.rank)
            .filter_map(|(_, reply)| logged_call(reply.status()?, self.ours.seq));
        witnesses
            .map(|logged| {
                isize::from(logged.stamp == self.ours.stamp)
                    - isize::from(logged.stamp == self.theirs.stamp)
            })
            .sum()
    }

    /// Whether a rank that replied has yet to enter the call, and so could still take a side.
    pub(crate) fn has_undecided(&self, replies: &Replies) -> bool {
        replies.values().filter_map(Reply::status).any(|status| status.entered < self.ours.seq)
    }

    /// Names the minority first; in a tie, the higher rank, so that both sides say the same.
    pub(crate) fn into_cause(self, own_rank: usize, replies: &Replies) -> Cause {
        let margin = self.margin(replies);
        let mut sides = [(self.rank, self.theirs), (own_rank, self.ours)];
        if margin < 0 || (margin == 0 && own_rank > self.rank) {
            sides.reverse();
        }
        let [(rank, minority), (other, majority)] = sides;
        let fingerprint = |logged: &LoggedCall| {
            format!("fingerprint {:012x} at call {}", logged.stamp.0[2] >> 16, logged.seq)
        };
        let shown = |name: &str| if name.is_empty() { "none".into() } else { format!("{name:?}") };
        let difference = match (&minority.name, &majority.name) {
            (Some(name), Some(other)) if name != other => {
                Some((Field::Name, shown(name), shown(other)))
            }
            _ => minority.signature.difference(&majority.signature),
        };
        let difference = match (difference, &minority.counts, &majority.counts) {
            (Some((Field::Counts, ..)), Some(counts), Some(others)) => {
                (Field::Counts, excerpt(counts, others), excerpt(others, counts))
            }
            (Some(difference), ..) => difference,
            (None, ..) => (Field::History, fingerprint(&minority), fingerprint(&majority)),
        };
        Cause::Mismatch {
            call_id: CallId { op: majority.signature.op, seq: Some(majority.seq) },
            rank,
            other,
            difference,
        }
    }
}

/// Short lists in full, and of long ones the first entry that differs from `others`.
fn excerpt(counts: &[usize], others: &[usize]) -> String {
    match counts.iter().zip(others).position(|(a, b)| a != b) {
        Some(index) if counts.len() > 16 => format!("counts[{index}] = {}", counts[index]),
        _ => format!("{:?}", &counts[..counts.len().min(16)]),
    }
}

/// A rank that is waited for by one that it cannot exchange messages with, although both are
/// running. `waiting_on` and `unheard` are this rank's own.
fn find_cut(
    group: &Identity,
    waiting_on: &[usize],
    unheard: &[usize],
    replies: &Replies,
) -> Option<(usize, Lateness)> {
    let members = &group.members;
    let own = Answer {
        blocked_on: waiting_on.iter().map(|&rank| members[rank]).collect(),
        unheard: unheard.to_vec(),
        ..Answer::default()
    };
    let answers = replies.iter().filter_map(|(&rank, reply)| Some((rank, reply.answer()?)));
    let by_job_rank: BTreeMap<usize, (usize, &Answer)> =
        answers.chain([(group.rank, &own)]).map(|entry| (members[entry.0], entry)).collect();
    by_job_rank.iter().find_map(|(waiter, &(waiter_rank, answer))| {
        answer.blocked_on.iter().find_map(|awaited| {
            let &(rank, theirs) = by_job_rank.get(awaited)?;
            (answer.unheard.contains(awaited) || theirs.unheard.contains(waiter))
                .then_some((rank, Lateness::CutOff(waiter_rank)))
        })
    })
}

/// Who is to blame for a timeout: not the ranks that are themselves waiting.
pub(crate) fn late_ranks(
    call_id: CallId,
    group: &Identity,
    waiting_on: &[usize],
    unheard: &[usize],
    replies: &Replies,
) -> Vec<(usize, Lateness)> {
    let is_silent = |reply: &Reply| matches!(reply, Reply::Silent);
    if !replies.values().any(is_silent)
        && let Some(cut) = find_cut(group, waiting_on, unheard, replies)
    {
        return vec![cut];
    }
    if call_id.op == Op::Close {
        let lateness = |rank| match replies.get(rank) {
            Some(Reply::Silent) => Lateness::Silent,
            _ => Lateness::Undelivered,
        };
        return waiting_on.iter().map(|rank| (*rank, lateness(rank))).collect();
    }

    let members = &group.members;
    let forming = call_id.forms_group();
    let lateness = |(&rank, reply): (&usize, &Reply)| {
        let lateness = match (reply.status(), call_id.seq) {
            _ if is_silent(reply) => Some(Lateness::Silent),
            // A rank that is not in the group may have finished its part and left. So it is late
            // only if the group is forming, or if this rank waits for it.
            (None, _) => (forming || waiting_on.contains(&rank)).then_some(Lateness::Absent),
            (Some(status), Some(seq)) => {
                (status.entered < seq).then_some(Lateness::Behind(status.entered))
            }
            (Some(status), None) => (!forming && status.waiting_on.is_empty())
                .then_some(Lateness::Behind(status.entered)),
        };
        Some((rank, lateness?))
    };
    let late: Vec<_> = replies.iter().filter_map(lateness).collect();

    // A rank may be late only because an earlier call of its own is waiting for another late rank.
    let in_job: HashSet<usize> = late.iter().map(|&(rank, _)| members[rank]).collect();
    let is_excused = |rank: usize| {
        replies[&rank]
            .blocked_on()
            .iter()
            .any(|other| *other != members[rank] && in_job.contains(other))
    };
    let culprits: Vec<_> = late.iter().copied().filter(|&(rank, _)| !is_excused(rank)).collect();
    if !culprits.is_empty() {
        culprits
    } else if !late.is_empty() {
        late
    } else {
        waiting_on.iter().map(|&rank| (rank, Lateness::Stuck)).collect()
    }
}

#[cfg(test)]
mod tests {
    use c10d_kernels::DType;

    use super::*;

    /// A rank that has made all-reduces of these lengths.
    fn after(lengths: &[usize]) -> RankStatus {
        let mut stamp = Stamp::default();
        let logged = |(seq, &count)| {
            let signature = Signature::message(Op::AllReduce, DType::F32, count);
            stamp = stamp.next(&signature, seq);
            LoggedCall { seq, signature, stamp, counts: None, name: None }
        };
        RankStatus {
            entered: lengths.len() as u64,
            waiting_on: Vec::new(),
            calls: (1..).zip(lengths).map(logged).collect(),
        }
    }

    fn member(status: RankStatus) -> Reply {
        Reply::Alive(Answer { status: Some(status), ..Answer::default() })
    }

    /// A rank that has made one call, and waits for rank `on` of the job.
    fn blocked(on: usize, unheard: &[usize]) -> Reply {
        let (status, unheard) = (Some(after(&[1])), unheard.to_vec());
        Reply::Alive(Answer { status, blocked_on: vec![on], unheard, ..Answer::default() })
    }

    fn group(members: &[usize]) -> Identity {
        Identity { id: 0, name: String::new(), rank: 0, members: members.to_vec() }
    }

    #[test]
    fn a_cut_between_two_running_ranks_names_both_whichever_has_noticed() {
        let call_id = CallId { op: Op::AllReduce, seq: Some(2) };
        for (first, second) in [(&[12][..], &[][..]), (&[], &[11])] {
            let replies = Replies::from([(1, blocked(12, first)), (2, blocked(10, second))]);
            let blamed = late_ranks(call_id, &group(&[10, 11, 12]), &[1], &[], &replies);
            assert_eq!(blamed, [(2, Lateness::CutOff(1))]);
        }
    }

    #[test]
    fn a_rank_that_is_held_up_by_a_late_one_is_not_blamed_unless_they_hold_up_each_other() {
        let call_id = CallId { op: Op::AllReduce, seq: Some(2) };
        let blamed = |second| {
            let replies = Replies::from([(1, blocked(12, &[])), (2, second)]);
            late_ranks(call_id, &group(&[10, 11, 12]), &[1], &[], &replies)
        };
        assert_eq!(blamed(Reply::Silent), [(2, Lateness::Silent)]);
        assert_eq!(blamed(blocked(11, &[])), [(1, Lateness::Behind(1)), (2, Lateness::Behind(1))]);
    }

    fn mismatch(rank: usize, other: usize, value: &str, other_value: &str) -> Cause {
        let call_id = CallId { op: Op::AllReduce, seq: Some(2) };
        Cause::Mismatch {
            call_id,
            rank,
            other,
            difference: (Field::Length, value.into(), other_value.into()),
        }
    }

    #[test]
    fn the_odd_rank_names_itself_at_the_first_call_that_differs() {
        let replies = Replies::from([(1, member(after(&[1, 2, 3]))), (2, member(after(&[1, 2])))]);
        let divergence = Divergence::find(&after(&[1, 9, 3]), &replies).unwrap();
        assert_eq!(divergence.into_cause(0, &replies), mismatch(0, 1, "9", "2"));
    }

    #[test]
    fn a_stamp_explains_a_mismatch_after_its_sender_has_gone() {
        let divergence =
            Divergence::from_stamp(&after(&[1, 2]), 3, after(&[1, 9]).calls[1].stamp).unwrap();
        assert_eq!(divergence.into_cause(0, &Replies::new()), mismatch(3, 0, "9", "2"));
    }

    #[test]
    fn a_rank_that_is_only_behind_does_not_diverge() {
        let replies = Replies::from([(1, member(after(&[1])))]);
        assert!(Divergence::find(&after(&[1, 2]), &replies).is_none());
    }

    #[test]
    fn a_timeout_blames_the_end_of_the_chain() {
        let waiting = RankStatus { waiting_on: vec![2], ..after(&[1, 1]) };
        let replies =
            Replies::from([(1, member(waiting)), (2, member(after(&[1]))), (3, Reply::Gone)]);
        for call_id in [CallId { op: Op::AllReduce, seq: Some(2) }, Op::Recv.into()] {
            let blamed = late_ranks(call_id, &group(&[0, 1, 2, 3]), &[1], &[], &replies);
            assert_eq!(blamed, [(2, Lateness::Behind(1))]);
        }
    }
}
