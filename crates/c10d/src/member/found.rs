//! Starting a job's first generation.

use std::sync::atomic::{AtomicU64, Ordering};

use c10d_bootstrap::launch::{Desk, Method, Report};
use c10d_bootstrap::lobby::Lobby;
use c10d_bootstrap::rendezvous;
use c10d_core::agreement::Arbiter;
use c10d_core::failure::Cause;
use c10d_core::{Charter, Membership, ProcessGroup, Result};
use c10d_sys::countdown::Countdown;

use super::{Generation, JobStore, Member};
use crate::backends;
use crate::settings::Settings;
use crate::start::{self, Plan};

/// How many jobs this process has started under its launcher, which follows the highest epoch.
static FOUNDED: AtomicU64 = AtomicU64::new(0);

pub(crate) fn found(mut settings: Settings) -> Result<ProcessGroup> {
    let driver = backends::driver(&settings)?;
    let countdown = Countdown::start(settings.timeout);
    let time_left = || countdown.left();
    let desk = if settings.launch.is_launchers_job() { Desk::from_environment()? } else { None };
    desk.iter().for_each(|desk| desk.report(&Report::Starting));
    settings.ticket = desk.as_ref().map(|desk| desk.ticket);
    let rendezvous = start::meet_through_store(&settings, &*driver, time_left)?;

    let Settings { launch, method, is_elastic, .. } = settings.clone();
    let (client, generation) = (rendezvous.store.clone(), rendezvous.roster.generation);
    let records = &rendezvous.roster.records;
    // Ranks that are threads, say, share one ticket and are not the launcher's job.
    let desk = desk.filter(|_| records.iter().all(|record| record.ticket.is_some()));
    let store = (launch.world_size > 1 || !matches!(method, Method::Private)).then(|| JobStore {
        client: client.clone(),
        method,
        launch: launch.clone(),
    });
    let member = Member::new(settings, generation, store, desk);
    member.light_beacon(&rendezvous.listeners)?;
    if launch.rank == 0 {
        Lobby(&*client).reopen()?;
    }

    let numbers: Vec<usize> = (0..launch.world_size).collect();
    let store_host = records[0].serves_store.then_some(0);
    let first = Generation::new(&member, records, &numbers, numbers.len(), store_host);
    let charter = Charter {
        numbers,
        epoch: member.desk.as_ref().map_or(0, |_| FOUNDED.fetch_add(1, Ordering::Relaxed) << 32),
        arbiter: Arbiter::Store,
        store_host,
        min_world_size: member.settings.min_world_size,
        membership: Some(first.clone()),
    };
    let plan = Plan { lineage: generation, charter, watch: &|_, _| {} };
    let started = start::start(&member.settings, driver, rendezvous, plan, time_left);
    let has_connected = matches!(started, Ok((_, Ok(()))));
    // A rank may die while a slower one is still connecting. An elastic job's first step mends that.
    let outcome = started.and_then(|(world, connected)| {
        let can_mend = is_elastic && matches!(world.failure(), Some(Cause::Lost { .. }));
        connected.or_else(|error| if can_mend { Ok(()) } else { Err(error) })?;
        first.note(&world);
        Ok(world)
    });
    if launch.rank == 0 && outcome.is_err() {
        rendezvous::linger(&*client, generation, launch.world_size);
    } else if launch.rank == 0
        && has_connected
        && let Err(error) = rendezvous::tidy(&*client, generation, launch.world_size)
    {
        tracing::debug!("cannot remove the keys of this init from the store: {error}");
    }
    outcome
}
