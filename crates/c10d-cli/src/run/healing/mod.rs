//! `--on-failure shrink` and `replace`: following a job that goes on without its failed ranks.
//!
//! The ranks report to their launcher's desk who is in the job. The launchers pool that, and how each
//! process has ended, in a [`Ledger`]. The job is over when all its latest members have ended, and
//! only their failures count.

mod hub;
mod ledger;
mod rounds;
mod signpost;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use c10d::store::{Store, TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d_bootstrap::launch::{Desk, Master, Ticket};
use c10d_sys::{host, secret};
use nix::unistd::Pid;
use parking_lot::{Condvar, Mutex};

pub(super) use self::ledger::Node;
use self::ledger::{Fact, Ledger};
use self::rounds::Rounds;
pub(super) use self::signpost::Site;
use super::args::Args;
use super::outcome::{Failure, Placement, Verdict};
use super::supervisor::{self, Event};

/// How long a launcher that is ending waits until the others have what they need from it.
const PARTING_LIMIT: Duration = Duration::from_secs(3);
const HUB_PARTING_LIMIT: Duration = Duration::from_secs(12);

/// This launcher's desk for one attempt, and how the others know it.
#[derive(Clone)]
pub(super) struct Office {
    pub(super) node: Node,
    desk: Arc<TcpStore>,
}

impl Office {
    /// Other nodes reach it at `ip`. `None` is for a job that can have no others.
    pub(super) fn open(
        args: &Args,
        ip: Option<IpAddr>,
        serves_store: bool,
        is_founder: bool,
    ) -> anyhow::Result<Self> {
        let (id, options) = (secret::nonce()? as u64, Desk::options()?);
        let bound: IpAddr = match ip.filter(|ip| !ip.is_loopback()) {
            Some(_) => Ipv6Addr::UNSPECIFIED.into(),
            None => Ipv4Addr::LOCALHOST.into(),
        };
        let owner = Some((Master::OWNER, &*id.to_string()));
        let server = Arc::new(TcpStoreServer::start((bound, 0).into(), false, owner, &options)?);
        let port = server.local_addr().port();
        let desk = TcpStore::connect((Ipv4Addr::LOCALHOST, port), &options)?.hosting(server);
        let address = (ip.filter(|ip| !ip.is_loopback()).unwrap_or(bound), port).into();
        let ranks = args.nproc_per_node;
        let node = Node { id, host: host::name(), desk: address, ranks, serves_store, is_founder };
        Ok(Self { node, desk: Arc::new(desk) })
    }

    /// The value of the variable that leads a rank here.
    pub(super) fn address_for(&self, serial: u32) -> String {
        Desk::describe(self.node.desk.port(), Ticket { launcher: self.node.id, serial }).to_string()
    }
}

/// How a node comes into a healing job.
#[derive(Clone)]
pub(super) struct Entrance {
    pub(super) office: Office,
    pub(super) hub: Node,
    /// Empty for a node that joins a running job.
    pub(super) founders: Vec<Node>,
    /// Set if nodes may join.
    pub(super) site: Option<Site>,
}

struct Shared {
    own: Node,
    desk: Arc<TcpStore>,
    options: TcpStoreOptions,
    node_timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    ledger: Ledger,
    /// What this launcher has stated. The ledger has it once it has come back from the hub.
    own_facts: Vec<Fact>,
    running: BTreeMap<u32, (Pid, Placement)>,
    /// The processes that have ended, and that the steward has yet to look at.
    ended: Vec<(Placement, Option<Failure>)>,
    /// Whether the launcher itself has stopped the ranks.
    is_suspended: bool,
    has_lost_store: bool,
    /// Why a node that was joining cannot reach the job.
    dismissal: Option<Failure>,
    is_closed: bool,
}

impl Shared {
    fn state(&self, fact: Fact) {
        let mut state = self.state.lock();
        if !state.own_facts.contains(&fact) {
            state.own_facts.push(fact);
            self.changed.notify_all();
        }
    }
}

fn name_of(ledger: &Ledger, node: &Node) -> String {
    match ledger.entry(node.id).and_then(|entry| entry.seat) {
        Some(seat) => format!("node {} ({})", seat.number, node.host),
        None => format!("a node on {}", node.host),
    }
}

/// The attempt's handle on the threads that follow the job. None of its calls blocks.
pub(super) struct Steward {
    shared: Arc<Shared>,
    /// Disconnects when the other nodes need no more from this one.
    parted: Receiver<()>,
}

impl Steward {
    pub(super) fn open(
        entrance: &Entrance,
        args: &Args,
        events: Sender<Event>,
    ) -> anyhow::Result<Self> {
        let Entrance { office: Office { node, desk }, hub, founders, site } = entrance.clone();
        let mut ledger = Ledger::new(args.nnodes.most);
        founders.into_iter().for_each(|founder| ledger.enter(Fact::Came(founder)));
        let state = State {
            ledger,
            own_facts: vec![Fact::Came(node.clone())],
            running: BTreeMap::new(),
            ended: Vec::new(),
            is_suspended: false,
            has_lost_store: false,
            dismissal: None,
            is_closed: false,
        };
        let shared = Arc::new(Shared {
            own: node,
            desk,
            options: Desk::options()?,
            node_timeout: args.node_timeout(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        let (busy, parted) = mpsc::channel();
        let follower = shared.clone();
        supervisor::spawn("hub", move || {
            follower.follow_hubs(hub);
            drop(busy);
        })?;
        if let Some(site) = site {
            let watcher = shared.clone();
            supervisor::spawn("signpost", move || watcher.watch_store(&site))?;
        }
        let rounds = Rounds::new(shared.clone(), entrance, args, events);
        supervisor::spawn("steward", move || rounds.run())?;
        Ok(Self { shared, parted })
    }

    pub(super) fn started(&self, pid: Pid, placement: Placement) {
        self.shared.state.lock().running.insert(placement.serial, (pid, placement));
    }

    pub(super) fn ended(&self, placement: Placement, failure: Option<Failure>) {
        let mut state = self.shared.state.lock();
        state.running.remove(&placement.serial);
        state.ended.push((placement, failure));
        self.shared.changed.notify_all();
    }

    pub(super) fn set_suspended(&self, is_suspended: bool) {
        self.shared.state.lock().is_suspended = is_suspended;
    }

    /// This node was told to stop.
    pub(super) fn leaving(&self, failure: Failure) {
        self.shared.state(Fact::Lost(self.shared.own.id, failure));
    }

    /// Another node is waiting to get in.
    pub(super) fn make_room(&self) {
        self.shared.state(Fact::Verdict(Verdict::Resized));
    }

    /// Waits briefly until the others have what they need from this node.
    pub(super) fn close(self) {
        let is_hub = self.shared.desk.check(&[hub::LOG]).unwrap_or(false);
        let _ = self.parted.recv_timeout(if is_hub { HUB_PARTING_LIMIT } else { PARTING_LIMIT });
        self.shared.state.lock().is_closed = true;
    }
}
