//! The roster of a grown job, and starting from it. Members and newcomers do that alike.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use c10d_bootstrap::rendezvous::Roster;
use c10d_bootstrap::roster::RankRecord;
use c10d_control::node::Node;
use c10d_core::agreement::Arbiter;
use c10d_core::backend::GroupState;
use c10d_core::failure::Cause;
use c10d_core::{Charter, ProcessGroup, Result};
use c10d_sys::countdown::Countdown;
use c10d_sys::process::CloseOnFork;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Generation, Member};
use crate::driver::Driver;
use crate::settings::Settings;
use crate::start::{self, Plan, Rendezvous};

#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    pub(super) lineage: u128,
    pub(super) generation: u128,
    pub(super) epoch: u64,
    /// The members, and then the newcomers.
    pub(super) records: Vec<RankRecord>,
    pub(super) beacons: Vec<SocketAddr>,
    pub(super) numbers: Vec<usize>,
    /// The newcomers' knocks.
    pub(super) nonces: Vec<u128>,
    pub(super) arbiter: Arbiter,
    pub(super) store_host: Option<usize>,
    /// How long the ranks have to connect.
    pub(super) limit: Duration,
}

/// What a rank has made ready before it published its record.
pub(super) struct Equipment {
    pub(super) driver: Box<dyn Driver>,
    pub(super) listeners: Vec<CloseOnFork<TcpListener>>,
}

/// A generation that has started, and does not stand yet.
pub(super) struct Trial {
    pub(super) group: ProcessGroup,
    pub(super) generation: Arc<Generation>,
    /// Whether a failure of the old group ends the trial.
    is_abortable: Arc<AtomicBool>,
}

impl Trial {
    /// Once this rank has voted for the group, only the agreement can end it.
    pub(super) fn pledge(&self) {
        self.is_abortable.store(false, Ordering::SeqCst);
    }
}

impl Invitation {
    /// How many of the ranks are members already.
    pub(super) fn members(&self) -> usize {
        self.records.len() - self.nonces.len()
    }

    /// Connects as `rank`. A member gives up as soon as its `old` group fails.
    pub(super) fn take_up(
        self,
        member: &Arc<Member>,
        mut settings: Settings,
        rank: usize,
        Equipment { driver, listeners }: Equipment,
        old: Option<&ProcessGroup>,
    ) -> Result<Trial> {
        let Self { lineage, records, beacons, numbers, epoch, arbiter, store_host, limit, .. } =
            self;
        (settings.launch.rank, settings.launch.world_size) = (rank, records.len());
        let next_number = numbers.last().map_or(0, |last| last + 1);
        let generation = Generation::new(member, &records, &numbers, next_number, store_host);
        let min_world_size = settings.min_world_size;
        let membership = Some(generation.clone() as _);
        let charter = Charter { numbers, epoch, arbiter, store_host, min_world_size, membership };

        let is_abortable = Arc::new(AtomicBool::new(true));
        let control = Mutex::new(None);
        let watch = |node: &Arc<Node>, world: &Arc<GroupState>| {
            *control.lock() = Some(node.clone());
            let (node, world) = (Arc::downgrade(node), Arc::downgrade(world));
            let is_abortable = is_abortable.clone();
            let abort = move || {
                if is_abortable.load(Ordering::SeqCst)
                    && let Some((node, world)) = node.upgrade().zip(world.upgrade())
                {
                    world.poison(Cause::Closed);
                    node.stop_opening();
                }
            };
            if let Some(old) = old {
                old.on_failure(abort);
            }
        };
        let roster = Roster { generation: self.generation, records, relayed: None };
        let rendezvous = Rendezvous { store: member.store().client.clone(), listeners, roster };
        let countdown = Countdown::start(limit);
        let plan = Plan { lineage, charter, watch: &watch };
        let (group, connected) =
            start::start(&settings, driver, rendezvous, plan, || countdown.left())?;
        connected?;
        // Not sooner: until now, a rank that has given up should be seen to be gone.
        control.into_inner().inspect(|node| node.watch_beacons(beacons));
        Ok(Trial { group, generation, is_abortable })
    }
}
