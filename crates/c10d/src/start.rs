//! From settings to a group: reach the store, publish a record, start the control plane and the
//! backend. After that the job needs the store only to shrink and to grow.

use std::net::{IpAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use c10d_bootstrap::launch::{Launch, Method};
use c10d_bootstrap::relay::Relay;
use c10d_bootstrap::rendezvous::{Participant, RANKS, Roster};
use c10d_bootstrap::roster::{self, RankRecord};
use c10d_bootstrap::{interface, rendezvous};
use c10d_control::handshake::Credentials;
use c10d_control::node::{Node, relay};
use c10d_core::backend::{Checked, GroupState};
use c10d_core::log::Recorder;
use c10d_core::ranks::Identity;
use c10d_core::topology::Place;
use c10d_core::{Charter, Error, Job, ProcessGroup, Result, Route, Store, Topology};
use c10d_store::PrefixStore;
use c10d_sys::countdown::count_in_full;
use c10d_sys::process::CloseOnFork;
use c10d_sys::secret::Secret;
use c10d_sys::{secret, wait_notice};

use crate::driver::{Driver, StartContext, encode};
use crate::settings::Settings;

/// What meeting the other ranks yields.
pub(crate) struct Rendezvous {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) listeners: Vec<CloseOnFork<TcpListener>>,
    pub(crate) roster: Roster<RankRecord>,
}

/// This rank's record, with the listeners that it names: one on each of `ips` that a socket needs.
pub(crate) fn own_record(
    settings: &Settings,
    driver: &dyn Driver,
    ips: &[IpAddr],
) -> Result<(RankRecord, Vec<CloseOnFork<TcpListener>>)> {
    let needed = if settings.launch.world_size > 1 { settings.sockets.into() } else { 0 };
    let listening = ips.iter().take(needed).map(|&ip| interface::listen(ip));
    let (addresses, listeners) = listening.collect::<Result<_>>()?;
    let record = RankRecord {
        backend: settings.backend.clone(),
        checked: settings.checked,
        reproducible: settings.reproducible,
        tls: settings.tls.is_some(),
        is_elastic: settings.is_elastic,
        min_world_size: settings.min_world_size,
        serves_store: settings.method.is_served_by(&settings.launch),
        ticket: settings.ticket,
        place: roster::place(settings.host_id.clone()),
        addresses,
        peer_info: driver.peer_info(),
    };
    Ok((record, listeners))
}

pub(crate) fn nonce() -> Result<u128> {
    secret::nonce().map_err(|error| Error::io("init: cannot draw a random number", error))
}

/// What a generation of a job starts with, besides its roster.
pub(crate) struct Plan<'a> {
    /// The job's first generation.
    pub(crate) lineage: u128,
    pub(crate) charter: Charter,
    /// Is shown the control thread and the group before anything waits for another rank.
    pub(crate) watch: &'a dyn Fn(&Arc<Node>, &Arc<GroupState>),
}

/// Returns the group, and what came of connecting it.
pub(crate) fn start(
    settings: &Settings,
    driver: Box<dyn Driver>,
    rendezvous: Rendezvous,
    Plan { lineage, charter, watch }: Plan<'_>,
    time_left: impl Fn() -> Duration,
) -> Result<(ProcessGroup, Result<()>)> {
    let &Settings { launch: Launch { rank, world_size, .. }, stack_size, .. } = settings;
    let Rendezvous { store, listeners, roster: Roster { generation, records, relayed } } =
        rendezvous;
    roster::check(&records)?;
    let is_first = generation == lineage;
    if is_first && rank == 0 && settings.tls.is_some() && settings.backend != "gloo" {
        let backend = &settings.backend;
        wait_notice::warn(&format!("TLS does not protect what the {backend} library itself sends"));
    }

    let addresses = roster::addresses(&records, store.route());
    let (mut places, peer_infos): (Vec<Place>, Vec<_>) =
        records.into_iter().map(|record| (record.place, record.peer_info)).unzip();
    driver.assign_devices(&peer_infos, &mut places)?;
    let topology = Topology::new(&places);

    let node = Node::start(credentials(settings, generation), addresses, relayed, stack_size)?;
    let host_name = places[rank].host_name.clone();
    let recorder =
        Recorder::new(generation, rank, world_size, host_name, settings.trace_dir.clone());
    let own_keys = Arc::new(PrefixStore::new(rendezvous::prefix(lineage), store.clone()));
    let job = Job::new(
        node.plane.clone(),
        own_keys,
        charter,
        recorder,
        settings.object_limit,
        stack_size,
    );
    node.receive_visitors(job.scribe(), settings.warn_after, stack_size);
    // The generations share their keys in the store, so their groups' ids must differ. They are also
    // tokens in the agreement, where the top bit keeps them apart from the numbers of rounds.
    let id = if is_first { 0 } else { generation as u64 | 1 << 63 };
    let identity = Identity { id, name: "world".into(), rank, members: (0..world_size).collect() };
    let world = GroupState::new(identity, node.plane.clone());
    watch(&node, &world);
    let context = StartContext {
        settings,
        node: &node,
        listeners,
        world: world.clone(),
        places: &places,
        topology: &topology,
        peer_infos,
        time_left: time_left(),
    };
    let backend = driver.start(context)?;
    let backend = if settings.checked { Checked::wrap(backend, world.clone()) } else { backend };

    // A rank that arrived at the last moment still gets time to connect.
    let connect_limit = time_left().max(settings.timeout.min(Duration::from_secs(1)));
    Ok(ProcessGroup::start(job, world, backend, topology, settings.timeout, connect_limit))
}

fn credentials(settings: &Settings, job: u128) -> Credentials {
    let Launch { rank, world_size, .. } = settings.launch;
    Credentials {
        job,
        rank,
        world_size,
        secret: Secret::new(&settings.secret.0),
        tls: settings.tls.clone(),
    }
}

/// Fetches the roster from another rank's control thread.
struct TcpRelay<'a> {
    settings: &'a Settings,
    record: &'a RankRecord,
    route: Option<Route>,
    time_left: &'a dyn Fn() -> Duration,
}

impl Relay for TcpRelay<'_> {
    fn address(&self) -> Vec<u8> {
        encode(&self.record.addresses[0])
    }

    fn fetch(&self, generation: u128, parent: usize, address: &[u8]) -> Option<Arc<[u8]>> {
        /// A parent that takes longer may be stopped, and the store has the roster too.
        const LIMIT: Duration = Duration::from_secs(10);
        let address = roster::complete(postcard::from_bytes(address).ok()?, self.route);
        let credentials = credentials(self.settings, generation);
        let limit = LIMIT.min((self.time_left)() / 2);
        count_in_full(|| {
            relay::fetch(credentials, parent, address, limit, self.settings.stack_size)
        })
        .inspect_err(|error| tracing::debug!("{error}"))
        .ok()
        .map(Arc::from)
    }
}

pub(crate) fn meet_through_store(
    settings: &Settings,
    driver: &dyn Driver,
    time_left: impl Fn() -> Duration,
) -> Result<Rendezvous> {
    let Launch { rank, world_size, .. } = settings.launch;
    let named = settings.named_addresses()?;
    let options = settings.store_options();
    let connect = || settings.method.open(&settings.launch, &options.clone().timeout(time_left()));
    let mut store = connect()?;
    let ips =
        interface::listening_addresses(&settings.launch, &settings.method, store.route(), named);
    let (record, listeners) = own_record(settings, driver, &ips)?;
    let nonce = nonce()?;
    let may_retry =
        || rank != 0 && matches!(settings.method, Method::Tcp(_)) && !time_left().is_zero();
    let participant = Participant { words: RANKS, rank, world_size, nonce };
    loop {
        let relay =
            TcpRelay { settings, record: &record, route: store.route(), time_left: &time_left };
        match rendezvous::meet(&*store, participant, &record, Some(&relay), time_left(), || Ok(()))
        {
            // The store may have been rank 0's from an earlier `init`, which was shutting down.
            Err(Error::Unavailable { .. }) if may_retry() => store = connect()?,
            outcome => return outcome.map(|roster| Rendezvous { store, listeners, roster }),
        }
    }
}
