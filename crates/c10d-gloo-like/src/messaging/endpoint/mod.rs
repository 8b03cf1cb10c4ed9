//! The engine behind its lock, and the blocking calls on it.

#![allow(unsafe_code)]

mod close;
mod confirm;
mod dial;
mod express;
mod flight;
mod inbox;
mod mail;
mod posted;
mod progress;
mod wait;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use c10d_core::backend::{Control, Deadline, GroupState, Posted, Ticket};
use c10d_core::call::{Channel, Op};
use c10d_core::failure::{Fault, Suspicion};
use c10d_core::{Error, Result, Status};
use mio::{Events, Poll, Waker};
use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

pub(crate) use self::flight::Flight;
use self::mail::{Mail, Mailbox};
use self::posted::Pending;
use self::wait::{EVENTS, Poller, WAKER};
use self::watch::Watch;
use super::engine::Engine;
use super::request::Transfer;
use crate::rank::RankContext;

/// A rank's end of the data plane.
pub(crate) struct Endpoint {
    pub(crate) rank: Arc<RankContext>,
    pub(crate) mailbox: Arc<Mailbox>,
    state: Mutex<State>,
    /// Threads that must sleep while another has the poller wait here.
    followers: Condvar,
}

struct State {
    engine: Engine,
    posted: HashMap<Ticket, Pending>,
    watch: Watch,
    /// Completions to run once the lock is released.
    finished: Vec<(Posted, Result<Status, Fault>)>,
    /// When the posted transfers' deadlines must next be checked.
    next_deadline_check: Option<Instant>,
    /// How many callers are driving the engine now.
    callers: usize,
    /// How often a caller has entered the engine. The progress thread watches this to see activity.
    entries: u64,
    /// How many transfers have tried the express path, which drives nothing else.
    expressed: u64,
    poller: Poller,
    progress: Option<JoinHandle<()>>,
    stopped: bool,
}

type Locked<'a> = MutexGuard<'a, State>;

/// Holds the lock for a caller that drives the engine. Dropping it removes the caller's requests,
/// also in a panic.
struct CallerGuard<'a> {
    endpoint: &'a Arc<Endpoint>,
    state: Locked<'a>,
    ids: SmallVec<[usize; 64]>,
}

impl Drop for CallerGuard<'_> {
    fn drop(&mut self) {
        for &id in &self.ids {
            self.state.engine.remove(id);
        }
        self.state.callers -= 1;
        if !self.state.posted.is_empty() {
            self.endpoint.mailbox.standby.notify_one();
        }
        self.endpoint.run_deferred(&mut self.state);
    }
}

impl Endpoint {
    pub(crate) fn new(rank: RankContext) -> Result<Arc<Self>> {
        let no_poller = |error| Error::io("init: cannot create a poller", error);
        let poll = Poll::new().map_err(no_poller)?;
        let waker = Waker::new(poll.registry(), WAKER).map_err(no_poller)?;
        let registry = poll.registry().try_clone().map_err(no_poller)?;
        let credentials = rank.node.credentials();
        let state = State {
            engine: Engine::new(credentials.rank, credentials.world_size, registry),
            posted: HashMap::new(),
            watch: Watch::new(),
            finished: Vec::new(),
            next_deadline_check: None,
            callers: 0,
            entries: 0,
            expressed: 0,
            poller: Poller::Free(poll, Events::with_capacity(EVENTS)),
            progress: None,
            stopped: false,
        };
        Ok(Arc::new(Self {
            rank: Arc::new(rank),
            mailbox: Arc::new(Mailbox::new(waker)),
            state: Mutex::new(state),
            followers: Condvar::new(),
        }))
    }

    fn enter<'a>(self: &'a Arc<Self>) -> CallerGuard<'a> {
        let mut state = self.state.lock();
        state.callers += 1;
        state.entries += 1;
        CallerGuard { endpoint: self, state, ids: SmallVec::new() }
    }

    /// Runs the transfers to completion, and reports each one's peer and length, in order.
    pub(crate) fn run<'a>(
        self: &Arc<Self>,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
        transfers: impl Iterator<Item = Transfer<'a>>,
        report: impl FnMut(usize, usize),
    ) -> Result<(), Fault> {
        self.run_entered(self.enter(), group, deadline, transfers, report)
    }

    #[inline(always)]
    fn run_entered<'a>(
        self: &Arc<Self>,
        mut guard: CallerGuard<'_>,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
        transfers: impl Iterator<Item = Transfer<'a>>,
        mut report: impl FnMut(usize, usize),
    ) -> Result<(), Fault> {
        let CallerGuard { state, ids, .. } = &mut guard;
        if state.stopped || group.failure().is_some() {
            return Err(Fault::Poisoned);
        }
        for transfer in transfers {
            // SAFETY: only the lifetime changes. The engine uses the buffer only under the lock,
            // and dropping `guard` removes the request before this function returns or unwinds.
            let transfer = unsafe { mem::transmute::<Transfer<'a>, Transfer<'static>>(transfer) };
            ids.push(state.engine.start(transfer, false));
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

    /// Consults a call's deadline on behalf of its requests, and probes the peers that they wait
    /// for.
    fn check(
        &self,
        engine: &mut Engine,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
        ids: &[usize],
    ) -> Result<Duration, Fault> {
        self.check_waits(engine, group, deadline, |engine| {
            let requests = ids.iter().map(|&id| &engine.ledger.requests[id]);
            let open = requests.filter(|request| request.ending.is_none());
            open.map(|request| (request.transfer.key.channel, request.transfer.peer)).collect()
        })
    }

    /// `waits` lists what is awaited: a channel, and a peer or any.
    fn check_waits(
        &self,
        engine: &mut Engine,
        group: &Arc<GroupState>,
        deadline: &mut Deadline,
        waits: impl FnOnce(&Engine) -> Vec<(Channel, Option<usize>)>,
    ) -> Result<Duration, Fault> {
        self.rank.check_lifelines();
        let members = &group.identity.members;
        let group_id = group.identity.id;
        let others = || (0..group.size()).filter(|&rank| rank != group.rank());
        // Set if a receive is from any rank, and all other ranks have left.
        let mut is_alone = false;
        let limit = deadline.check(group, || {
            let mut ranks = Vec::new();
            for (channel, peer) in waits(engine) {
                let awaited: Vec<usize> = match peer {
                    Some(peer) => group.rank_of(peer).into_iter().collect(),
                    None => {
                        others().filter(|&rank| !is_gone(engine, group, members[rank])).collect()
                    }
                };
                match awaited.first() {
                    Some(&rank) if channel != Channel::Setup => {
                        engine.probe(members[rank], group_id)
                    }
                    Some(_) => {}
                    None => is_alone = group.size() > 1,
                }
                ranks.extend(awaited);
            }
            ranks.sort_unstable();
            ranks.dedup();
            ranks
        });
        if is_alone { Err(Suspicion::AllGone.into()) } else { limit }
    }

    /// Changes the state from outside a wait, and wakes the threads that are waiting.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let value = change(&mut state);
        state.engine.ledger.changed = true;
        self.run_deferred(&mut state);
        value
    }

    /// Starts taking a group's messages. If the group fails, its waiters are woken and its posted
    /// transfers end.
    pub(crate) fn open_group(&self, group: &GroupState) {
        let id = group.identity.id;
        self.state.lock().engine.open_group(id);
        let mailbox = self.mailbox.clone();
        group.on_failure(move || mailbox.send(Mail::GroupFailed(id)));
    }

    /// Has the control plane fail a group that lost a message to `peer`.
    #[cold]
    fn report_severed(&self, id: u64, peer: usize) {
        let control = &self.rank.node.plane;
        if let Some(group) = control.groups().into_iter().find(|group| group.identity.id == id)
            && let Some(rank) = group.rank_of(peer)
        {
            control.investigate(group, Op::Send.into(), Suspicion::Severed(rank));
        }
    }
}

/// Whether nothing more can come from `peer` in a group.
fn is_gone(engine: &Engine, group: &GroupState, peer: usize) -> bool {
    engine.has_left(peer, group.identity.id)
        || (engine.is_unlinked(peer) && group.control.is_gone(peer))
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}
