//! Why a group failed: the form that travels between ranks, and its wording.

use std::time::Duration;

use c10d_sys::host::SILENCE_LIMIT;
use c10d_sys::wait_notice;
use serde::{Deserialize, Serialize};

use crate::call::{CallId, Difference, Stamp};
use crate::{Error, Field};

/// The first failure of a group. Ranks are ranks of that group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Mismatch {
        call_id: CallId,
        rank: usize,
        other: usize,
        difference: Difference,
    },
    Lost {
        rank: usize,
        how: Departure,
    },
    Timeout {
        call_id: CallId,
        timeout: Duration,
        late: Vec<(usize, Lateness)>,
    },
    Aborted {
        rank: usize,
        reason: String,
    },
    /// The rank has called `shrink`, on this group or `elsewhere`.
    Shrinking {
        rank: usize,
        elsewhere: bool,
    },
    /// This rank closed the group. Never sent.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    Died,
    Panicked,
    /// The rank closed the group or exited.
    Left,
    /// The rank's port is closed, and no other rank saw whether it exited or died.
    Vanished,
    /// The rank and all others but the one that waited for any of them have left.
    AllLeft,
    /// The data connection between the rank and this other one broke, and neither has died.
    Disconnected(usize),
    /// The rank's host has not been reached for [`SILENCE_LIMIT`].
    Unreachable,
    /// The rank is this one, and the others have declared it dead. Never sent.
    GivenUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lateness {
    /// The rank answers, and this is the last collective it entered.
    Behind(u64),
    /// The rank answers, but has not joined the group.
    Absent,
    /// The rank does not answer.
    Silent,
    /// The rank is in the call, or is itself waiting, and still did not deliver.
    Stuck,
    /// The rank and this other one, which waits for it, answer third ranks but not each other.
    CutOff(usize),
    /// The rank's host has not confirmed all that was sent to it.
    Undelivered,
}

impl Cause {
    /// Whether a new group of the survivors may well work, as it would not after a fault of the program.
    pub fn is_survivable(&self) -> bool {
        matches!(self, Self::Lost { .. } | Self::Timeout { .. } | Self::Shrinking { .. })
    }

    /// The error for this cause. `site` names the failed call, and `members` maps the group's
    /// ranks to the job's.
    pub fn to_error(&self, site: &str, members: &[usize]) -> Error {
        self.to_error_with(site, members, String::new)
    }

    /// [`to_error`](Self::to_error), with further `clauses` about a timeout ahead of its advice.
    pub(crate) fn to_error_with(
        &self,
        site: &str,
        members: &[usize],
        clauses: impl FnOnce() -> String,
    ) -> Error {
        let name = |rank: usize| match members.get(rank) {
            Some(&in_job) if in_job != rank => format!("rank {rank} (number {in_job} in the job)"),
            _ => format!("rank {rank}"),
        };
        let between =
            |a: usize, b: usize| format!("between {} and {}", name(a.min(b)), name(a.max(b)));
        let aborted = |rank: usize, reason: &str| Error::Aborted {
            rank,
            message: format!("{site}: {} aborted the group: {reason}", name(rank)),
        };
        match self {
            &Self::Mismatch {
                call_id,
                rank,
                other,
                difference: (field, ref value, ref other_value),
            } => {
                let (place, advice) = match call_id.seq {
                    Some(seq) => (
                        format!("call {seq}"),
                        "every rank must make the same calls in the same order",
                    ),
                    None => ("a message".to_owned(), "a receive must fit the send that it matches"),
                };
                let message = format!(
                    "{site}: ranks disagree on the {field} of {place}: {} has {value} where {} has {other_value}; {advice}",
                    name(rank),
                    name(other),
                );
                let (value, other_value) = (value.as_str().into(), other_value.as_str().into());
                Error::Mismatch { rank, other, field, value, other_value, message }
            }
            &Self::Lost { rank, how } => {
                let lost = name(rank);
                let what = match how {
                    Departure::Died => format!(
                        "{lost} died; look for a crash, a signal or the out-of-memory killer on its host"
                    ),
                    Departure::Panicked => format!("{lost} panicked; see its output"),
                    Departure::Left => format!(
                        "{lost} closed the group or exited while it was still needed; see whether it skipped a call or stopped on an error"
                    ),
                    Departure::Vanished => {
                        format!("{lost} has exited or died while it was still needed; see its output")
                    }
                    Departure::AllLeft => {
                        "all other ranks have left the group, so no message can come; see whether this receive is one too many".into()
                    }
                    Departure::Disconnected(other) => format!(
                        "the data connection {} broke; check the network, and call shrink to go on",
                        between(rank, other)
                    ),
                    Departure::Unreachable => format!(
                        "{lost} has been out of reach for {} minutes; check its host and the network",
                        SILENCE_LIMIT.as_secs() / 60
                    ),
                    Departure::GivenUp => format!(
                        "{lost}, which is this rank, was taken for dead because its connections broke and new ones were refused; check the network"
                    ),
                };
                Error::PeerLost { rank, message: format!("{site}: {what}") }
            }
            Self::Timeout { call_id, timeout, late } => {
                let describe = |&(rank, lateness): &(usize, Lateness)| match lateness {
                    Lateness::Behind(0) => format!("{} has entered no call yet", name(rank)),
                    Lateness::Behind(seq) => format!("{} last entered call {seq}", name(rank)),
                    Lateness::Absent => format!("{} has not joined this group", name(rank)),
                    Lateness::Silent => {
                        format!("{} does not answer (stopped or cut off)", name(rank))
                    }
                    Lateness::Stuck => format!(
                        "{} answers but has not delivered (a deadlock, or a slow link)",
                        name(rank)
                    ),
                    Lateness::CutOff(other) => {
                        format!(
                            "nothing gets through {}, though both are running",
                            between(rank, other)
                        )
                    }
                    Lateness::Undelivered => {
                        format!("{} has not received all that was sent to it", name(rank))
                    }
                };
                // The call that timed out may not be the one that reports the error.
                let call = call_id.to_string();
                let is_same_call = call_id.seq.is_some() && site.contains(&call);
                let call = if is_same_call { "it" } else { &call };
                let message = format!(
                    "{site}: {call} timed out after {timeout:?}: {}{}; find what holds it up, or raise C10D_TIMEOUT",
                    wait_notice::list(late.iter().map(describe)),
                    clauses()
                );
                Error::Timeout { ranks: late.iter().map(|&(rank, _)| rank).collect(), message }
            }
            Self::Aborted { rank, reason } => aborted(*rank, reason),
            &Self::Shrinking { rank, elsewhere: false } => aborted(rank, "it called shrink"),
            &Self::Shrinking { rank, elsewhere: true } => aborted(
                rank,
                "it is inside shrink on another group, and cannot take part in this call",
            ),
            Self::Closed => Error::Closed { message: format!("{site}: the group has been closed") },
        }
    }

    /// A mismatch between the length that `sender` sent and the one that `receiver` expected.
    pub fn length(
        call_id: CallId,
        (sender, sent): (usize, usize),
        (receiver, expected): (usize, usize),
    ) -> Self {
        let difference = (Field::Length, sent.to_string(), expected.to_string());
        Self::Mismatch { call_id, rank: sender, other: receiver, difference }
    }

    /// A mismatch between the element type that `sender` sent and the one that `receiver` expected.
    /// The type is all that a message's stamp holds.
    pub fn dtype(
        call_id: CallId,
        (sender, sent): (usize, Stamp),
        (receiver, expected): (usize, Stamp),
    ) -> Self {
        let name = |stamp: Stamp| {
            stamp.signature().map_or("an unknown type".into(), |it| it.dtype.to_string())
        };
        let difference = (Field::DType, name(sent), name(expected));
        Self::Mismatch { call_id, rank: sender, other: receiver, difference }
    }
}
