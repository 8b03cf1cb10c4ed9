//! The engine behind its lock, and how callers wait on it.
//!
//! A waiting thread drives the engine for everyone. When it is time to sleep, one thread sleeps in
//! `epoll` and the others on a condition variable; whoever changes something wakes both kinds.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use c10d_control::node::Node;
use c10d_core::backend::{Deadline, GroupState, MAX_SLEEP, Ticket};
use c10d_core::call::Channel;
use c10d_core::failure::{Fault, Suspicion};
use c10d_core::{Error, Result};
use c10d_sys::process;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::engine::Engine;
use super::posted::{Finished, Posted};
use super::request::Transfer;
use crate::setup::PeerTable;
use crate::shm::{Neighbourhood, WaitPolicy};

/// How long the last group's close waits for peers to confirm that they have all that was sent.
const LINGER: Duration = Duration::from_secs(5);
/// A thread that never gets to sleep still looks at its deadline after this many rounds.
const ROUNDS_PER_CHECK: u32 = 256;
const KICK: u64 = u64::MAX;

/// A rank's end of the data plane.
pub(crate) struct Endpoint {
    pub(crate) node: Arc<Node>,
    pub(crate) peers: PeerTable,
    pub(crate) wait_policy: WaitPolicy,
    pub(crate) neighbourhood: Neighbourhood,
    pub(super) state: Mutex<State>,
    pub(super) epoll: Epoll,
    kick: EventFd,
    followers: Condvar,
    /// The progress thread waits here while it has nothing to do.
    pub(super) standby: Condvar,
}

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) posted: HashMap<Ticket, Posted>,
    /// Completions to run once the lock is released.
    pub(super) finished: Vec<Finished>,
    /// When the posted transfers' deadlines must next be looked at.
    pub(super) next_review: Option<Instant>,
    /// How many callers are driving the engine, and how many ever have.
    pub(super) callers: usize,
    pub(super) visits: u64,
    poller: Poller,
    pub(super) progress: Option<JoinHandle<()>>,
    pub(super) stopped: bool,
}

#[derive(PartialEq, Eq)]
enum Poller {
    None,
    Asleep,
    Kicked,
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

/// A caller's stay in the engine. Dropping it takes the caller's requests out, also in a panic.
pub(super) struct Visit<'a> {
    endpoint: &'a Arc<Endpoint>,
    pub(super) state: Locked<'a>,
    ids: SmallVec<[usize; 64]>,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        for &id in &self.ids {
            self.state.engine.remove(id);
        }
        self.state.callers -= 1;
        if !self.state.posted.is_empty() {
            self.endpoint.standby.notify_one();
        }
        self.endpoint.run_deferred(&mut self.state);
    }
}

impl Endpoint {
    pub(crate) fn new(node: Arc<Node>, peers: PeerTable) -> Result<Arc<Self>> {
        let poller = || {
            let (epoll, kick) = (
                Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
                EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            );
            epoll.add(&kick, EpollEvent::new(EpollFlags::EPOLLIN, KICK)).map(|()| (epoll, kick))
        };
        let (epoll, kick) =
            poller().map_err(|errno| Error::io("init: cannot create a poller", errno.into()))?;
        let state = State {
            engine: Engine::new(node.credentials.rank, node.credentials.world_size),
            posted: HashMap::new(),
            finished: Vec::new(),
            next_review: None,
            callers: 0,
            visits: 0,
            poller: Poller::None,
            progress: None,
            stopped: false,
        };
        Ok(Arc::new(Self {
            wait_policy: WaitPolicy::new(peers.crowded),
            neighbourhood: Neighbourhood::default(),
            node,
            peers,
            state: Mutex::new(state),
            epoll,
            kick,
            followers: Condvar::new(),
            standby: Condvar::new(),
        }))
    }

    pub(super) fn visit<'a>(self: &'a Arc<Self>) -> Visit<'a> {
        let mut state = self.state.lock();
        state.callers += 1;
        state.visits += 1;
        Visit { endpoint: self, state, ids: SmallVec::new() }
    }

    /// Runs the orders to completion, and reports each one's peer and length, in order.
    pub(crate) fn run<'a>(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
        transfers: impl Iterator<Item = Transfer<'a>>,
        mut report: impl FnMut(usize, usize),
    ) -> Result<(), Fault> {
        let mut visit = self.visit();
        let Visit { state, ids, .. } = &mut visit;
        if state.stopped || group.failure().is_some() {
            return Err(Fault::Poisoned);
        }
        for transfer in transfers {
            // SAFETY: only the lifetime changes. The engine uses the buffer under the lock alone,
            // and `visit` removes the request before this function returns or unwinds.
            ids.push(state.engine.start(
                unsafe { mem::transmute::<Transfer<'a>, Transfer<'static>>(transfer) },
                false,
            ));
        }
        let call_id = deadline.call_id;
        let mut complete = 0;
        let outcome = |state: &mut State| {
            let mut in_order = true;
            for &id in &ids[complete..] {
                match state.engine.ledger.requests[id].result(group, call_id) {
                    Some(Err(fault)) => return Some(Err(fault)),
                    Some(Ok((peer, len))) if in_order => {
                        report(peer, len);
                        complete += 1;
                    }
                    _ => in_order = false,
                }
            }
            in_order.then_some(Ok(()))
        };
        self.wait(state, outcome, |state| self.check(&mut state.engine, group, deadline, ids))
    }

    /// Consults a call's watch on behalf of its requests.
    pub(super) fn check(
        &self,
        engine: &mut Engine,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
        ids: &[usize],
    ) -> Result<Duration, Fault> {
        self.neighbourhood.check_lifelines(&*self.node);
        let (members, id) = (&group.identity.members, group.identity.id);
        let mut deserted = None;
        let limit = deadline.check(group, || {
            let mut ranks = Vec::new();
            for &request in ids
                .iter()
                .filter(|&&request| engine.ledger.requests[request].outcome.is_none())
                .collect::<Vec<_>>()
            {
                let transfer = engine.ledger.transfer(request);
                let channel = transfer.key.channel;
                let awaited: Vec<usize> = match transfer.peer {
                    Some(peer) => group.rank_of(peer).into_iter().collect(),
                    None => (0..group.size())
                        .filter(|&rank| rank != group.rank() && !engine.has_left(members[rank], id))
                        .collect(),
                };
                match awaited.first() {
                    Some(&rank) if channel != Channel::Setup => engine.probe(members[rank], id),
                    Some(_) => {}
                    None => deserted = (0..group.size()).find(|&rank| rank != group.rank()),
                }
                ranks.extend(awaited);
            }
            ranks.sort_unstable();
            ranks.dedup();
            ranks
        });
        // A receive from anyone, when everyone has left.
        deserted.map_or(limit, |rank| Err(Suspicion::Gone(rank).into()))
    }

    /// Drives the engine until `outcome` has one. `check` tells how long a sleep may last.
    pub(super) fn wait(
        self: &Arc<Self>,
        state: &mut Locked<'_>,
        mut outcome: impl FnMut(&mut State) -> Option<Result<(), Fault>>,
        mut check: impl FnMut(&mut State) -> Result<Duration, Fault>,
    ) -> Result<(), Fault> {
        let (mut backoff, mut is_drowsy, mut rounds) = (self.wait_policy.backoff(), false, 0u32);
        loop {
            let moved = state.engine.progress(&self.epoll);
            self.run_deferred(state);
            if let Some(outcome) = outcome(state) {
                return outcome;
            }
            if moved {
                (backoff, is_drowsy, rounds) =
                    (self.wait_policy.backoff(), false, rounds.wrapping_add(1));
                if rounds % ROUNDS_PER_CHECK == 0 {
                    check(state)?;
                }
                MutexGuard::bump(state);
            } else if is_drowsy {
                // The lock has been held since `outcome`, so no news can slip by.
                let limit = check(state)?;
                if !state.engine.ledger.changed {
                    self.sleep(state, Some(limit));
                    process::after_sleep().inspect(|hook| MutexGuard::unlocked(state, hook));
                }
            } else {
                is_drowsy = !MutexGuard::unlocked(state, || backoff.snooze());
            }
        }
    }

    /// Sleeps until something happens on a link or another thread changes something.
    pub(super) fn sleep(&self, state: &mut Locked<'_>, limit: Option<Duration>) {
        if state.poller != Poller::None {
            self.followers.wait_for(state, limit.unwrap_or(MAX_SLEEP));
            return;
        }
        // Even with work in hand it polls, or a busy ring could hide the sockets for ever.
        let limit = if state.engine.arm_wakeup(&self.epoll) { limit } else { Some(Duration::ZERO) };
        let timeout = limit.map_or(EpollTimeout::NONE, |limit| {
            EpollTimeout::from(limit.min(MAX_SLEEP).as_micros().div_ceil(1000) as u16)
        });
        let mut events = [EpollEvent::empty(); 64];
        state.poller = Poller::Asleep;
        // A signal ends the sleep early, and the caller loops.
        let count =
            MutexGuard::unlocked(state, || self.epoll.wait(&mut events, timeout).unwrap_or(0));
        if mem::replace(&mut state.poller, Poller::None) == Poller::Kicked {
            let _ = self.kick.read();
        }
        state.engine.sweep(
            |rank| events[..count].iter().any(|event| event.data() == rank as u64),
            &self.epoll,
        );
        self.followers.notify_all();
    }

    /// Acts on what the engine has left to do: calls, wake-ups and completions.
    ///
    /// It may release the lock for a while, but never after the last thing it looks at.
    pub(super) fn run_deferred(self: &Arc<Self>, state: &mut Locked<'_>) {
        loop {
            while let Some(rank) = state.engine.to_dial.pop() {
                self.dial(rank);
            }
            state.collect_ended();
            if mem::take(&mut state.engine.ledger.changed) {
                self.followers.notify_all();
                if state.poller == Poller::Asleep && self.kick.write(1).is_ok() {
                    state.poller = Poller::Kicked;
                }
            }
            if state.finished.is_empty() {
                return;
            }
            let finished = mem::take(&mut state.finished);
            MutexGuard::unlocked(state, || finished.into_iter().for_each(Finished::deliver));
        }
    }

    /// Changes the state from outside a wait.
    pub(super) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let value = change(&mut state);
        state.engine.ledger.changed = true;
        self.run_deferred(&mut state);
        value
    }

    /// Starts taking a group's messages. Its failure will wake its waiters and end what it posted.
    pub(crate) fn open_group(self: &Arc<Self>, group: &GroupState) {
        let (endpoint, id) = (Arc::downgrade(self), group.identity.id);
        self.state.lock().engine.open_group(id);
        group.on_failure(move || {
            endpoint
                .upgrade()
                .into_iter()
                .for_each(|endpoint| endpoint.update(|state| state.fail_posted(id)))
        });
    }

    /// Forgets a group. With the last one, the endpoint shuts down.
    pub(crate) fn close_group(self: &Arc<Self>, group: &GroupState, is_clean: bool) {
        let progress = self.update(|state| {
            state.engine.close_group(
                group.identity.id,
                if is_clean { &group.identity.members } else { &[] },
            );
            let is_last =
                state.engine.ledger.groups.is_empty() && !mem::replace(&mut state.stopped, true);
            is_last.then(|| state.progress.take())
        });
        let Some(progress) = progress else { return };
        self.standby.notify_one();
        progress.into_iter().for_each(process::join);

        let (mut visit, until) = (self.visit(), Instant::now() + LINGER);
        visit.state.engine.finish();
        while let Some(left) = until
            .checked_duration_since(Instant::now())
            .filter(|_| visit.state.engine.is_delivering())
        {
            self.sleep(&mut visit.state, Some(left));
        }
        visit.state.engine.end_all(&self.epoll);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}
