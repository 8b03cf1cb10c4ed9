//! Who tells an attempt when it is over, and how it has ended.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use nix::unistd::Pid;

use super::args::Args;
use super::cluster::{Reporter, Round};
use super::healing::Steward;
use super::outcome::{Failure, News, Placement};
use super::supervisor::{self, Event};

pub(super) struct Referee {
    kind: Kind,
    /// The thread that looks out for waiting nodes runs while this exists.
    _lifetime: Arc<()>,
}

enum Kind {
    /// Under `stop` and `continue`, the nodes vote.
    Vote(Reporter),
    /// Under `shrink` and `replace`, they follow who is in the job.
    Healing(Steward),
}

impl Referee {
    /// Its news comes as `events`.
    pub(super) fn open(round: &Round, args: &Args, events: Sender<Event>) -> anyhow::Result<Self> {
        let lifetime = Arc::new(());
        if let Some(muster) =
            round.muster.clone().filter(|_| round.node == 0 || round.entrance.is_some())
        {
            let (lifetime, events) = (Arc::downgrade(&lifetime), events.clone());
            supervisor::spawn("muster", move || {
                let is_wanted = || lifetime.strong_count() > 0;
                // If the store is lost, no node can come.
                if muster.await_newcomer(is_wanted).unwrap_or(false) && is_wanted() {
                    let _ = events.send(Event::News(News::NodeWaiting));
                }
            })?;
        }
        let kind = match &round.entrance {
            Some(entrance) => Kind::Healing(Steward::open(entrance, args, events)?),
            None => Kind::Vote(Reporter::open(round, args, events)?),
        };
        Ok(Self { kind, _lifetime: lifetime })
    }

    fn steward(&self) -> Option<&Steward> {
        if let Kind::Healing(steward) = &self.kind { Some(steward) } else { None }
    }

    fn reporter(&self) -> Option<&Reporter> {
        if let Kind::Vote(reporter) = &self.kind { Some(reporter) } else { None }
    }

    pub(super) fn started(&self, pid: Pid, placement: Placement) {
        self.steward().inspect(|steward| steward.started(pid, placement));
    }

    /// A process has ended by itself, or because the job had gone on without it.
    pub(super) fn rank_ended(&self, placement: Placement, failure: Option<Failure>) {
        self.steward().inspect(|steward| steward.ended(placement, failure));
    }

    pub(super) fn first_failure(&self, failure: Failure) {
        self.reporter().inspect(|reporter| reporter.rank_failed(failure));
    }

    pub(super) fn all_ended(&self, has_last_succeeded: bool) {
        self.reporter().inspect(|reporter| reporter.ended(has_last_succeeded));
    }

    pub(super) fn set_suspended(&self, is_suspended: bool) {
        self.steward().inspect(|steward| steward.set_suspended(is_suspended));
    }

    /// This node was told to stop.
    pub(super) fn leaving(&self, failure: Failure) {
        match &self.kind {
            Kind::Vote(reporter) => reporter.leaving(failure),
            Kind::Healing(steward) => steward.leaving(failure),
        }
    }

    /// Asks for a restart, because another node is waiting to get in.
    pub(super) fn make_room(&self) {
        match &self.kind {
            Kind::Vote(reporter) => reporter.make_room(),
            Kind::Healing(steward) => steward.make_room(),
        }
    }

    /// Waits briefly until the others have what they need from this node.
    pub(super) fn close(self) {
        match self.kind {
            Kind::Vote(reporter) => reporter.close(),
            Kind::Healing(steward) => steward.close(),
        }
    }
}
