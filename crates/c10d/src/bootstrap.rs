//! From settings to a group: reach the store, publish a record, start the control plane and the
//! backend. After that the job needs the store only to shrink.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_control::handshake::Credentials;
use c10d_control::node::Node;
use c10d_core::backend::{Checked, GroupState};
use c10d_core::log::Recorder;
use c10d_core::ranks::Identity;
use c10d_core::topology::Place;
use c10d_core::{Error, Job, ProcessGroup, Result, Route, Store, Topology};
use c10d_store::launch::{Launch, Method};
use c10d_store::rendezvous::{self, RANKS, Roster, Seat};
use c10d_store::{PrefixStore, TcpStoreOptions};
use c10d_sys::process::Private;
use c10d_sys::secret::Secret;
use c10d_sys::{net, secret};
use serde::{Deserialize, Serialize};

use crate::backends::{Driver, Met};
use crate::host;
use crate::settings::Settings;

/// What each rank publishes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    backend: String,
    checked: bool,
    reproducible: bool,
    place: Place,
    /// `None` in a job of one. An unspecified address means "wherever you reach the store".
    address: Option<SocketAddr>,
    card: Vec<u8>,
}

/// What meeting the other ranks yields.
pub(crate) struct Arrival {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) listener: Option<Private<TcpListener>>,
    pub(crate) roster: Roster<Record>,
}

impl Record {
    /// This rank's, with the listener on `ip` that it names.
    pub(crate) fn new(
        settings: &Settings,
        driver: &dyn Driver,
        ip: IpAddr,
    ) -> Result<(Self, Option<Private<TcpListener>>)> {
        let (address, listener) =
            (settings.launch.world_size > 1).then(|| listen(ip)).transpose()?.unzip();
        let (backend, place) = (settings.backend.clone(), host::place(settings.host_id.clone()));
        let Settings { checked, reproducible, .. } = *settings;
        Ok((Self { backend, checked, reproducible, place, address, card: driver.card() }, listener))
    }

    /// What must be the same on all ranks.
    fn common(&self) -> String {
        let debug = if self.checked { "detail" } else { "off" };
        format!(
            "C10D_BACKEND={} C10D_DEBUG={debug} C10D_REPRODUCIBLE={}",
            self.backend,
            u8::from(self.reproducible)
        )
    }
}

pub(crate) fn nonce() -> Result<u128> {
    secret::nonce().map_err(|error| Error::io("init: cannot draw a random number", error))
}

pub(crate) fn init(settings: &Settings, driver: Box<dyn Driver>) -> Result<ProcessGroup> {
    let started = Instant::now();
    let time_left = || settings.timeout.saturating_sub(started.elapsed());
    let arrival = arrive(settings, &*driver, time_left)?;
    let (store, generation) = (arrival.store.clone(), arrival.roster.generation);

    let outcome = start(settings, driver, arrival, time_left);
    if settings.launch.rank == 0 {
        if outcome.is_err() {
            rendezvous::linger(&*store, generation, settings.launch.world_size);
        } else if let Err(error) = rendezvous::tidy(&*store, generation) {
            tracing::debug!("cannot remove the keys of this init from the store: {error}");
        }
    }
    outcome
}

pub(crate) fn start(
    settings: &Settings,
    driver: Box<dyn Driver>,
    arrival: Arrival,
    time_left: impl Fn() -> Duration,
) -> Result<ProcessGroup> {
    let &Settings { launch: Launch { rank, world_size, .. }, stack_size, .. } = settings;
    let Arrival { store, listener, roster: Roster { generation, records } } = arrival;
    check_agreement(&records)?;
    check_loopback(&records)?;

    let store_host = store.route().map_or(Ipv4Addr::LOCALHOST.into(), |route| route.remote);
    let complete = |address: SocketAddr| {
        if address.ip().is_unspecified() {
            SocketAddr::new(store_host, address.port())
        } else {
            address
        }
    };
    let addresses: Vec<SocketAddr> =
        records.iter().filter_map(|record| record.address).map(complete).collect();
    let (mut places, cards): (Vec<Place>, Vec<_>) =
        records.into_iter().map(|record| (record.place, record.card)).unzip();
    driver.assign_devices(&cards, &mut places)?;
    let topology = Topology::new(&places);

    let credentials =
        Credentials { job: generation, rank, world_size, secret: Secret::new(&settings.secret.0) };
    let node = Node::start(credentials, addresses, stack_size)?;
    let job = Job {
        control: node.clone(),
        store: Arc::new(PrefixStore::new(rendezvous::prefix(generation), store.clone())),
        recorder: Arc::new(Recorder::new(
            generation,
            rank,
            world_size,
            places[rank].host_name.clone(),
            settings.trace_dir.clone(),
        )),
        object_limit: settings.object_limit,
        stack_size,
    };
    let world = GroupState::new(
        Identity { id: 0, name: "world".into(), rank, members: (0..world_size).collect() },
        node.clone(),
    );
    let met = Met {
        settings,
        node: &node,
        listener,
        world: world.clone(),
        places: &places,
        topology: &topology,
        cards,
        time_left: time_left(),
    };
    let backend = driver.start(met)?;
    let backend = if settings.checked { Checked::wrap(backend, world.clone()) } else { backend };

    // A rank that arrived at the last moment still gets time to connect.
    let group = ProcessGroup::start(
        job,
        world,
        backend,
        topology,
        time_left().max(settings.timeout.min(Duration::from_secs(1))),
    )?;
    Ok(group.with_timeout(settings.timeout))
}

fn arrive(
    settings: &Settings,
    driver: &dyn Driver,
    time_left: impl Fn() -> Duration,
) -> Result<Arrival> {
    let Launch { rank, world_size, .. } = settings.launch;
    let interface =
        settings.socket_ifname.as_deref().map(c10d_store::launch::interface_address).transpose()?;
    let options =
        TcpStoreOptions::default().secret(&settings.secret.0).stack_size(settings.stack_size);
    let connect = || settings.method.open(&settings.launch, &options.clone().timeout(time_left()));
    let mut store = connect()?;
    let (record, listener) =
        Record::new(settings, driver, listening_address(settings, store.route(), interface))?;
    let nonce = nonce()?;
    let may_retry =
        || rank != 0 && matches!(settings.method, Method::Tcp(_)) && !time_left().is_zero();
    loop {
        match rendezvous::meet(
            &*store,
            Seat { words: RANKS, rank, world_size, nonce },
            &record,
            time_left(),
            || Ok(()),
        ) {
            // That may have been rank 0's store from an earlier `init`, on its way out.
            Err(Error::Unavailable { .. }) if may_retry() => store = connect()?,
            outcome => return outcome.map(|roster| Arrival { store, listener, roster }),
        }
    }
}

fn listen(ip: IpAddr) -> Result<(SocketAddr, Private<TcpListener>)> {
    let listener =
        net::listen((ip, 0).into()).and_then(|listener| Ok((listener.local_addr()?, listener)));
    listener.map_err(|error| Error::io(format!("init: cannot listen on {ip}"), error))
}

fn listening_address(
    settings: &Settings,
    route: Option<Route>,
    interface: Option<IpAddr>,
) -> IpAddr {
    let store_has_a_name = matches!(&settings.method, Method::Tcp(master) if !master.is_loopback());
    match (interface, route.map(|route| route.local)) {
        (_, Some(local)) if settings.launch.one_host && local.is_loopback() => local,
        _ if settings.launch.one_host => Ipv4Addr::LOCALHOST.into(),
        (Some(interface), _) => interface,
        // The store's host resolves its own name to loopback, as Debian's do. Others know better.
        (None, Some(local)) if local.is_loopback() && store_has_a_name => {
            Ipv6Addr::UNSPECIFIED.into()
        }
        (None, local) => local.unwrap_or(Ipv4Addr::LOCALHOST.into()),
    }
}

fn check_agreement(records: &[Record]) -> Result<()> {
    let usual = records[0].common();
    for (rank, record) in records.iter().enumerate() {
        let theirs = record.common();
        if theirs != usual {
            return Err(Error::config(format!(
                "init: rank {rank} has {theirs} but rank 0 has {usual}; they must be the same on all ranks"
            )));
        }
        if record.address.is_none() && records.len() > 1 {
            return Err(Error::config(format!("init: the record of rank {rank} is damaged")));
        }
    }
    Ok(())
}

/// A rank on loopback would otherwise look dead to those that have another loopback.
fn check_loopback(records: &[Record]) -> Result<()> {
    let is_hidden = |record: &Record| record.address.is_some_and(|at| at.ip().is_loopback());
    let Some(hidden) = records.iter().position(is_hidden) else { return Ok(()) };
    let network = |record: &Record| record.place.boot_id.clone().zip(record.place.network);
    let own = network(&records[hidden]);
    let is_far = |record| own.is_some() && network(record).is_some_and(|its| Some(its) != own);
    records.iter().position(is_far).map_or(Ok(()), |far| {
        Err(Error::config(format!(
            "init: rank {hidden} listens on loopback, but rank {far} is on another host; set C10D_SOCKET_IFNAME to an interface that joins them"
        )))
    })
}
