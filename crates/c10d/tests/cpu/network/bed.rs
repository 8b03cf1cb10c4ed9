//! Jobs whose store has a host of its own, and the checks that tests on them share.

use std::any::Any;
use std::net::Ipv4Addr;
use std::time::Duration;

use c10d::store::TcpStoreServer;
use c10d::{Error, ProcessGroup, Result};
use c10d_testkit::{Connection, Job, Rank, Variables};

use crate::support::store_options;

/// A port that is free, since the store's host is new.
const STORE_PORT: u16 = 29500;
/// [`start`] sends this much each way on each socket between ranks. No other connection carries a
/// quarter.
const WARM_UP: usize = 128 << 10;

fn launcher() -> (Box<dyn Any>, Variables) {
    let address = (Ipv4Addr::UNSPECIFIED, STORE_PORT).into();
    (Box::new(TcpStoreServer::bind(address, &store_options()).unwrap()), Vec::new())
}

/// A job with rank `r` on host `hosts[r]`, and the store on the host after the last of those.
pub(crate) fn job_with_store_apart(hosts: &[usize]) -> Job {
    let store = hosts.iter().max().unwrap() + 1;
    Job::new(hosts.len())
        .on_hosts(hosts)
        .launcher_on_host(store, launcher)
        .env("MASTER_ADDR", Job::address(store))
        .env("MASTER_PORT", STORE_PORT)
        .env("TORCHELASTIC_USE_AGENT_STORE", "True")
        .deadline(Duration::from_secs(40))
}

/// A job with rank `r` on host `r`, and the store on host `size`.
pub(crate) fn spread_job(size: usize) -> Job {
    job_with_store_apart(&Vec::from_iter(0..size))
}

/// Joins the job, and returns once all ranks have used all their data connections.
pub(crate) fn start(rank: &Rank) -> ProcessGroup {
    let pg = c10d::init().unwrap();
    let sockets = std::env::var("C10D_SOCKETS").map_or(1, |count| count.parse().unwrap());
    exchange(&pg, sockets * WARM_UP).unwrap();
    rank.meet("started", 0..rank.size);
    pg
}

/// Has every rank send every other `len` checked bytes, so that each link is needed.
pub(crate) fn exchange(pg: &ProcessGroup, len: usize) -> Result<()> {
    let (own, size) = (pg.rank(), pg.world_size());
    for distance in 1..size {
        let (to, from) = ((own + distance) % size, (own + size - distance) % size);
        let mut received = vec![u8::MAX; len];
        pg.send_recv(&vec![own as u8; len], to, &mut received, from, 77)?;
        assert!(received == vec![from as u8; len]);
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Control,
    Data,
    Store,
}

/// Resets this rank's connections of one kind to `host`, or to any host, and returns how many there
/// were. The kinds can be told apart after [`start`].
pub(crate) fn reset(rank: &Rank, kind: Kind, host: Option<usize>) -> usize {
    let kind_of = |connection: &Connection| match connection.bytes {
        _ if connection.peer.port() == STORE_PORT => Kind::Store,
        bytes if bytes >= WARM_UP as u64 / 4 => Kind::Data,
        _ => Kind::Control,
    };
    let connections = rank.network().connections().into_iter();
    connections
        .filter(|it| kind_of(it) == kind && host.is_none_or(|host| it.peer_host() == Some(host)))
        .filter(Connection::reset)
        .count()
}

/// Has each of the `living` ranks shrink the world, and returns those that go on.
///
/// Checks that they agree on who they are, that their group works, and that the rest get `Excluded`.
/// So it fails if two groups both go on.
pub(crate) fn regroup(world: &ProcessGroup, rank: &Rank, living: &[usize]) -> Vec<usize> {
    let outcome = world.shrink();
    assert!(matches!(outcome, Ok(_) | Err(Error::Excluded { .. })), "{}", outcome.unwrap_err());
    rank.post(&format!("goes-on-{}", rank.rank), outcome.is_ok());
    let goes_on = |other: &usize| rank.fetch::<bool>(&format!("goes-on-{other}"));
    let members: Vec<usize> = living.iter().copied().filter(goes_on).collect();
    if let Ok(pg) = &outcome {
        assert_eq!(pg.parent_ranks().unwrap(), members);
        exchange(pg, 1000).unwrap();
        assert_eq!(pg.all_gather_object(&rank.rank).unwrap(), members);
    }
    // An excluded rank stays until here, so that its exit cannot be what lets the others go on.
    rank.meet("regrouped", living.iter().copied());
    members
}

/// Checks that `shrink` keeps all of the `living` ranks.
#[track_caller]
pub(crate) fn assert_all_go_on(world: &ProcessGroup, rank: &Rank, living: &[usize]) {
    assert_eq!(regroup(world, rank, living), living);
}
