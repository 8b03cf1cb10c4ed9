//! The notices that a rank knows of, and what they mean for its groups.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::sync::{Arc, Weak};

use c10d_core::agreement::Arbiter;
use c10d_core::backend::GroupState;
use c10d_core::failure::{Cause, Departure};
use tokio::time::Instant;

use super::Plane;
use super::peers::Fate;
use crate::wire::{Message, Notice};

/// How many notices about groups a rank remembers, for members that join or ask late. Each kind is
/// counted by itself, so that warnings cannot push out a failure.
const NOTICES_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct Knowledge {
    pub(super) groups: BTreeMap<u64, Weak<GroupState>>,
    /// In the order they were learned, so that the first cause stays first.
    pub(super) notices: Vec<Notice>,
    /// The open groups on which this rank has called `shrink`.
    pub(super) shrinks: BTreeMap<u64, Shrink>,
}

pub(super) struct Shrink {
    pub(super) arbiter: Arbiter,
    /// When this rank came to the arbiter. `None` once the survivors are chosen.
    pub(super) since: Option<Instant>,
}

impl Knowledge {
    pub(super) fn groups(&self) -> Vec<Arc<GroupState>> {
        self.groups.values().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn knows(&self, notice: &Notice) -> bool {
        self.notices.iter().any(|known| covers(known, notice))
    }

    /// Keeps a notice, and tells whether it is news.
    fn note(&mut self, notice: &Notice) -> bool {
        if self.knows(notice) {
            return false;
        }
        self.notices.retain(|known| !covers(notice, known));
        self.notices.push(notice.clone());
        let may_forget = |known: &Notice| match known {
            _ if discriminant(known) != discriminant(notice) => false,
            Notice::Died(_) | Notice::Cancelled => false,
            Notice::Failed { .. } | Notice::Warned { .. } => true,
            // It may be all that keeps this rank from going on as a second group.
            Notice::Replaced { group, .. } => !self.groups.contains_key(group),
        };
        if self.notices.iter().filter(|known| may_forget(known)).count() > NOTICES_KEPT
            && let Some(oldest) = self.notices.iter().position(may_forget)
        {
            self.notices.remove(oldest);
        }
        true
    }

    pub(super) fn first_cause(&self, group: &GroupState) -> Option<Cause> {
        self.notices.iter().find_map(|notice| cause_for(group, notice))
    }
}

/// Whether `other` adds nothing to `known`. A group's first failure is the one that counts.
fn covers(known: &Notice, other: &Notice) -> bool {
    match (known, other) {
        (Notice::Failed { group: a, .. }, Notice::Failed { group: b, .. }) => a == b,
        (Notice::Warned { group: a, seq: last }, Notice::Warned { group: b, seq }) => {
            a == b && seq <= last
        }
        _ => known == other,
    }
}

/// What a notice means for a group, if anything.
fn cause_for(group: &GroupState, notice: &Notice) -> Option<Cause> {
    match notice {
        Notice::Died(rank) => group.rank_of(*rank).map(|rank| {
            let how = if rank == group.rank() { Departure::GivenUp } else { Departure::Died };
            Cause::Lost { rank, how }
        }),
        Notice::Failed { group: id, cause } => (*id == group.identity.id).then(|| cause.clone()),
        Notice::Replaced { .. } | Notice::Cancelled | Notice::Warned { .. } => None,
    }
}

impl Plane {
    /// Keeps a notice and passes it on, if it is news. Any thread may call it.
    pub(super) fn spread(&self, notice: &Notice) -> bool {
        let is_news = self.knowledge.lock().note(notice);
        if is_news {
            self.peers.lock().send_all(&Message::Notice(notice.clone()));
        }
        is_news
    }

    /// Takes a notice in: passes it on if it is news, then poisons the groups that it fails.
    pub(super) async fn learn(self: &Arc<Self>, notice: Notice) {
        let is_valid = match &notice {
            Notice::Died(rank) => *rank < self.size,
            Notice::Failed { cause, .. } => *cause != Cause::Closed,
            Notice::Replaced { .. } | Notice::Cancelled | Notice::Warned { .. } => true,
        };
        if !is_valid || !self.spread(&notice) {
            return;
        }
        match (&notice, self.on_cancellation.get()) {
            (&Notice::Died(rank), _) => self.settle(rank, Fate::Died),
            (Notice::Cancelled, Some(react)) => react(),
            _ => {}
        }
        // Let the links write first. The caller may exit as soon as it has its error, and the other
        // ranks must then blame the cause and not this rank.
        tokio::task::yield_now().await;

        // All groups fail under one lock, so that whoever lists them sees all failed or none.
        let knowledge = self.knowledge.lock();
        let mut failed = knowledge.groups();
        failed.retain(|group| {
            group.failure().is_none()
                && cause_for(group, &notice).is_some()
                && knowledge.first_cause(group).is_some_and(|cause| group.set_failure(cause))
        });
        drop(knowledge);
        for group in failed {
            group.wake();
        }
    }

    /// Has `react` called when the job is cancelled, before this rank hears of any death that follows.
    /// It must not block.
    pub(crate) fn on_cancellation(&self, react: impl Fn() + Send + Sync + 'static) {
        self.on_cancellation.get_or_init(|| Box::new(react));
    }

    pub(crate) async fn cancel(self: &Arc<Self>) {
        self.learn(Notice::Cancelled).await;
    }

    /// Poisons a group if any notice concerns it.
    pub(super) fn apply_first_cause(&self, group: &GroupState) {
        let cause = self.knowledge.lock().first_cause(group);
        if let Some(cause) = cause {
            group.poison(cause);
        }
    }

    /// Fails a group on every rank, unless it has failed or closed here already.
    pub(super) async fn declare(self: &Arc<Self>, group: &GroupState, cause: Cause) {
        if group.failure().is_none() {
            self.learn(Notice::Failed { group: group.identity.id, cause }).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_warning_of_a_group_is_kept() {
        let warned = |group, seq| Notice::Warned { group, seq };
        let mut knowledge = Knowledge::default();
        let heard = [warned(1, 5), warned(1, 5), warned(1, 4), warned(2, 4), warned(1, 6)];
        assert_eq!(heard.map(|it| knowledge.note(&it)), [true, false, false, true, true]);
        assert_eq!(knowledge.notices, [warned(2, 4), warned(1, 6)]);
    }

    #[test]
    fn warnings_push_out_only_older_warnings() {
        let cause = Cause::Lost { rank: 1, how: Departure::Died };
        let faults = [
            Notice::Died(1),
            Notice::Failed { group: 0, cause },
            Notice::Replaced { group: 0, by: 7 },
        ];
        let warnings: Vec<_> =
            (0..=NOTICES_KEPT as u64).map(|group| Notice::Warned { group, seq: 1 }).collect();
        let mut knowledge = Knowledge::default();
        assert!(faults.iter().chain(&warnings).all(|it| knowledge.note(it)));
        assert_eq!(knowledge.notices, [&faults, &warnings[1..]].concat());
    }
}
