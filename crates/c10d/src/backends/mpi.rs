//! Starting the MPI backend. MPI gives the rank and the size, and takes the store's place.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use c10d_bootstrap::rendezvous::Roster;
use c10d_bootstrap::roster;
use c10d_core::agreement::Arbiter;
use c10d_core::backend::Backend;
use c10d_core::ranks::check_world_size;
use c10d_core::topology::Place;
use c10d_core::{Charter, Error, ProcessGroup, Result, Topology};
use c10d_mpi::rsmpi::topology::Communicator;
use c10d_mpi::setup::Assembly;
use c10d_store::MemoryStore;
use c10d_sys::net;

use crate::driver::{Driver, StartContext, decode, encode};
use crate::settings::Settings;
use crate::start;
use crate::start::{Plan, Rendezvous};

pub(crate) fn init(
    mut settings: Settings,
    theirs: Option<&dyn Communicator>,
) -> Result<ProcessGroup> {
    let started = Instant::now();
    let interface = settings.named_addresses()?.map(|addresses| addresses[0]);
    let assembly = Assembly::meet(theirs, settings.timeout, settings.stack_size)?;
    let (rank, size) = (assembly.rank(), assembly.size());
    let launch = &mut settings.launch;
    // Under a launcher that it does not know, MPI quietly makes every process a world of its own.
    if theirs.is_none() && launch.world_size > 1 && launch.world_size != size {
        return Err(Error::config(format!(
            "init: the launcher started {} ranks, but MPI's world has {size}; start the job with the mpirun of {}",
            launch.world_size,
            c10d_mpi::setup::library()
        )));
    }
    check_world_size("the size of MPI's world", size)?;
    launch.rank = rank;
    launch.world_size = size;

    let abandon = assembly.way_out();
    let driver = Box::new(Setup { assembly });
    let rendezvous = match exchange_records(&settings, &driver, interface) {
        Ok(rendezvous) => rendezvous,
        Err(error) => {
            abandon();
            return Err(error);
        }
    };
    let time_left = || settings.timeout.saturating_sub(started.elapsed());
    let charter = Charter {
        numbers: (0..size).collect(),
        epoch: 0,
        arbiter: Arbiter::Store,
        store_host: None,
        min_world_size: 1,
        membership: None,
    };
    let plan = Plan { lineage: rendezvous.roster.generation, charter, watch: &|_, _| {} };
    let outcome = start::start(&settings, driver, rendezvous, plan, time_left)
        .and_then(|(world, connected)| connected.map(|()| world));
    // All ranks see alike that their settings differ, so a `Config` error leaves none waiting.
    if let Err(error) = &outcome
        && !matches!(error, Error::Config { .. })
    {
        abandon();
    }
    outcome
}

/// Does through MPI what the other backends do through the store.
fn exchange_records(
    settings: &Settings,
    driver: &Setup,
    interface: Option<IpAddr>,
) -> Result<Rendezvous> {
    let own = (roster::place(settings.host_id.clone()), start::nonce()?);
    let all: Vec<(Place, u128)> = decode(&driver.assembly.all_gather(&encode(&own))?)?;
    let (places, nonces): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let address = match Topology::new(&places).host_count() {
        1 if settings.host_id.is_none() => Ipv4Addr::LOCALHOST.into(),
        _ => interface.unwrap_or_else(net::outward_address),
    };
    let (record, listeners) = start::own_record(settings, driver, &[address])?;
    let records = decode(&driver.assembly.all_gather(&encode(&record))?)?;
    let roster = Roster { generation: nonces[0], records, relayed: None };
    Ok(Rendezvous { store: Arc::new(MemoryStore::new()), listeners, roster })
}

struct Setup {
    assembly: Assembly,
}

impl Driver for Setup {
    fn peer_info(&self) -> Vec<u8> {
        Vec::new()
    }

    fn start(self: Box<Self>, context: StartContext<'_>) -> Result<Box<dyn Backend>> {
        if !context.listeners.is_empty() {
            context.node.open(context.listeners, |_, _, _| {}, context.time_left)?;
        }
        let Settings { reproducible, stack_size, .. } = *context.settings;
        let job_id = context.node.credentials().job as u64;
        Ok(self.assembly.backend(context.world, job_id, reproducible, stack_size))
    }
}
