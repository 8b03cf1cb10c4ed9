//! The failures that a rank knows of, and what they mean for its groups.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use c10d_core::agreement::Arbiter;
use c10d_core::backend::GroupState;
use c10d_core::failure::{Cause, Departure};
use tokio::time::Instant;

use super::Plane;
use super::peers::Fate;
use crate::wire::{Message, Notice};

/// How many notices about groups a rank remembers, for members that join or ask late.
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

    /// Keeps a notice, and tells whether it is news.
    fn note(&mut self, notice: &Notice) -> bool {
        let is_same = |known: &Notice| match (known, notice) {
            (Notice::Failed { group: a, .. }, Notice::Failed { group: b, .. }) => a == b,
            _ => known == notice,
        };
        if self.notices.iter().any(is_same) {
            return false;
        }
        self.notices.push(notice.clone());
        let may_forget = |known: &Notice| match known {
            Notice::Died(_) | Notice::Cancelled => false,
            Notice::Failed { .. } => true,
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

/// What a notice means for a group, if anything.
fn cause_for(group: &GroupState, notice: &Notice) -> Option<Cause> {
    match notice {
        Notice::Died(rank) => group.rank_of(*rank).map(|rank| {
            let how = if rank == group.rank() { Departure::GivenUp } else { Departure::Died };
            Cause::Lost { rank, how }
        }),
        Notice::Failed { group: id, cause } => (*id == group.identity.id).then(|| cause.clone()),
        Notice::Replaced { .. } | Notice::Cancelled => None,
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

    /// Takes note of a failure: passes it on if it is news, then poisons the groups it concerns.
    pub(super) async fn learn(self: &Arc<Self>, notice: Notice) {
        let is_valid = match &notice {
            Notice::Died(rank) => *rank < self.size,
            Notice::Failed { cause, .. } => *cause != Cause::Closed,
            Notice::Replaced { .. } | Notice::Cancelled => true,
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
