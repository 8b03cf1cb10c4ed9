//! How the nodes agree on the outcome of an attempt.
//!
//! The first failure and the verdict are each picked by compare-and-set. The verdict comes either
//! from a node that says that the job must stop, or from the last node to end, which gives its own
//! outcome.
//!
//! A host that vanishes closes no connection, so nodes watch heartbeats: node 0 watches every other
//! node, and those watch node 0. Once node 0 is silent, they all watch each other.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::Context;
use c10d::store::{Store, TcpStore};
use c10d_bootstrap::launch::Master;
use c10d_sys::countdown::Countdown;
use serde::{Deserialize, Serialize};

use super::Round;
use crate::run::args::{Args, OnFailure};
use crate::run::outcome::{Failure, News, Verdict};
use crate::run::supervisor::{self, Event};

/// An attempt has this key once a node is gone.
pub(super) const BROKEN: &str = "broken";
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long the node with the store stays for the others to read the verdict. It leaves as soon as
/// all have. That takes each about ten round trips, and perhaps a new connection.
const LINGER: Duration = Duration::from_secs(10);
/// The same if a node is gone. That one may never read it, so all of this time is spent.
const LINGER_WHEN_BROKEN: Duration = Duration::from_secs(3);
/// How long a node stays for its last reports to reach the store.
const REPORT_LIMIT: Duration = Duration::from_secs(3);

enum Report {
    RankFailed(Failure),
    NodeGone(usize, Failure),
    Ended { succeeded: bool },
    NodeWaiting,
}

/// Reports this node's events to the others during one attempt. A thread of its own talks to the
/// store, so no report blocks.
pub(in crate::run) struct Reporter {
    vote: Arc<OutcomeVote>,
    serves: bool,
    reports: Sender<Report>,
    done: Receiver<()>,
}

struct OutcomeVote {
    store: Arc<dyn Store>,
    node: usize,
    nodes: usize,
    on_failure: OnFailure,
    silence_limit: Duration,
    may_restart: bool,
    may_resize: bool,
    owned: Option<Arc<TcpStore>>,
    /// Whether this node has read a verdict that ends the job, so that no report matters any more.
    is_final: AtomicBool,
}

/// The last that was seen of another node's heartbeat.
struct Heartbeat {
    /// The node's counter, as the store holds it.
    counter: Option<Vec<u8>>,
    /// Starts again whenever the counter changes.
    silence: Countdown,
}

impl Reporter {
    pub(in crate::run) fn open(
        round: &Round,
        args: &Args,
        events: Sender<Event>,
    ) -> io::Result<Self> {
        let vote = Arc::new(OutcomeVote {
            store: round.store.clone(),
            node: round.node,
            nodes: round.nodes,
            on_failure: args.on_failure,
            may_restart: round.restarts < args.max_restarts,
            may_resize: args.nnodes.is_range(),
            owned: round.owned.clone(),
            is_final: AtomicBool::new(false),
            silence_limit: args.node_timeout().max(HEARTBEAT * 3),
        });
        let cut_off = |error: anyhow::Error| Event::News(News::CutOff(error.to_string()));

        let watcher = vote.clone();
        let watcher_events = events.clone();
        supervisor::spawn("watch", move || {
            let event = match watcher.watch() {
                Ok(verdict) => Event::News(News::Verdict(verdict)),
                Err(error) => cut_off(error),
            };
            let _ = watcher_events.send(event);
        })?;

        let (reports, inbox) = mpsc::channel();
        let (busy, done) = mpsc::channel();
        let serves = round.serves;
        let reporter = Self { vote: vote.clone(), serves, reports, done };
        supervisor::spawn("report", move || {
            // A report fails if the store is gone, which the watcher finds out too, or is full.
            if let Err(error) = inbox.into_iter().try_for_each(|report| vote.report(report)) {
                let _ = events.send(cut_off(error));
            } else if serves && vote.store.check(&["verdict"]).unwrap_or(false) {
                let is_broken = vote.store.check(&[BROKEN]).unwrap_or(true);
                let linger = if is_broken { LINGER_WHEN_BROKEN } else { LINGER };
                let _ = vote.store.barrier("told", vote.nodes + 1, linger);
            }
            drop(busy);
        })?;
        Ok(reporter)
    }

    pub(in crate::run) fn rank_failed(&self, failure: Failure) {
        let _ = self.reports.send(Report::RankFailed(failure));
    }

    /// This node's last rank has ended.
    pub(in crate::run) fn ended(&self, succeeded: bool) {
        let _ = self.reports.send(Report::Ended { succeeded });
    }

    /// This node was told to stop.
    pub(in crate::run) fn leaving(&self, failure: Failure) {
        let _ = self.reports.send(Report::NodeGone(self.vote.node, failure));
    }

    /// Another node is waiting to get in.
    pub(in crate::run) fn make_room(&self) {
        let _ = self.reports.send(Report::NodeWaiting);
    }

    /// Waits briefly until the others have what they need from this node.
    pub(in crate::run) fn close(self) {
        drop(self.reports);
        let limit = match self.serves {
            true => LINGER + REPORT_LIMIT,
            // The store may have stopped, and a late report would take seconds to find that out.
            false if self.vote.is_final.load(Ordering::Relaxed) => return,
            false => REPORT_LIMIT,
        };
        let _ = self.done.recv_timeout(limit);
    }
}

impl OutcomeVote {
    /// Proposes a value for `key`, and returns the first that was proposed.
    fn propose<T: Serialize + for<'de> Deserialize<'de>>(
        &self,
        key: &str,
        value: &T,
    ) -> anyhow::Result<T> {
        let first = self.store.compare_set(key, b"", &serde_json::to_vec(value)?)?;
        Ok(serde_json::from_slice(&first)?)
    }

    fn read<T: for<'de> Deserialize<'de>>(&self, key: &str) -> anyhow::Result<Option<T>> {
        let Some(bytes) = self.store.get(key)? else { return Ok(None) };
        Ok(Some(serde_json::from_slice(&bytes)?))
    }

    fn report(&self, report: Report) -> anyhow::Result<()> {
        let stops = self.on_failure == OnFailure::Stop;
        match report {
            Report::RankFailed(failure) => {
                let first = self.propose("first", &failure)?;
                if stops {
                    self.propose("verdict", &Verdict::Failed(first))?;
                }
            }
            Report::NodeGone(node, failure) => {
                self.store.set(BROKEN, b"")?;
                let first = self.propose("first", &failure)?;
                if stops {
                    self.propose("verdict", &Verdict::Broken(first))?;
                } else {
                    self.count_ended(node, false)?;
                }
            }
            Report::Ended { succeeded } => self.count_ended(self.node, succeeded)?,
            Report::NodeWaiting => drop(self.propose("verdict", &Verdict::Resized)?),
        }
        Ok(())
    }

    /// Counts `node` as ended, once. If it is the last, its outcome is proposed as the verdict.
    fn count_ended(&self, node: usize, succeeded: bool) -> anyhow::Result<()> {
        let is_first_report = self.store.add(&format!("ended/{node}"), 1)? == 1;
        if is_first_report && self.store.add("ended", 1)? == self.nodes as i64 {
            let verdict = match self.read("first")?.filter(|_| !succeeded) {
                None => Verdict::Succeeded,
                Some(first) if self.store.check(&[BROKEN])? => Verdict::Broken(first),
                Some(first) => Verdict::Failed(first),
            };
            self.propose("verdict", &verdict)?;
        }
        Ok(())
    }

    fn watch(&self) -> anyhow::Result<Verdict> {
        let heartbeat =
            |counter| Heartbeat { counter, silence: Countdown::start(self.silence_limit) };
        let unheard = |node| (node, heartbeat(None));
        let others = || (1..self.nodes).filter(|&node| node != self.node).map(unheard).collect();
        let mut watched: BTreeMap<usize, Heartbeat> =
            if self.node == 0 { others() } else { [unheard(0)].into() };
        let interval = if self.nodes == 1 { Duration::MAX } else { HEARTBEAT };
        while !self.store.wait(&["verdict"], interval)? {
            self.store.add(&format!("beat/{}", self.node), 1)?;
            let keys: Vec<String> = watched.keys().map(|node| format!("beat/{node}")).collect();
            let keys: Vec<&str> = keys.iter().map(String::as_str).collect();
            let counters = self.store.multi_get(&keys)?;
            for (last, counter) in watched.values_mut().zip(counters) {
                if last.counter != counter {
                    *last = heartbeat(counter);
                }
            }
            let silent: Vec<_> = watched.extract_if(.., |_, last| last.silence.is_over()).collect();
            for (node, _) in silent {
                if node == 0 {
                    watched = others();
                }
                let text =
                    format!("node {node} has been silent for {} s", self.silence_limit.as_secs());
                self.report(Report::NodeGone(node, Failure { rank: None, text, code: 1 }))?;
            }
        }
        let verdict = self.read("verdict")?.context("the verdict has vanished from the store")?;
        let will_restart = match verdict {
            Verdict::Succeeded => false,
            Verdict::Failed(_) => self.may_restart || self.may_resize,
            Verdict::Broken(_) | Verdict::Resized => self.may_resize,
        };
        self.is_final.store(!will_restart, Ordering::Relaxed);
        // This node's next launcher may come while the store is still up, and must not join it.
        if !will_restart && let Some(store) = &self.owned {
            let _ = store.set(Master::ENDING, b"");
        }
        // This comes last: the store's server may stop as soon as it has counted this node.
        let _ = self.store.barrier("told", self.nodes + 1, Duration::ZERO);
        Ok(verdict)
    }
}
