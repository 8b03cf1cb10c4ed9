//! Starting jobs that are large enough to relay their roster.

#[path = "../support/crowd.rs"]
mod crowd;

use std::thread;

use c10d::store::{MemoryStore, TcpStore, TcpStoreServer};
use c10d::{ReduceOp, Transport};
use c10d_testkit::Job;

use crate::support::*;

/// Two ranks have others below them.
const RANKS: usize = 70;

#[test]
fn the_bytes_through_the_store_grow_linearly() {
    crowd::job().run(|process| {
        let loads = [100, 400].map(|ranks| crowd::load_on_the_store(&process, ranks));
        if let [Some((few, _)), Some((many, _))] = loads {
            // If every rank fetched the list, it would be 16 times as many.
            assert!(many < 8 * few, "{few} and {many} bytes");
        }
    });
}

#[test]
fn all_but_the_first_ranks_get_the_roster_from_another_rank() {
    for tls in [false, true] {
        Wiring { sockets: 1, tls }.apply(Job::new(1).on_hosts(&[0])).run(|process| {
            crowd::raise_descriptor_limit();
            let server =
                TcpStoreServer::bind(([127, 0, 0, 1], 0).into(), &store_options()).unwrap();
            let address = server.local_addr();
            let init = |rank| {
                let store = TcpStore::connect(address, &store_options()).unwrap();
                let builder = c10d::builder().store(store).rank(rank).world_size(RANKS);
                // A long name makes the list stand out among the other bytes.
                let pg =
                    builder.host_id("x".repeat(1000)).transport(Transport::Tcp).init().unwrap();
                let mut sum = [rank as u64];
                pg.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
                assert_eq!(sum, [(0..RANKS as u64).sum::<u64>()]);
                pg
            };
            let _groups = thread::scope(|threads| {
                let ranks =
                    Vec::from_iter((0..RANKS).map(|rank| threads.spawn(move || init(rank))));
                Vec::from_iter(ranks.into_iter().map(|rank| rank.join().unwrap()))
            });
            let connections = process.network().connections();
            let readers = connections
                .iter()
                .filter(|it| it.peer == address && it.bytes > 1000 * RANKS as u64);
            assert_eq!(readers.count(), 32);
        });
    }
}

#[test]
fn ranks_whose_parent_gives_up_still_learn_why() {
    let store = MemoryStore::new();
    thread::scope(|threads| {
        for rank in 0..RANKS {
            let builder = c10d::builder().store(store.clone()).rank(rank).world_size(RANKS);
            threads.spawn(move || {
                let error = builder.reproducible(rank == 50).init().unwrap_err();
                assert_says(
                    &error,
                    "rank 50 has C10D_BACKEND=gloo C10D_DEBUG=off C10D_REPRODUCIBLE=1",
                );
            });
        }
    });
}

#[test]
fn all_ranks_learn_why_rank_zero_refused_the_list_before_its_store_goes() {
    Job::new(1).on_hosts(&[0]).run(|_| {
        thread::scope(|threads| {
            for rank in 0..RANKS {
                let builder = c10d::builder().init_method("tcp://127.0.0.1:29500").rank(rank);
                threads.spawn(move || {
                    // The odd one comes last, so that all are on the list.
                    sleep_ms(if rank == 50 { 2000 } else { 0 });
                    let builder = builder.world_size(RANKS + usize::from(rank == 50));
                    let error = builder.timeout(PROMPTLY * 2).init().unwrap_err();
                    assert_says(&error, "rank 50 has world size 71");
                });
            }
        });
    });
}
