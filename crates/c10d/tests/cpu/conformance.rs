//! The conformance suite, on every layout and with every algorithm.

use c10d::store::MemoryStore;
use c10d::{ProcessGroup, Transport};
use c10d_gloo_like::testing::{edges, force_each_algorithm};
use c10d_testkit::conformance;

use crate::support::*;

fn whole_suite(pg: &ProcessGroup) {
    conformance::all(pg, &edges(pg.world_size(), pg.topology().host_count()));
}

#[test]
#[cfg(feature = "shm")]
fn the_suite_passes_on_shared_memory() {
    for size in [1, 2, 3, 4, 5, 8] {
        job(size, Layout::Shm).run(|_| whole_suite(&c10d::init().unwrap()));
    }
}

#[test]
fn the_suite_passes_on_tcp() {
    for size in [1, 2, 3, 4, 5, 8] {
        job(size, Layout::Tcp).run(|_| {
            let pg = c10d::init().unwrap();
            whole_suite(&pg);
            assert_eq!(segments(), 0);
        });
    }
}

#[test]
#[cfg(feature = "shm")]
fn the_suite_passes_across_hosts() {
    for hosts in [&[0, 0, 1, 1][..], &[0, 0, 0, 1], &[0, 1, 1, 2, 2, 2], &[0, 1, 0, 1, 0]] {
        job_on_hosts(hosts).run(|rank| {
            let pg = c10d::init().unwrap();
            let neighbours =
                |ranks: &[usize]| ranks.iter().filter(|&&host| host == hosts[rank.rank]).count();
            let found_hosts: Vec<_> = pg.topology().ranks().iter().map(|rank| rank.host).collect();
            assert_eq!(found_hosts, hosts);
            assert_eq!(pg.local_rank(), neighbours(&hosts[..rank.rank]));
            assert_eq!(segments() > 0, neighbours(hosts) > 1);
            whole_suite(&pg);
        });
    }
}

#[test]
fn the_suite_passes_with_several_sockets_and_with_tls() {
    for wiring in &Wiring::ALL[1..] {
        wiring.apply(job_on_hosts(&[0, 1, 1])).run(|_| whole_suite(&c10d::init().unwrap()));
    }
}

#[test]
fn every_algorithm_chosen_by_name_gives_right_results() {
    for &layout in LAYOUTS {
        for size in [2, 3, 4, 5, 8] {
            job(size, layout).run(|_| {
                for list in force_each_algorithm() {
                    let pg = c10d::builder().algorithm(list).init().unwrap();
                    conformance::shapes(&pg);
                    if size == 3 {
                        conformance::types(&pg);
                        conformance::sizes(&pg, &[(2 << 20) + 4096]);
                    }
                }
            });
        }
    }
}

#[test]
fn the_suite_passes_when_checked_and_reproducible() {
    for &layout in LAYOUTS {
        job(3, layout)
            .env("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
            .env("C10D_REPRODUCIBLE", "1")
            .run(|_| conformance::all(&c10d::init().unwrap(), &[3 << 20]));
    }
}

#[test]
fn random_sequences_of_calls_give_right_results() {
    for &layout in LAYOUTS {
        for size in [2, 5] {
            job(size, layout).run(|_| {
                let pg = c10d::init().unwrap();
                for seed in 0..8 {
                    conformance::random_calls(&pg, seed, 60);
                }
            });
        }
    }
}

#[test]
fn the_suite_passes_with_ranks_as_threads() {
    for transport in [Transport::Auto, Transport::Tcp] {
        let store = MemoryStore::new();
        std::thread::scope(|threads| {
            for rank in 0..3 {
                let builder = c10d::builder()
                    .store(store.clone())
                    .rank(rank)
                    .world_size(3)
                    .transport(transport);
                threads.spawn(move || conformance::all(&builder.init().unwrap(), &[1 << 20]));
            }
        });
    }
}
