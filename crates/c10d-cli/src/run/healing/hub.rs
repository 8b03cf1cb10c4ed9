//! How the launchers of a healing job share their ledger, and notice that one of them is lost.
//!
//! The log is on the desk of the first living node, the hub. It needs no agreement: who is in the job
//! is for the ranks to decide, and the launchers only pass that on. So when the hub is lost, each
//! simply turns to the next, and states its own facts again.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use c10d::store::{Store, TcpStore};
use c10d_bootstrap::launch::Roll;
use c10d_sys::countdown::Countdown;

use super::ledger::{Fact, Node, is_later};
use super::{Shared, name_of};
use crate::run::outcome::Failure;

/// How often a launcher looks for news. Each look is its heartbeat too.
const POLL: Duration = Duration::from_millis(100);
/// The limit of one request, and the silence after which a node's desk is tried.
const DOUBT: Duration = Duration::from_secs(2);
/// How long a node may be silent that has no rank in the job any more, while the job is running.
const IDLE_SILENCE: Duration = Duration::from_secs(30);
/// How long the hub stays for the others to read the verdict, or that it is leaving.
const LINGER: Duration = Duration::from_secs(10);

pub(super) const LOG: &str = "log";
const ROLL: &str = "roll";
/// Counts the changes to the two above.
const VERSION: &str = "version";

/// The key by which a launcher says that it needs no more from the hub. A count would not do, as it
/// would include the launchers that have left long ago.
fn told(launcher: u64) -> String {
    format!("told/{launcher}")
}

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("facts have no keys that are not text")
}

/// Whether a launcher's host says that the launcher is gone.
fn refuses(desk: SocketAddr) -> bool {
    let is_refused = || {
        TcpStream::connect_timeout(&desk, DOUBT)
            .is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
    };
    let countdown = Countdown::start(DOUBT);
    while is_refused() {
        if countdown.is_over() {
            return true;
        }
        thread::sleep(POLL);
    }
    false
}

/// One launcher's dealings with one hub.
#[derive(Default)]
struct Session {
    /// How many of this launcher's own facts the hub has.
    stated: usize,
    version: i64,
    /// How many bytes of the log have been read.
    read: usize,
    roll: Option<Roll>,
}

impl Shared {
    /// Keeps the ledger up to date until the job is over for this node. `hub` is the first to turn to.
    pub(super) fn follow_hubs(self: &Arc<Self>, mut hub: Node) {
        loop {
            if hub.id == self.own.id {
                self.take_over();
            }
            let Some(failure) = self.follow(&hub) else { return };
            let mut state = self.state.lock();
            let lost = Fact::Lost(hub.id, failure.clone());
            state.ledger.enter(lost.clone());
            state.own_facts.push(lost);
            // In case it is only cut off: it finds this when it asks why its heartbeats have stopped.
            let _ = self.desk.set(&format!("lost/{}", hub.id), &encode(&failure));
            let next = state.ledger.living().next().map(|entry| entry.node.clone());
            match next {
                Some(next) => hub = next,
                None => {
                    state.dismissal = Some(failure);
                    return;
                }
            }
        }
    }

    /// Begins this desk's log with all that is known, and starts to watch the others.
    fn take_over(self: &Arc<Self>) {
        let facts = Vec::from_iter(self.state.lock().ledger.facts.iter().flat_map(encode));
        let _ = self.desk.append(LOG, &facts).and_then(|()| self.desk.add(VERSION, 1));
        let shared = self.clone();
        let _ = crate::run::supervisor::spawn("watch", move || shared.watch_nodes());
    }

    /// Returns why the hub counts as lost, or `None` when there is no more to do.
    fn follow(&self, hub: &Node) -> Option<Failure> {
        let mut session = Session::default();
        let mut client = None;
        let mut heard = Countdown::start(Duration::MAX);
        loop {
            let store = match &client {
                _ if hub.id == self.own.id => Ok(self.desk.clone()),
                Some(store) => Ok(Arc::clone(store)),
                None => TcpStore::connect(hub.desk, &self.options.clone().timeout(Duration::ZERO))
                    .map(Arc::new),
            };
            let outcome = store.and_then(|store| self.exchange(client.insert(store), &mut session));
            let mut state = self.state.lock();
            if let Some(failure) = state.ledger.entry(hub.id).and_then(|entry| entry.loss.clone())
                && hub.id != self.own.id
            {
                drop(state);
                client.inspect(|store| drop(store.set(&told(self.own.id), b"")));
                return Some(failure);
            }
            let is_lost = state.ledger.entry(self.own.id).is_some_and(|own| own.loss.is_some());
            if is_lost || state.ledger.verdict.is_some() {
                let others = state.ledger.living().filter(|it| it.node.id != self.own.id);
                let others = Vec::from_iter(others.map(|it| told(it.node.id)));
                drop(state);
                client.inspect(|store| self.take_leave(store, hub, &others));
                return None;
            }
            if outcome.is_ok() {
                heard = Countdown::start(Duration::MAX);
                let stated = session.stated;
                self.changed.wait_while_for(
                    &mut state,
                    |state| state.own_facts.len() == stated,
                    POLL,
                );
                continue;
            }
            drop(state);
            if let Some(failure) = self.examine(hub, heard) {
                return Some(failure);
            }
            thread::sleep(POLL);
        }
    }

    /// The hub stays until the keys of the `others` are set.
    fn take_leave(&self, store: &TcpStore, hub: &Node, others: &[String]) {
        if hub.id == self.own.id {
            let _ = store.wait(&Vec::from_iter(others.iter().map(String::as_str)), LINGER);
        } else {
            let _ = store.set(&told(self.own.id), b"");
        }
    }

    /// A roll is written before the facts that came after it, and read after them. So nobody sees that
    /// all members have ended without knowing who the members were by then.
    fn exchange(&self, hub: &TcpStore, session: &mut Session) -> c10d::Result<()> {
        // The log must begin with what the hub knows, for a node that comes later to read it right.
        if session.version == 0 && !hub.wait(&[LOG], DOUBT)? {
            return Err(c10d::Error::unavailable("the hub has not begun its log"));
        }
        let (roll, facts) = {
            let state = self.state.lock();
            (state.ledger.roll.clone(), state.own_facts[session.stated..].to_vec())
        };
        let read_roll = |bytes: &[u8]| serde_json::from_slice::<Roll>(bytes).ok();
        let is_news =
            |roll: &Roll, known: &Option<Roll>| known.as_ref().is_none_or(|it| is_later(roll, it));
        let roll = roll.filter(|roll| is_news(roll, &session.roll));
        if let Some(roll) = &roll {
            let mut stored = hub.get(ROLL)?.unwrap_or_default();
            while is_news(roll, &read_roll(&stored)) {
                stored = hub.compare_set(ROLL, &stored, &encode(roll))?;
            }
        }
        if !facts.is_empty() {
            hub.append(LOG, &Vec::from_iter(facts.iter().flat_map(encode)))?;
        }
        let version = hub.add(VERSION, (roll.is_some() || !facts.is_empty()).into())?;
        session.stated += facts.len();
        hub.add(&format!("beat/{}", self.own.id), 1)?;
        if version == session.version {
            return Ok(());
        }

        let log = hub.get(LOG)?.unwrap_or_default();
        session.roll = hub.get(ROLL)?.as_deref().and_then(read_roll);
        let mut state = self.state.lock();
        session.roll.clone().into_iter().for_each(|roll| state.ledger.offer_roll(roll));
        let unread = log.get(session.read..).unwrap_or_default();
        for fact in serde_json::Deserializer::from_slice(unread).into_iter().map_while(Result::ok) {
            state.ledger.enter(fact);
        }
        (session.version, session.read) = (version, log.len());
        self.changed.notify_all();
        Ok(())
    }

    /// The hub's watch over the other nodes' heartbeats.
    fn watch_nodes(&self) {
        let mut beats: BTreeMap<u64, (Option<Vec<u8>>, Countdown)> = BTreeMap::new();
        loop {
            thread::sleep(POLL * 5);
            let state = self.state.lock();
            if state.is_closed {
                return;
            }
            let others = state.ledger.living().filter(|entry| entry.node.id != self.own.id);
            let others = Vec::from_iter(others.map(|entry| entry.node.clone()));
            drop(state);
            for node in others {
                let Ok(beat) = self.desk.get(&format!("beat/{}", node.id)) else { return };
                let (last, heard) =
                    beats.entry(node.id).or_insert((None, Countdown::start(Duration::MAX)));
                if *last != beat {
                    (*last, *heard) = (beat, Countdown::start(Duration::MAX));
                } else if heard.elapsed() >= POLL * 5 {
                    let verdict =
                        self.examine(&node, *heard).map(|failure| Fact::Lost(node.id, failure));
                    verdict
                        .or_else(|| self.own_dismissal(&node))
                        .into_iter()
                        .for_each(|fact| self.state(fact));
                }
            }
        }
    }

    /// Whether a node has stopped following this hub because it took the hub for lost.
    fn own_dismissal(&self, node: &Node) -> Option<Fact> {
        let desk =
            TcpStore::connect(node.desk, &self.options.clone().timeout(Duration::ZERO)).ok()?;
        let failure = desk.get(&format!("lost/{}", self.own.id)).ok()??;
        Some(Fact::Lost(self.own.id, serde_json::from_slice(&failure).ok()?))
    }

    /// Why a node that has not been `heard` of counts as lost, if it does.
    fn examine(&self, node: &Node, heard: Countdown) -> Option<Failure> {
        let is_gone = refuses(node.desk);
        let state = self.state.lock();
        let (_, left) = state.ledger.survey();
        let has_member = |id| left.iter().any(|ticket| ticket.launcher == id);
        let is_ending = state.ledger.roll.as_ref().is_some_and(|roll| roll.is_final);
        let limit = match has_member(node.id) {
            true => self.node_timeout,
            false if is_ending || state.running.is_empty() => DOUBT,
            false => self.node_timeout.min(IDLE_SILENCE),
        };
        let name = name_of(&state.ledger, node);
        let text = match heard.elapsed() {
            _ if is_gone => format!("the launcher of {name} has ended"),
            silence if silence >= limit => {
                format!("{name} has been silent for {} s", silence.as_secs())
            }
            _ => return None,
        };
        Some(Failure { rank: None, text, code: 1 })
    }
}
