//! The rendezvous of a large job, with threads for ranks and the real store.

use std::net::SocketAddr;
use std::sync::{Arc, Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use c10d::store::{TcpStore, TcpStoreOptions};
use c10d_bootstrap::relay::Relay;
use c10d_bootstrap::rendezvous::{Participant, RANKS, meet};
use c10d_testkit::{Job, Rank};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::{Mutex, MutexGuard};

use crate::support::serve_store;

/// About as long as a real rank's.
type Record = (usize, [[u8; 32]; 4]);

/// Passes the list on in memory.
struct MemoryRelay<'a> {
    lists: &'a [OnceLock<Arc<[u8]>>],
    /// Each rank decodes all records. They take turns, since all at once would not fit in memory.
    turns: &'a Mutex<()>,
    turn: Mutex<Option<MutexGuard<'a, ()>>>,
}

impl Relay for MemoryRelay<'_> {
    fn address(&self) -> Vec<u8> {
        vec![0; 7]
    }

    fn fetch(&self, _: u128, parent: usize, _: &[u8]) -> Option<Arc<[u8]>> {
        let list = self.lists[parent].wait().clone();
        *self.turn.lock() = Some(self.turns.lock());
        Some(list)
    }
}

pub(crate) fn raise_descriptor_limit() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

/// Two processes in a network of their own: one for the ranks and one for the store, since each
/// needs a descriptor for every rank.
pub(crate) fn job() -> Job {
    Job::new(2).on_hosts(&[0, 0]).deadline(Duration::from_secs(900))
}

/// The bytes that pass through the store, and the requests that it gets, when `world_size` ranks
/// meet. Only the first process of the [`job`] gets them.
pub(crate) fn load_on_the_store(process: &Rank, world_size: usize) -> Option<(u64, u64)> {
    raise_descriptor_limit();
    let name = format!("store-{world_size}");
    let server = (process.rank == 1).then(serve_store);
    if let Some(server) = &server {
        process.post(&name, server.local_addr());
    }
    let load = server.is_none().then(|| meet_at(process.fetch(&name), process, world_size));
    process.meet(&format!("met-{world_size}"), 0..2);
    load
}

fn meet_at(address: SocketAddr, process: &Rank, world_size: usize) -> (u64, u64) {
    let lists = vec![OnceLock::new(); world_size];
    let turns = Mutex::new(());
    let started = Barrier::new(world_size);
    let run = |rank: usize| {
        started.wait();
        let store = TcpStore::connect(address, &TcpStoreOptions::default()).unwrap();
        let relay = MemoryRelay { lists: &lists, turns: &turns, turn: Mutex::new(None) };
        let nonce = u128::MAX - rank as u128;
        let participant = Participant { words: RANKS, rank, world_size, nonce };
        let record: Record = (rank, [[7; 32]; 4]);
        let roster =
            meet(&store, participant, &record, Some(&relay), Duration::MAX, || Ok(())).unwrap();
        assert!(roster.records.iter().map(|record| record.0).eq(0..world_size));
        if let Some(list) = roster.relayed {
            lists[rank].set(list).unwrap();
        }
        store
    };
    let _clients: Vec<TcpStore> = thread::scope(|threads| {
        let spawn = |rank| {
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(threads, move || run(rank))
        };
        let ranks: Vec<_> = (0..world_size).map(|rank| spawn(rank).unwrap()).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    let connections = process.network().connections();
    let clients: Vec<_> = connections.iter().filter(|it| it.peer == address).collect();
    assert_eq!(clients.len(), world_size);
    // Each request is one segment.
    (clients.iter().map(|it| it.bytes).sum(), clients.iter().map(|it| it.segments_sent).sum())
}
