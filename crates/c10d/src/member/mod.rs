//! A process's part in a job, which outlasts the job's groups.
//!
//! A job that grows is started anew from a new roster, with new ports, threads and links. Each such
//! start is a [`Generation`]. The [`Member`] is what a process keeps from one to the next.

mod admit;
mod found;
mod invitation;
mod join;
mod porter;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock};

use c10d_bootstrap::interface;
use c10d_bootstrap::launch::{Desk, Launch, Method, Report, Roll, Ticket};
use c10d_bootstrap::roster::RankRecord;
use c10d_core::call::Op;
use c10d_core::{Error, Membership, ProcessGroup, Result, Store};
use c10d_sys::process::CloseOnFork;
use c10d_sys::{net, wait_notice};
use parking_lot::Mutex;

pub(crate) use self::found::found;
pub(crate) use self::join::join;
use self::porter::Porter;
use crate::settings::Settings;

/// How many ranks that the job has gone on without are named to the launcher each time.
const FORMER_KEPT: usize = 256;

pub(crate) struct Member {
    settings: Settings,
    /// The job's first generation. All generations keep their keys under its prefix.
    lineage: u128,
    /// A job of one has no need of its store until it admits others.
    store: OnceLock<JobStore>,
    /// A port for each address that this process has had. See `Node::watch_beacons`.
    beacons: Mutex<BTreeMap<IpAddr, CloseOnFork<TcpListener>>>,
    porter: OnceLock<Porter>,
    desk: Option<Desk>,
    /// The latest that the launcher has been told, or would have been if this rank spoke for its node.
    roll: Mutex<Option<Roll>>,
}

/// A store, and how it was reached.
#[derive(Clone)]
struct JobStore {
    client: Arc<dyn Store>,
    method: Method,
    launch: Launch,
}

pub(crate) struct Generation {
    pub(crate) member: Arc<Member>,
    /// By the ranks' numbers.
    tickets: BTreeMap<usize, Ticket>,
    next_number: usize,
    /// Whether any rank listens on more than loopback.
    is_exposed: bool,
    /// The number of the rank whose process serves the store.
    store_host: Option<usize>,
}

impl Member {
    fn new(
        settings: Settings,
        lineage: u128,
        store: Option<JobStore>,
        desk: Option<Desk>,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            lineage,
            store: store.map_or_else(OnceLock::new, OnceLock::from),
            beacons: Mutex::default(),
            porter: OnceLock::new(),
            desk,
            roll: Mutex::default(),
        })
    }

    /// Keeps the first of `listeners` open for good, unless its address has a beacon already.
    fn light_beacon(&self, listeners: &[CloseOnFork<TcpListener>]) -> Result<Option<SocketAddr>> {
        let light = |listener: &CloseOnFork<TcpListener>| match self
            .beacons
            .lock()
            .entry(listener.local_addr()?.ip())
        {
            Entry::Occupied(beacon) => beacon.get().local_addr(),
            Entry::Vacant(none) => {
                none.insert(CloseOnFork::new(listener.try_clone()?)).local_addr()
            }
        };
        listeners
            .first()
            .map(light)
            .transpose()
            .map_err(|error| Error::io("init: cannot listen", error))
    }

    fn store(&self) -> &JobStore {
        self.store.get_or_init(|| {
            let Settings { method, launch, .. } = &self.settings;
            let launch = Launch { one_host: false, ..launch.clone() };
            let shared = Method::of_job_of_one().and_then(|method| {
                let client = method.open(&launch, &self.settings.store_options());
                let warn = |error: &Error| wait_notice::warn(&format!("no rank can join: {error}"));
                Some((client.inspect_err(warn).ok()?, method))
            });
            let private =
                || (Arc::new(c10d_store::MemoryStore::new()) as Arc<dyn Store>, method.clone());
            let (client, method) = shared.unwrap_or_else(private);
            JobStore { client, method, launch }
        })
    }

    /// Starts to look out for newcomers, if that falls to this rank: the lowest on each host does it.
    pub(crate) fn attend(&self, group: &ProcessGroup) -> Result<()> {
        if group.local_rank() != 0 {
            return Ok(());
        }
        if self.porter.get().is_none() {
            let crowd = if group.rank() == 0 { 1 } else { group.topology().host_count() };
            let _ = self.porter.set(Porter::start(&self.settings, self.store(), crowd)?);
        }
        if let Some(porter) = self.porter.get().filter(|_| !group.has_store()) {
            porter.serve_successor();
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn has_guests(&self) -> bool {
        self.porter.get().is_some_and(Porter::has_guests)
    }

    /// Turns away the newcomers that are waiting, and those that are yet to come.
    pub(crate) fn close_doors(&self) {
        let roll = self.roll.lock().clone();
        if let Some(roll) = roll {
            self.announce(Roll { is_final: true, ..roll });
        }
        if let Some(porter) = self.porter.get() {
            porter.close();
        }
    }

    /// Tells the launcher, if this is the lowest of its ranks.
    fn announce(&self, roll: Roll) {
        if let Some(desk) = &self.desk {
            let is_own = |ticket: &&Ticket| ticket.launcher == desk.ticket.launcher;
            if roll.members.iter().find(is_own) == Some(&desk.ticket) {
                desk.report(&Report::Roll(roll.clone()));
            }
            *self.roll.lock() = Some(roll);
        }
    }
}

impl Generation {
    fn new(
        member: &Arc<Member>,
        records: &[RankRecord],
        numbers: &[usize],
        next_number: usize,
        store_host: Option<usize>,
    ) -> Arc<Self> {
        let ticket = |(&number, record): (&usize, &RankRecord)| Some((number, record.ticket?));
        Arc::new(Self {
            member: member.clone(),
            tickets: numbers.iter().zip(records).filter_map(ticket).collect(),
            next_number,
            is_exposed: records.iter().any(RankRecord::is_exposed),
            store_host: store_host.map(|rank| numbers[rank]),
        })
    }

    pub(crate) fn of(group: &ProcessGroup) -> Result<Arc<Self>> {
        let membership: Arc<dyn std::any::Any + Send + Sync> = group.membership(Op::Admit)?;
        Ok(membership.downcast().expect("this crate starts every job"))
    }
}

impl Membership for Generation {
    fn admit(&self, group: &ProcessGroup) -> Result<Option<ProcessGroup>> {
        if self.member.settings.is_elastic {
            return Err(Error::invalid_argument(
                "admit: an elastic job lets newcomers in by itself, and gives them its state",
            ));
        }
        self.member.attend(group)?;
        if group.highest(Op::Admit, self.member.has_guests().into())? == 0 {
            return Ok(None);
        }
        self.let_in(group, |_, _| Ok(()))
    }

    fn note(&self, group: &ProcessGroup) {
        let Some(epoch) = group.epoch().filter(|_| self.member.desk.is_some()) else { return };
        let ticket = |number| self.tickets.get(number).copied();
        let members: Vec<Ticket> = group.job_ranks().iter().filter_map(ticket).collect();
        let present: BTreeSet<&Ticket> = members.iter().collect();
        let earlier = self.member.roll.lock().take();
        let mut former = earlier.map_or(Vec::new(), |roll| [roll.former, roll.members].concat());
        former.retain(|ticket| !present.contains(ticket));
        former.drain(..former.len().saturating_sub(FORMER_KEPT));
        self.member.announce(Roll { epoch, is_final: false, members, former });
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").finish_non_exhaustive()
    }
}

impl JobStore {
    /// Where a rank of a growing job listens. No address stands for "that of the store's host", since
    /// the ranks may have come through different stores.
    fn listening_addresses(&self, settings: &Settings, one_host: bool) -> Result<Vec<IpAddr>> {
        let launch = Launch { one_host, ..self.launch.clone() };
        let named = settings.named_addresses()?;
        let ips = interface::listening_addresses(&launch, &self.method, self.client.route(), named);
        let specific = |ip: IpAddr| if ip.is_unspecified() { net::outward_address() } else { ip };
        Ok(ips.into_iter().map(specific).collect())
    }
}
