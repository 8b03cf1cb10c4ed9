//! Starting the MPI backend. MPI gives the rank and the size, and takes the store's place.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Instant;

use c10d_bootstrap::rendezvous::Roster;
use c10d_bootstrap::roster;
use c10d_bootstrap::roster::RankRecord;
use c10d_core::backend::Backend;
use c10d_core::ranks::check_world_size;
use c10d_core::topology::Place;
use c10d_core::{Error, ProcessGroup, Result, Topology};
use c10d_mpi::rsmpi::topology::Communicator;
use c10d_mpi::setup::Assembly;
use c10d_store::MemoryStore;
use c10d_sys::net;
use c10d_sys::process::CloseOnFork;

use crate::driver::{Driver, StartContext, decode, encode};
use crate::settings::Settings;
use crate::start;
use crate::start::Arrival;

pub(crate) fn init(
    mut settings: Settings,
    theirs: Option<&dyn Communicator>,
) -> Result<ProcessGroup> {
    let started = Instant::now();
    let interface = settings
        .socket_ifname
        .as_deref()
        .map(c10d_bootstrap::interface::interface_address)
        .transpose()?;
    let assembly = Assembly::meet(theirs, settings.timeout, settings.stack_size)?;
    let (rank, size, launch) = (assembly.rank(), assembly.size(), &mut settings.launch);
    // Under a launcher that it does not know, MPI quietly makes every process a world of its own.
    if theirs.is_none() && launch.world_size > 1 && launch.world_size != size {
        return Err(Error::config(format!(
            "init: the launcher started {} ranks, but MPI's world has {size}; start the job with the mpirun of {}",
            launch.world_size,
            c10d_mpi::setup::library()
        )));
    }
    check_world_size("the size of MPI's world", size)?;
    (launch.rank, launch.world_size) = (rank, size);

    let (abandon, driver) = (assembly.way_out(), Box::new(Setup { assembly }));
    let (generation, records, listener) =
        introduce(&settings, &driver, interface).inspect_err(|_| abandon())?;
    let arrival = Arrival {
        store: Arc::new(MemoryStore::new()),
        listener,
        roster: Roster { generation, records },
    };
    let time_left = || settings.timeout.saturating_sub(started.elapsed());
    start::start(&settings, driver, arrival, time_left).inspect_err(|error| {
        // All ranks see alike that their settings differ, so none is left waiting.
        if !matches!(error, Error::Config { .. }) {
            abandon();
        }
    })
}

/// Gives the job's number, every rank's record, and this rank's listener.
fn introduce(
    settings: &Settings,
    driver: &Setup,
    interface: Option<IpAddr>,
) -> Result<(u128, Vec<RankRecord>, Option<CloseOnFork<TcpListener>>)> {
    let own = (roster::place(settings.host_id.clone()), start::nonce()?);
    let (places, nonces): (Vec<_>, Vec<_>) =
        decode::<(Place, u128)>(&driver.assembly.all_gather(&encode(&own))?)?.into_iter().unzip();
    let address = match Topology::new(&places).host_count() {
        1 if settings.host_id.is_none() => Ipv4Addr::LOCALHOST.into(),
        _ => interface.unwrap_or_else(net::outward_address),
    };
    let (record, listener) = start::own_record(settings, driver, address)?;
    Ok((nonces[0], decode(&driver.assembly.all_gather(&encode(&record))?)?, listener))
}

struct Setup {
    assembly: Assembly,
}

impl Driver for Setup {
    fn peer_info(&self) -> Vec<u8> {
        Vec::new()
    }

    fn start(self: Box<Self>, context: StartContext<'_>) -> Result<Box<dyn Backend>> {
        context
            .listener
            .map_or(Ok(()), |listener| context.node.open(listener, |_, _| {}, context.time_left))?;
        let Settings { reproducible, stack_size, .. } = *context.settings;
        Ok(self.assembly.backend(
            context.world,
            context.node.credentials.job as u64,
            reproducible,
            stack_size,
        ))
    }
}
