//! `--nnodes MIN:MAX`: which launchers take part in the next attempt.
//!
//! Musters are numbered. A launcher enrols in the first that is open, and compare-and-set picks one
//! list of nodes to close it. Every launcher has a heartbeat, so that nobody waits for one that has
//! vanished, and no muster closes while a node of the last is still running.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use anyhow::bail;
use c10d::store::Store;
use c10d_sys::countdown::Countdown;
use c10d_sys::secret;
use c10d_sys::wait_notice::WaitNotice;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::run::args::{Args, Nodes};
use crate::run::supervisor;

const HEARTBEAT: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(100);
/// A launcher is known to be there if its heartbeat is no older.
const FRESH: Duration = Duration::from_secs(1);
/// A launcher is taken for gone after this much silence, at least.
const LEAST_SILENCE: Duration = Duration::from_secs(3);
/// A job is taken for gone once all its launchers have been silent for this long.
const JOB_SILENCE: Duration = Duration::from_secs(30);
/// The number of a muster that is open, or has only just closed.
const CURRENT: &str = "muster";

#[derive(Serialize, Deserialize)]
enum Line {
    /// Nodes are numbered by this key, and then as they came.
    Enrolled(u64, (bool, Option<usize>)),
    Left {
        id: u64,
        is_job_over: bool,
    },
}

pub(in crate::run) struct Muster {
    store: Arc<dyn Store>,
    id: u64,
    size: Nodes,
    key: (bool, Option<usize>),
    last_call: Duration,
    node_timeout: Duration,
    /// The muster that this launcher is enrolled in, or is to enrol in next.
    number: Mutex<Option<u64>>,
}

pub(super) enum Mustered<T> {
    Chosen {
        node: usize,
        nodes: usize,
        came: usize,
        went: usize,
    },
    /// The job that this launcher was waiting to get into has ended.
    Unneeded,
    Interrupted(T),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Here,
    Unsure,
    Gone,
}

/// The heartbeats that one thread has seen.
#[derive(Default)]
struct Pulses(BTreeMap<u64, Pulse>);

struct Pulse {
    counter: Option<Vec<u8>>,
    has_changed: bool,
    /// Runs from the last change, or from the first look.
    fresh: Countdown,
}

impl Pulses {
    fn take(&mut self, store: &dyn Store, id: u64, silence: Duration) -> c10d::Result<Presence> {
        let counter = store.get(&format!("alive/{id}"))?;
        let pulse =
            |counter, has_changed| Pulse { counter, has_changed, fresh: Countdown::start(FRESH) };
        let last = self.0.entry(id).or_insert_with(|| pulse(counter.clone(), false));
        if last.counter != counter {
            *last = pulse(counter, true);
        }
        Ok(match last.fresh.elapsed() {
            _ if last.has_changed && !last.fresh.is_over() => Presence::Here,
            quiet if quiet >= silence => Presence::Gone,
            _ => Presence::Unsure,
        })
    }
}

/// What the launchers have written for one muster.
#[derive(Default)]
struct Sheet {
    /// In the order of their numbers, and without those that have left.
    enrolled: Vec<u64>,
    left: Vec<u64>,
    is_job_over: bool,
}

impl Muster {
    /// Starts the heartbeat, which lasts as long as the muster.
    pub(super) fn open(
        store: Arc<dyn Store>,
        args: &Args,
        serves: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let muster = Arc::new(Self {
            store,
            id: secret::nonce()? as u64,
            size: args.nnodes,
            key: (!serves, args.node_rank),
            last_call: args.last_call(),
            node_timeout: args.node_timeout(),
            number: Mutex::default(),
        });
        let beating = Arc::downgrade(&muster);
        supervisor::spawn("heartbeat", move || {
            let beat =
                |muster: Arc<Self>| drop(muster.store.add(&format!("alive/{}", muster.id), 1));
            while Weak::upgrade(&beating).map(beat).is_some() {
                thread::sleep(HEARTBEAT);
            }
        })?;
        Ok(muster)
    }

    fn write(&self, number: u64, line: &Line) -> anyhow::Result<()> {
        Ok(self.store.append(&format!("{CURRENT}/{number}/sheet"), &serde_json::to_vec(line)?)?)
    }

    fn sheet(&self, number: u64, previous: &[u64]) -> anyhow::Result<Sheet> {
        let bytes = self.store.get(&format!("{CURRENT}/{number}/sheet"))?.unwrap_or_default();
        let (mut sheet, mut enrolled) = (Sheet::default(), Vec::new());
        for line in serde_json::Deserializer::from_slice(&bytes).into_iter() {
            match line? {
                Line::Enrolled(id, key) => enrolled.push((id, key)),
                Line::Left { id, is_job_over } => {
                    sheet.left.push(id);
                    sheet.is_job_over |= is_job_over;
                }
            }
        }
        let place = |id| previous.iter().position(|&it| it == id).unwrap_or(usize::MAX);
        enrolled.sort_by_key(|&(id, (is_client, node_rank))| (is_client, place(id), node_rank));
        sheet.enrolled =
            enrolled.into_iter().map(|(id, _)| id).filter(|id| !sheet.left.contains(id)).collect();
        Ok(sheet)
    }

    /// The nodes of a muster that has closed.
    fn nodes(&self, number: Option<u64>) -> anyhow::Result<Option<Vec<u64>>> {
        let Some(number) = number else { return Ok(None) };
        let bytes = self.store.get(&format!("{CURRENT}/{number}/nodes"))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    }

    /// Waits until this launcher is in an attempt, unless `interrupt` finds something better.
    pub(super) fn gather<T>(
        &self,
        interrupt: impl Fn() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<Mustered<T>> {
        let known = *self.number.lock();
        let mut number =
            known.map_or_else(|| self.store.add(CURRENT, 0).map(|it| it as u64), Ok)?;
        loop {
            *self.number.lock() = Some(number);
            let previous = self.nodes(number.checked_sub(1))?.unwrap_or_default();
            let nodes = match self.attend(number, &previous, &interrupt)? {
                Ok(nodes) => nodes,
                Err(outcome) => return Ok(outcome),
            };
            self.store.compare_set(
                CURRENT,
                number.to_string().as_bytes(),
                (number + 1).to_string().as_bytes(),
            )?;
            number += 1;
            if let Some(node) = nodes.iter().position(|&id| id == self.id) {
                *self.number.lock() = Some(number);
                let came = nodes.iter().filter(|id| !previous.contains(id)).count();
                let went = previous.iter().filter(|id| !nodes.contains(id)).count();
                return Ok(Mustered::Chosen { node, nodes: nodes.len(), came, went });
            }
        }
    }

    /// Enrols in a muster, and returns its nodes.
    fn attend<T>(
        &self,
        number: u64,
        previous: &[u64],
        interrupt: impl Fn() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<Result<Vec<u64>, Mustered<T>>> {
        let Nodes { least, most } = self.size;
        self.write(number, &Line::Enrolled(self.id, self.key))?;
        let (mut pulses, mut notice) = (Pulses::default(), WaitNotice::start());
        let mut patience = Countdown::start(self.node_timeout);
        let mut last_call = None;
        let mut is_spare = false;
        loop {
            let nodes = match self.nodes(Some(number)) {
                // The job's own store ends with the job.
                Err(_) if is_spare => return Ok(Err(Mustered::Unneeded)),
                nodes => nodes?,
            };
            if let Some(nodes) = nodes {
                return Ok(Ok(nodes));
            } else if let Some(reason) = interrupt()? {
                self.leave(false)?;
                return Ok(Err(Mustered::Interrupted(reason)));
            }
            let sheet = self.sheet(number, previous)?;
            if is_spare && sheet.is_job_over {
                self.leave(false)?;
                return Ok(Err(Mustered::Unneeded));
            }
            let is_restart = previous.iter().any(|id| sheet.enrolled.contains(id));
            let node_silence = self.last_call.max(LEAST_SILENCE);
            let silence =
                if is_restart { node_silence } else { JOB_SILENCE.min(self.node_timeout) };
            let (mut here, mut awaited, mut is_running) = (Vec::new(), false, false);
            for &id in &sheet.enrolled {
                let presence = if id == self.id {
                    Presence::Here
                } else {
                    pulses.take(&*self.store, id, node_silence)?
                };
                here.extend((presence == Presence::Here).then_some(id));
                awaited |= presence == Presence::Unsure;
            }
            for &id in previous
                .iter()
                .filter(|id| !sheet.enrolled.contains(id) && !sheet.left.contains(id))
            {
                let presence = pulses.take(&*self.store, id, silence)?;
                is_running |= presence == Presence::Here;
                awaited |= presence != Presence::Gone;
            }
            if is_running && !is_restart {
                // There is no limit on how long a spare waits.
                (is_spare, patience) = (true, Countdown::start(self.node_timeout));
            }
            is_spare &= !is_restart;

            let has_enough = here.len() >= least;
            let last_call =
                has_enough.then(|| *last_call.get_or_insert(Countdown::start(self.last_call)));
            let is_due =
                here.len() >= most || is_restart || last_call.is_some_and(Countdown::is_over);
            if has_enough && is_due && !awaited {
                here.truncate(most);
                let key = format!("{CURRENT}/{number}/nodes");
                self.store.compare_set(&key, b"", &serde_json::to_vec(&here)?)?;
                continue;
            }
            let whom = || match is_spare {
                true => "room in the job, which is running".into(),
                false => format!("more nodes: {} of at least {least} have come", here.len()),
            };
            if patience.is_over() {
                self.leave(false)?;
                bail!("timed out waiting for {}", whom());
            }
            notice.tick(whom);
            thread::sleep(POLL);
        }
    }

    /// Tells the next muster not to wait for this launcher.
    pub(in crate::run) fn leave(&self, is_job_over: bool) -> anyhow::Result<()> {
        let number = *self.number.lock();
        number.map_or(Ok(()), |number| self.write(number, &Line::Left { id: self.id, is_job_over }))
    }

    /// During an attempt: waits until a launcher outside it is waiting, for as long as `is_wanted`.
    pub(in crate::run) fn await_newcomer(
        &self,
        is_wanted: impl Fn() -> bool,
    ) -> anyhow::Result<bool> {
        let number = self.number.lock().unwrap_or_default();
        let running = self.nodes(number.checked_sub(1))?.unwrap_or_default();
        let mut pulses = Pulses::default();
        while running.len() < self.size.most && is_wanted() {
            for id in
                self.sheet(number, &[])?.enrolled.into_iter().filter(|id| !running.contains(id))
            {
                if pulses.take(&*self.store, id, LEAST_SILENCE)? == Presence::Here {
                    return Ok(true);
                }
            }
            thread::sleep(HEARTBEAT);
        }
        Ok(false)
    }
}
