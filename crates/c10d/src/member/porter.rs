//! The threads that look out for newcomers, so that no call of the job ever waits for a store.
//!
//! One watches the lobby of the store that this rank came through. Once that store is lost, another
//! serves a successor on this host and the same port, and watches that.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use c10d_bootstrap::launch::Method;
use c10d_bootstrap::lobby::{Answer, Knock, Lobby};
use c10d_bootstrap::roster::{self, RankRecord};
use c10d_core::topology::Place;
use c10d_core::{Result, Store};
use c10d_sys::process::{self, CloseOnFork};
use c10d_sys::secret::Secret;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::JobStore;
use crate::settings::Settings;

/// How often rank 0 looks at the lobby. All other porters together look as often.
const POLL: Duration = Duration::from_millis(20);
const SLOWEST_POLL: Duration = Duration::from_secs(2);
/// The pause before a store that has failed is tried again.
const RETRY: Duration = Duration::from_millis(250);
/// How long a newcomer has to take a connection.
const DIAL_LIMIT: Duration = Duration::from_secs(2);
/// How long an answer stays that nobody has fetched.
const ANSWER_LIFE: Duration = Duration::from_secs(10);
/// The longest that the job waits for a porter's first look, and for waiting newcomers to leave.
const COURTESY: Duration = Duration::from_secs(1);
/// How many answered knocks are remembered. A slow porter may still have them on its list.
const SETTLED_KEPT: usize = 1024;

/// A newcomer that is alive, and has the job's release and secret.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Guest {
    pub(super) nonce: u128,
    pub(super) record: RankRecord,
    /// Whether it has come through the same store as the member that saw it.
    pub(super) has_store: bool,
}

pub(super) struct Porter {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    has_guests: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
    secret: Secret,
    place: Place,
    pause: Duration,
}

#[derive(Default)]
struct State {
    /// That of the first store, and that of its successor.
    doors: [Door; 2],
    settled: VecDeque<u128>,
    needs_successor: bool,
    is_closing: bool,
    is_stopped: bool,
}

#[derive(Default)]
struct Door {
    guests: Vec<Guest>,
    /// Yet to be written to the store.
    answers: Vec<(u128, Answer)>,
    /// Whether its thread has a store that has not failed.
    is_watched: bool,
    has_looked: bool,
}

/// What a thread knows of a knock.
struct Caller {
    /// `None` for one that has been turned away.
    guest: Option<Guest>,
    /// It waits among the newcomer's unaccepted connections, and so is reset when that process ends.
    line: Option<CloseOnFork<TcpStream>>,
    answered: Option<Instant>,
}

impl Porter {
    /// `crowd` is how many porters share the work of looking often.
    pub(super) fn start(settings: &Settings, store: &JobStore, crowd: usize) -> Result<Self> {
        let shared = Arc::new(Shared::new(Secret::new(&settings.secret.0), crowd));
        shared.state.lock().doors[0].is_watched = true;
        let mut porter = Self { shared, threads: Vec::new() };
        let doors = if matches!(store.method, Method::Tcp(_)) { 2 } else { 1 };
        for door in 0..doors {
            let (shared, options) = (porter.shared.clone(), settings.store_options());
            let JobStore { client, method, mut launch } = store.clone();
            let first = (door == 0).then_some(client);
            let open = move || match door {
                0 => method.visit(&mut launch, &options, Duration::ZERO),
                _ => method.succeed(&launch, &options),
            };
            let run = move || shared.keep(door, first, open);
            porter.threads.push(process::spawn("c10d-porter", settings.stack_size, run)?);
        }
        porter.wait_until(COURTESY, |state| state.doors[0].has_looked || state.needs_successor);
        Ok(porter)
    }

    fn wait_until(&self, limit: Duration, is_done: impl Fn(&State) -> bool) -> bool {
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(&mut state, |state| !is_done(state), limit);
        is_done(&state)
    }

    #[inline]
    pub(super) fn has_guests(&self) -> bool {
        self.shared.has_guests.load(Ordering::Relaxed)
    }

    pub(super) fn guests(&self) -> Vec<Guest> {
        self.shared.state.lock().doors.iter().flat_map(|door| door.guests.clone()).collect()
    }

    /// Takes a knock as dealt with, and passes on the `answer` unless another porter does.
    pub(super) fn settle(&self, nonce: u128, mut answer: Option<Answer>) {
        self.shared.update(|state| {
            if state.settled.len() == SETTLED_KEPT {
                state.settled.pop_front();
            }
            state.settled.push_back(nonce);
            for door in &mut state.doors {
                if door.guests.iter().any(|guest| guest.nonce == nonce) {
                    door.answers.extend(answer.take().map(|answer| (nonce, answer)));
                }
            }
        });
    }

    pub(super) fn serve_successor(&self) {
        if !self.shared.state.lock().needs_successor {
            self.shared.update(|state| state.needs_successor = true);
        }
    }

    /// Marks the lobbies as closed, and gives those who wait there a moment to see that.
    pub(super) fn close(&self) {
        self.shared.update(|state| state.is_closing = true);
        self.wait_until(COURTESY, |state| state.doors.iter().all(|door| !door.is_watched));
    }
}

impl Drop for Porter {
    fn drop(&mut self) {
        self.shared.update(|state| state.is_stopped = true);
        // A thread that is waiting for a store is left to end by itself.
        let is_idle =
            self.wait_until(POLL * 5, |state| state.doors.iter().all(|door| !door.is_watched));
        if is_idle && !self.shared.state.lock().needs_successor {
            self.threads.drain(..).for_each(process::join);
        }
    }
}

impl Shared {
    fn new(secret: Secret, crowd: usize) -> Self {
        Self {
            has_guests: AtomicBool::new(false),
            state: Mutex::default(),
            changed: Condvar::new(),
            secret,
            place: roster::place(None),
            pause: (POLL * crowd as u32).min(SLOWEST_POLL),
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let State { doors, settled, .. } = &mut *state;
        for door in &mut *doors {
            door.guests.retain(|guest| !settled.contains(&guest.nonce));
        }
        self.has_guests.store(doors.iter().any(|door| !door.guests.is_empty()), Ordering::Relaxed);
        self.changed.notify_all();
    }

    /// Watches one door until the job ends, and opens its store again whenever that fails.
    fn keep(
        &self,
        door: usize,
        mut first: Option<Arc<dyn Store>>,
        mut open: impl FnMut() -> Result<Arc<dyn Store>>,
    ) {
        let is_over = |state: &State| state.is_stopped || state.is_closing;
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| door == 1 && !it.needs_successor && !is_over(it));
        while first.is_some() || !is_over(&state) {
            drop(state);
            let has_store = first.is_some();
            let store = first.take().map_or_else(&mut open, Ok);
            let outcome = store.and_then(|store| self.watch(door, Lobby(&*store), has_store));
            let outcome =
                outcome.inspect_err(|error| tracing::debug!("no lobby to watch: {error}"));
            self.update(|state| {
                state.doors[door] = Door::default();
                state.needs_successor |= outcome.is_err();
            });
            state = self.state.lock();
            self.changed.wait_while_for(&mut state, |state| !is_over(state), RETRY);
        }
    }

    /// Returns `Ok` when the job ends.
    fn watch(&self, door: usize, lobby: Lobby<'_>, has_store: bool) -> Result<()> {
        self.update(|state| state.doors[door].is_watched = true);
        let mut callers: BTreeMap<u128, Caller> = BTreeMap::new();
        loop {
            let answers = std::mem::take(&mut self.state.lock().doors[door].answers);
            for (nonce, answer) in answers {
                // If the caller has gone meanwhile, nobody would ever remove its answer.
                if let Some(caller) = callers.get_mut(&nonce) {
                    lobby.answer(nonce, &answer)?;
                    caller.answered = Some(Instant::now());
                }
            }
            let knocks = lobby.knocks()?;
            for knock in &knocks {
                if let Entry::Vacant(unknown) = callers.entry(knock.nonce) {
                    unknown.insert(self.receive(lobby, knock, has_store)?);
                }
            }
            let is_over = |nonce: &u128, caller: &mut Caller| {
                caller.has_gone() || knocks.iter().all(|knock| knock.nonce != *nonce)
            };
            for (nonce, _) in Vec::from_iter(callers.extract_if(.., is_over)) {
                lobby.remove(nonce)?;
            }
            let waiting = callers.values().filter(|caller| caller.answered.is_none());
            self.update(|state| {
                state.doors[door].guests =
                    waiting.filter_map(|caller| caller.guest.clone()).collect();
                state.doors[door].has_looked = true;
            });

            let mut state = self.state.lock();
            let is_idle = |it: &mut State| {
                it.doors[door].answers.is_empty() && !it.is_stopped && !it.is_closing
            };
            self.changed.wait_while_for(&mut state, is_idle, self.pause);
            if state.is_closing {
                drop(state);
                return self.close(lobby);
            } else if state.is_stopped {
                return Ok(());
            }
        }
    }

    fn close(&self, lobby: Lobby<'_>) -> Result<()> {
        lobby.close()?;
        let started = Instant::now();
        while started.elapsed() < COURTESY && !lobby.knocks()?.is_empty() {
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    /// Looks at a knock for the first time.
    fn receive(&self, lobby: Lobby<'_>, knock: &Knock, has_store: bool) -> Result<Caller> {
        let nonce = knock.nonce;
        let record = knock.open(&self.secret).and_then(|record| {
            if record.is_out_of_reach_from(&self.place) {
                return Err("it listens on loopback, and the job is on another host; set C10D_SOCKET_IFNAME to an interface that joins them".into());
            }
            Ok(record)
        });
        let record = match record {
            Ok(record) => record,
            Err(reason) => {
                lobby.answer(nonce, &Answer::Refusal(reason))?;
                return Ok(Caller { guest: None, line: None, answered: Some(Instant::now()) });
            }
        };
        let dial = || {
            let line =
                CloseOnFork::new(TcpStream::connect_timeout(&record.addresses[0], DIAL_LIMIT)?);
            line.set_nonblocking(true).map(|()| line)
        };
        let line: io::Result<_> = dial();
        // A member that has died since may have answered it.
        let answered = lobby.await_answer(nonce, Duration::ZERO)?.map(|_| Instant::now());
        Ok(Caller { guest: Some(Guest { nonce, record, has_store }), line: line.ok(), answered })
    }
}

impl Caller {
    fn has_gone(&self) -> bool {
        let is_open = |line: &CloseOnFork<TcpStream>| {
            line.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        self.answered.is_some_and(|answered| answered.elapsed() > ANSWER_LIFE)
            || (self.guest.is_some() && !self.line.as_ref().is_some_and(is_open))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::MemoryStore;

    #[test]
    fn an_answer_to_a_caller_that_has_gone_leaves_no_key() {
        let (shared, store) = (Shared::new(Secret::new(b""), 1), MemoryStore::default());
        shared.update(|state| {
            state.doors[0].answers.push((7, Answer::Invitation(Vec::new())));
            state.is_stopped = true;
        });
        shared.watch(0, Lobby(&store), true).unwrap();
        assert_eq!(store.keys().unwrap(), [""; 0]);
    }
}
