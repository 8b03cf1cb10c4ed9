//! Processes that stop and die, on hosts whose links are slow, cut, reset or refused.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use c10d_control::handshake::Failure;
use c10d_control::plane::{Break, Connection, Host, Plane, Sign, Task};
use c10d_control::wire::Message;
use parking_lot::{Mutex, MutexGuard};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};

use crate::scenario::Scenario;

/// The limits of real sockets: on a connection attempt, and on unacknowledged data.
const CONNECT_LIMIT: Duration = Duration::from_secs(4);
const LINK_LIMIT: Duration = Duration::from_secs(30);
/// A rank that refuses calls for this long, with nothing to show that it lives, may be taken for
/// dead.
const PATIENCE: Duration = Duration::from_millis(400);

#[derive(Default)]
pub(crate) struct Process {
    plane: Weak<Plane>,
    /// How many faults keep it stopped.
    pub(crate) stops: u32,
    pub(crate) ended: Option<Instant>,
    /// The tasks that woke while it was stopped.
    held: Vec<Waker>,
    /// How many faults make its host refuse calls to it.
    pub(crate) refusals: u32,
    unreachable_since: Option<Instant>,
    /// No other rank could have told it from a dead one.
    pub(crate) has_looked_dead: bool,
    /// Its ends of connections: each one's pipe and side, by the pipe's number.
    ends: BTreeMap<u64, (Arc<Pipe>, usize)>,
}

/// Two sets of hosts between which nothing passes.
pub(crate) type Cut = [Vec<bool>; 2];

pub(crate) struct State {
    random: Xoshiro256PlusPlus,
    pub(crate) processes: Vec<Process>,
    cuts: Vec<Cut>,
    /// A rank whose calls, and calls to which, are refused.
    pub(crate) barred: Option<usize>,
    pub(crate) connections: u64,
}

pub(crate) struct Network {
    pub(crate) scenario: Scenario,
    state: Mutex<State>,
    /// Signals that a cut has healed, or that a process has gone on or ended.
    eased: Notify,
}

type Inbox = mpsc::UnboundedSender<Result<Message, Break>>;

/// A TCP connection.
struct Pipe {
    number: u64,
    ranks: [usize; 2],
    /// Where each end's input goes, while that end is open.
    inboxes: Mutex<[Option<Inbox>; 2]>,
    /// Signals that an end's process has ended.
    orphaned: [Notify; 2],
}

impl Network {
    pub(crate) fn new(scenario: &Scenario) -> Arc<Self> {
        let state = State {
            random: Xoshiro256PlusPlus::seed_from_u64(!scenario.seed),
            processes: (0..scenario.size).map(|_| Process::default()).collect(),
            cuts: Vec::new(),
            barred: None,
            connections: 0,
        };
        Arc::new(Self {
            scenario: scenario.clone(),
            state: Mutex::new(state),
            eased: Notify::new(),
        })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(crate) fn start_plane(self: &Arc<Self>, rank: usize) -> Arc<Plane> {
        let host = Arc::new(SimulatedHost { network: self.clone(), rank });
        let plane = Plane::new(rank, self.scenario.size, host);
        self.state().processes[rank].plane = Arc::downgrade(&plane);
        plane
    }

    /// Runs a task of a rank's, whenever its process runs.
    pub(crate) fn spawn(self: &Arc<Self>, rank: usize, mut task: Task) {
        let network = self.clone();
        tokio::spawn(poll_fn(move |context| {
            match &mut network.state().processes[rank] {
                Process { ended: Some(_), .. } => return Poll::Pending,
                Process { stops: 1.., held, .. } => {
                    held.push(context.waker().clone());
                    return Poll::Pending;
                }
                _ => {}
            }
            task.as_mut().poll(context)
        }));
    }

    pub(crate) fn resume(&self, rank: usize) {
        let process = &mut self.state().processes[rank];
        process.stops -= 1;
        process.held.drain(..).for_each(Waker::wake);
        self.eased.notify_waiters();
    }

    /// Ends a process. Its host closes its connections.
    pub(crate) fn end(&self, rank: usize) {
        let process = &mut self.state().processes[rank];
        process.ended.get_or_insert_with(Instant::now);
        for (pipe, side) in process.ends.values() {
            pipe.orphaned[*side].notify_one();
        }
        self.eased.notify_waiters();
    }

    pub(crate) fn cut(&self, cut: Cut) {
        self.state().cuts.push(cut);
    }

    pub(crate) fn heal(&self, cut: &Cut) {
        let cuts = &mut self.state().cuts;
        cuts.remove(cuts.iter().position(|known| known == cut).unwrap());
        self.eased.notify_waiters();
    }

    pub(crate) fn is_cut(&self, a: usize, b: usize) -> bool {
        let [a, b] = [a, b].map(|rank| self.scenario.host(rank));
        self.state().cuts.iter().any(|[left, right]| (left[a] && right[b]) || (left[b] && right[a]))
    }

    pub(crate) fn is_barred(&self, a: usize, b: usize) -> bool {
        self.state().barred.is_some_and(|barred| barred == a || barred == b)
    }

    pub(crate) fn connects(&self, a: usize, b: usize) -> bool {
        !self.is_cut(a, b) && !self.is_barred(a, b)
    }

    /// Resets about `share` of a rank's connections. Some of the peers are not told.
    pub(crate) fn reset(self: &Arc<Self>, rank: usize, share: f64) {
        let ends: Vec<_> = self.state().processes[rank].ends.values().cloned().collect();
        for (pipe, side) in ends {
            if self.chance(share) {
                self.close(&pipe, side, Break::Reset);
                if self.chance(0.8) {
                    tokio::spawn(self.clone().send_end(pipe, side, Break::Reset));
                }
            }
        }
    }

    fn chance(&self, probability: f64) -> bool {
        self.state().random.random_bool(probability)
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.eased.notified().await;
        }
    }

    /// Takes as long as a packet does, with its retransmissions.
    async fn travel(&self, from: usize, to: usize) {
        if self.scenario.host(from) != self.scenario.host(to) {
            let jitter = self.state().random.random_range(0.4..0.6);
            sleep(self.scenario.round_trip.mul_f64(jitter)).await;
        }
        if self.is_cut(from, to) {
            self.until(|| !self.is_cut(from, to)).await;
            let pause = self.state().random.random_range(0..300);
            sleep(Duration::from_millis(pause)).await;
        }
    }

    fn close(&self, pipe: &Pipe, side: usize, how: Break) {
        self.state().processes[pipe.ranks[side]].ends.remove(&pipe.number);
        if let Some(inbox) = pipe.inboxes.lock()[side].take() {
            let _ = inbox.send(Err(how));
        }
    }

    async fn send_end(self: Arc<Self>, pipe: Arc<Pipe>, side: usize, how: Break) {
        if timeout(LINK_LIMIT, self.travel(pipe.ranks[side], pipe.ranks[1 - side])).await.is_ok() {
            self.close(&pipe, 1 - side, how);
        }
    }

    /// Carries what one end writes to the other.
    async fn carry(
        self: Arc<Self>,
        pipe: Arc<Pipe>,
        side: usize,
        mut written: mpsc::UnboundedReceiver<Message>,
    ) {
        let [from, to] = [side, 1 - side].map(|side| pipe.ranks[side]);
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = written.recv_many(&mut batch, usize::MAX) => {}
                () = pipe.orphaned[side].notified() => {}
            }
            if pipe.inboxes.lock()[side].is_none() {
                return;
            }
            if batch.is_empty() {
                // Closing a socket that has unread input resets it.
                let has_unread = self.state().processes[from].stops > 0 || self.chance(0.1);
                let how = if has_unread { Break::Reset } else { Break::Closed };
                self.close(&pipe, side, how);
                return self.send_end(pipe, side, how).await;
            }
            if timeout(LINK_LIMIT, self.travel(from, to)).await.is_err() {
                return self.close(&pipe, side, Break::Reset);
            }
            let inbox = pipe.inboxes.lock()[1 - side].clone();
            match inbox {
                Some(inbox) => batch.drain(..).for_each(|message| drop(inbox.send(Ok(message)))),
                None => {
                    // The reset comes after whatever the other end sent before it closed.
                    self.travel(to, from).await;
                    sleep(self.scenario.round_trip + Duration::from_millis(1)).await;
                    return self.close(&pipe, side, Break::Reset);
                }
            }
        }
    }

    async fn dial(self: Arc<Self>, from: usize, to: usize) -> Result<Connection, Failure> {
        let round_trip = || async {
            self.travel(from, to).await;
            self.travel(to, from).await;
        };
        let has_ended = |rank: usize| self.state().processes[rank].ended.is_some();
        timeout(CONNECT_LIMIT, round_trip()).await.map_err(io::Error::from)?;
        if has_ended(to) || self.is_barred(from, to) || self.refuses(to) {
            return Err(Failure::Refused(String::new()));
        }
        self.until(|| has_ended(to) || self.state().processes[to].stops == 0).await;
        timeout(LINK_LIMIT, round_trip()).await.map_err(io::Error::from)?;
        let plane = self.state().processes[to].plane.upgrade();
        let (false, Some(plane)) = (has_ended(to) || self.is_barred(from, to), plane) else {
            return Err(Failure::Transient(io::ErrorKind::ConnectionReset.into()));
        };

        let number = {
            let mut state = self.state();
            state.connections += 1;
            state.connections
        };
        let pipe = Arc::new(Pipe {
            number,
            ranks: [from, to],
            inboxes: Mutex::default(),
            orphaned: Default::default(),
        });
        let [dialled, accepted] = [0, 1].map(|side| {
            let (outbox, written) = mpsc::unbounded_channel();
            let (arriving, inbox) = mpsc::unbounded_channel();
            pipe.inboxes.lock()[side] = Some(arriving);
            self.state().processes[pipe.ranks[side]].ends.insert(number, (pipe.clone(), side));
            tokio::spawn(self.clone().carry(pipe.clone(), side, written));
            Connection { outbox, inbox }
        });
        self.spawn(to, Box::pin(async move { plane.accept(from, accepted) }));
        Ok(dialled)
    }

    /// Whether a living rank refuses a call. Notes if nothing else shows that it lives.
    fn refuses(&self, rank: usize) -> bool {
        if self.state().processes[rank].refusals == 0 {
            self.state().processes[rank].unreachable_since = None;
            return false;
        }
        // A witness helps only if it runs and can be asked.
        let is_sound = |other: usize| {
            let is_running = matches!(
                self.state().processes[other],
                Process { stops: 0, refusals: 0, ended: None, .. }
            );
            is_running
                && !self.is_barred(other, other)
                && (0..self.scenario.size).all(|third| !self.is_cut(other, third))
        };
        let ends: Vec<_> = self.state().processes[rank].ends.values().cloned().collect();
        let has_witness = ends.iter().any(|(pipe, side)| {
            let witness = pipe.ranks[1 - side];
            pipe.inboxes.lock()[1 - side].is_some()
                && self.scenario.are_neighbours(rank, witness)
                && is_sound(witness)
        });
        let process = &mut self.state().processes[rank];
        if has_witness {
            process.unreachable_since = None;
        } else {
            process.has_looked_dead |=
                process.unreachable_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE;
        }
        true
    }

    /// Breaks the cycles between the network and its connections.
    pub(crate) fn dismantle(&self) {
        let processes = std::mem::take(&mut self.state().processes);
        drop(processes);
    }
}

struct SimulatedHost {
    network: Arc<Network>,
    rank: usize,
}

impl Host for SimulatedHost {
    fn dial(&self, rank: usize) -> Task<Result<Connection, Failure>> {
        Box::pin(self.network.clone().dial(self.rank, rank))
    }

    fn spawn(&self, task: Task) {
        if tokio::runtime::Handle::try_current().is_ok() {
            self.network.spawn(self.rank, task);
        }
    }

    fn sign_of(&self, rank: usize) -> Sign {
        let scenario = &self.network.scenario;
        let ended = self.network.state().processes[rank].ended;
        if scenario.host(rank) == scenario.host(self.rank) {
            match ended {
                None => Sign::Alive,
                Some(_) if scenario.kills(rank) => Sign::Dead,
                Some(_) => Sign::None,
            }
        } else if scenario.has_data_sockets
            && rank.abs_diff(self.rank) == 1
            && !self.network.is_barred(self.rank, rank)
            && ended.is_none_or(|ended| ended.elapsed() < scenario.round_trip)
        {
            Sign::Attached
        } else {
            Sign::None
        }
    }

    fn round_trip(&self) -> Duration {
        self.network.scenario.round_trip
    }

    fn stop(&self, farewell: Task) {
        let (network, rank) = (self.network.clone(), self.rank);
        self.spawn(Box::pin(async move {
            farewell.await;
            network.end(rank);
        }));
    }
}
