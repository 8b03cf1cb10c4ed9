//! How the nodes agree on the outcome of an attempt.
//!
//! Compare-and-set picks the first failure, and the verdict: either a node says that the job must
//! stop, or the last node to end gives its own outcome. Node 0 and each other node watch one
//! another's heartbeat, because a host that vanishes closes no connection. Once node 0 is
//! silent, all watch all.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Context;
use c10d::store::{Store, TcpStore};
use c10d_bootstrap::launch::Master;
use serde::{Deserialize, Serialize};

use super::Roll;
use crate::run::args::{Args, OnFailure};
use crate::run::supervisor::{self, Event};

/// An attempt has this key once a node is gone.
pub(super) const BROKEN: &str = "broken";
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long the node with the store stays for the others to read the verdict.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::run) struct Failure {
    /// `None` if it was a node's.
    pub(in crate::run) rank: Option<usize>,
    /// As in "rank 1 on HOST exited with code 7".
    pub(in crate::run) text: String,
    pub(in crate::run) code: u8,
}

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::run) enum Verdict {
    Succeeded,
    Failed(Failure),
    /// A node is gone, so there can be no restart.
    Broken(Failure),
}

pub(in crate::run) enum News {
    Verdict(Verdict),
    /// This node has lost the others, for this reason.
    CutOff(String),
}

enum Report {
    RankFailed(Failure),
    NodeGone(usize, Failure),
    Ended { well: bool },
}

/// A node's line to the others during one attempt. Nothing on it blocks.
pub(in crate::run) struct Line {
    node: usize,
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
    owned: Option<Arc<TcpStore>>,
}

impl Line {
    pub(in crate::run) fn open(
        roll: &Roll,
        args: &Args,
        events: Sender<Event>,
    ) -> io::Result<Self> {
        let vote = Arc::new(OutcomeVote {
            store: roll.store.clone(),
            node: roll.node,
            nodes: args.nnodes,
            on_failure: args.on_failure,
            may_restart: roll.restarts < args.max_restarts,
            owned: roll.owned.clone(),
            silence_limit: args.node_timeout.max(HEARTBEAT * 3),
        });
        let cut_off = |error: anyhow::Error| Event::News(News::CutOff(error.to_string()));
        let (watcher, news) = (vote.clone(), events.clone());
        supervisor::spawn("watch", move || {
            let _ = news.send(
                watcher.watch().map_or_else(cut_off, |verdict| Event::News(News::Verdict(verdict))),
            );
        })?;
        let ((reports, inbox), (busy, done), serves) =
            (mpsc::channel(), mpsc::channel(), roll.serves);
        supervisor::spawn("report", move || {
            // After a failure here the store is gone, which the watcher finds out too, or it is full.
            if let Err(error) = inbox.into_iter().try_for_each(|report| vote.report(report)) {
                let _ = events.send(cut_off(error));
            } else if serves && vote.store.check(&["verdict"]).unwrap_or(false) {
                let _ = vote.store.barrier("told", vote.nodes + 1, FAREWELL);
            }
            drop(busy);
        })?;
        Ok(Self { node: roll.node, reports, done })
    }

    pub(in crate::run) fn rank_failed(&self, failure: Failure) {
        let _ = self.reports.send(Report::RankFailed(failure));
    }

    /// This node's last rank has ended.
    pub(in crate::run) fn ended(&self, well: bool) {
        let _ = self.reports.send(Report::Ended { well });
    }

    /// This node was told to stop.
    pub(in crate::run) fn leaving(&self, failure: Failure) {
        let _ = self.reports.send(Report::NodeGone(self.node, failure));
    }

    /// Waits briefly until the others have what they need from this node.
    pub(in crate::run) fn close(self) {
        drop(self.reports);
        let _ = self.done.recv_timeout(FAREWELL + HEARTBEAT);
    }
}

impl OutcomeVote {
    /// Proposes a value for `key`, and returns the first that was proposed.
    fn propose<T: Serialize + for<'de> Deserialize<'de>>(
        &self,
        key: &str,
        value: &T,
    ) -> anyhow::Result<T> {
        Ok(serde_json::from_slice(&self.store.compare_set(
            key,
            b"",
            &serde_json::to_vec(value)?,
        )?)?)
    }

    fn read<T: for<'de> Deserialize<'de>>(&self, key: &str) -> anyhow::Result<Option<T>> {
        Ok(self.store.get(key)?.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    }

    fn report(&self, report: Report) -> anyhow::Result<()> {
        let stops = self.on_failure == OnFailure::Stop;
        match report {
            Report::RankFailed(failure) => {
                let first = self.propose("first", &failure)?;
                stops
                    .then(|| self.propose("verdict", &Verdict::Failed(first)))
                    .transpose()
                    .map(drop)
            }
            Report::NodeGone(node, failure) => {
                self.store.set(BROKEN, b"")?;
                let first = self.propose("first", &failure)?;
                if stops {
                    self.propose("verdict", &Verdict::Broken(first)).map(drop)
                } else {
                    self.end(node, false)
                }
            }
            Report::Ended { well } => self.end(self.node, well),
        }
    }

    fn end(&self, node: usize, well: bool) -> anyhow::Result<()> {
        let is_news = self.store.add(&format!("ended/{node}"), 1)? == 1;
        if is_news && self.store.add("ended", 1)? == self.nodes as i64 {
            let verdict = match self.read("first")?.filter(|_| !well) {
                None => Verdict::Succeeded,
                Some(first) if self.store.check(&[BROKEN])? => Verdict::Broken(first),
                Some(first) => Verdict::Failed(first),
            };
            self.propose("verdict", &verdict)?;
        }
        Ok(())
    }

    fn watch(&self) -> anyhow::Result<Verdict> {
        let unheard = |node| (node, (None, Instant::now()));
        let others = || (1..self.nodes).filter(|&node| node != self.node).map(unheard).collect();
        let mut heard: BTreeMap<usize, _> =
            if self.node == 0 { others() } else { [unheard(0)].into() };
        while !self
            .store
            .wait(&["verdict"], if self.nodes == 1 { Duration::MAX } else { HEARTBEAT })?
        {
            self.store.add(&format!("beat/{}", self.node), 1)?;
            let keys: Vec<String> = heard.keys().map(|node| format!("beat/{node}")).collect();
            let beats =
                self.store.multi_get(&keys.iter().map(String::as_str).collect::<Vec<_>>())?;
            for (last, beat) in heard.values_mut().zip(beats).filter(|(last, beat)| last.0 != *beat)
            {
                *last = (beat, Instant::now());
            }
            let silent = heard.extract_if(.., |_, (_, when)| when.elapsed() > self.silence_limit);
            for (node, _) in silent.collect::<Vec<_>>() {
                if node == 0 {
                    heard = others();
                }
                let text =
                    format!("node {node} has been silent for {} s", self.silence_limit.as_secs());
                self.report(Report::NodeGone(node, Failure { rank: None, text, code: 1 }))?;
            }
        }
        let verdict = self.read("verdict")?.context("the verdict has vanished from the store")?;
        // This node's next launcher may come while the store is still here.
        if !(self.may_restart && matches!(verdict, Verdict::Failed(_))) {
            let _ = self.owned.as_ref().map(|store| store.set(Master::ENDING, b""));
        }
        // The store may go as soon as it has counted this.
        let _ = self.store.barrier("told", self.nodes + 1, Duration::ZERO);
        Ok(verdict)
    }
}
