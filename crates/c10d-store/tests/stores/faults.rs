//! The TCP store on a network that resets, refuses and delays.

use std::net::Ipv4Addr;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use c10d_core::{Error, Result};
use c10d_store::{Store, TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d_testkit::Job;

use crate::conformance;
use crate::proxy::{Cut, HOLD, Proxy};

const LONG: Duration = Duration::from_secs(30);
const MOMENT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ours,
    /// One that keeps no ledger, like PyTorch's and that of the first release.
    Plain,
}

/// A server with a client that reaches it through a proxy, and one that reaches it directly.
struct Scene {
    store: TcpStore,
    proxy: Proxy,
    direct: TcpStore,
    _server: TcpStoreServer,
}

fn scene(kind: Kind) -> Scene {
    let options = TcpStoreOptions::default().timeout(LONG);
    let (server, direct) = conformance::tcp(&options);
    let proxy = Proxy::to(server.local_addr());
    if kind == Kind::Plain {
        proxy.hide_hello();
    }
    let store = TcpStore::connect(proxy.address, &options).unwrap();
    Scene { store, proxy, direct, _server: server }
}

impl Scene {
    /// Makes a request that meets all of `cuts`.
    fn across<T>(&self, cuts: &[Cut], request: impl FnOnce(&TcpStore) -> T) -> T {
        self.proxy.plan(cuts);
        let result = request(&self.store);
        assert!(self.proxy.has_cut_all(), "{cuts:?}");
        result
    }

    /// Resets the connection of a waiting request a few times, and then lets `release` end it.
    fn wait_across_resets<T: Send>(
        &self,
        request: impl FnOnce(&TcpStore) -> T + Send,
        release: impl FnOnce(&TcpStore),
    ) -> T {
        thread::scope(|threads| {
            let waiter = threads.spawn(|| request(&self.store));
            for _ in 0..3 {
                thread::sleep(MOMENT);
                self.proxy.reset();
            }
            assert!(!waiter.is_finished());
            release(&self.direct);
            waiter.join().unwrap()
        })
    }
}

#[track_caller]
fn unavailable<T: std::fmt::Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error:?}");
    error.to_string()
}

#[test]
fn an_idle_connection_that_is_reset_fails_no_request() {
    for kind in [Kind::Ours, Kind::Plain] {
        let Scene { store, proxy, _server, .. } = scene(kind);
        for count in 1..=3 {
            proxy.reset();
            assert_eq!(store.add("n", 1).unwrap(), count);
        }
    }
}

#[test]
fn every_change_runs_once_wherever_it_is_cut() {
    use Cut::*;
    // A second cut meets the question of what became of the request.
    let plans: [&[Cut]; 5] = [
        &[BeforeRequest],
        &[BeforeReply],
        &[InReply],
        &[BeforeRequest, BeforeReply],
        &[BeforeReply, BeforeRequest, InReply],
    ];
    for cuts in plans {
        let scene = scene(Kind::Ours);
        let direct = &scene.direct;
        assert_eq!(scene.across(cuts, |store| store.add("n", 5)).unwrap(), 5);
        assert_eq!(direct.add("n", 0).unwrap(), 5);

        scene.across(cuts, |store| store.set("k", b"a")).unwrap();
        scene.across(cuts, |store| store.append("k", b"b")).unwrap();
        assert_eq!(scene.across(cuts, |store| store.get("k")).unwrap().unwrap(), b"ab");
        assert_eq!(scene.across(cuts, |store| store.compare_set("k", b"ab", b"c")).unwrap(), b"c");
        assert!(scene.across(cuts, |store| store.delete("k")).unwrap());

        for item in [b"1", b"2"] {
            scene.across(cuts, |store| store.queue_push("q", item)).unwrap();
        }
        assert_eq!(scene.across(cuts, |store| store.queue_pop("q", LONG)).unwrap().unwrap(), b"1");
        assert_eq!(direct.queue_len("q").unwrap(), 1);

        assert!(!scene.across(cuts, |store| store.barrier("gate", 2, Duration::ZERO)).unwrap());
        assert!(scene.across(cuts, |store| store.barrier("gate", 2, LONG)).unwrap());
        assert_eq!(direct.add("gate", 0).unwrap(), 2);
    }
}

#[test]
fn a_request_that_arrives_after_its_repeat_does_not_run() {
    let scene = scene(Kind::Ours);
    assert_eq!(scene.across(&[Cut::DelayingRequest], |store| store.add("n", 1)).unwrap(), 1);
    thread::sleep(HOLD * 2);
    assert_eq!(scene.direct.add("n", 0).unwrap(), 1);
}

#[test]
fn threads_count_exactly_while_connections_keep_breaking() {
    let scene = scene(Kind::Ours);
    let mut counts: Vec<i64> = thread::scope(|threads| {
        let count = || (0..500).map(|_| scene.store.add("n", 1).unwrap()).collect::<Vec<_>>();
        let counters = [(); 4].map(|()| threads.spawn(count));
        while !counters.iter().all(|counter| counter.is_finished()) {
            scene.proxy.reset();
        }
        counters.into_iter().flat_map(|counter| counter.join().unwrap()).collect()
    });
    counts.sort_unstable();
    assert!(counts.into_iter().eq(1..=2000));
}

#[test]
fn a_change_takes_one_round_trip() {
    let Scene { store, proxy, _server, .. } = scene(Kind::Ours);
    let before = proxy.writes();
    store.add("n", 1).unwrap();
    store.append("k", b"a").unwrap();
    store.barrier("gate", 2, Duration::ZERO).unwrap();
    assert_eq!(proxy.writes() - before, 3);
}

#[test]
fn a_long_wait_goes_on_across_resets() {
    for kind in [Kind::Ours, Kind::Plain] {
        let scene = scene(kind);
        let set = |direct: &TcpStore| direct.set("k", b"").unwrap();
        assert!(scene.wait_across_resets(|store| store.wait(&["k"], Duration::MAX), set).unwrap());
    }
    let scene = scene(Kind::Ours);
    let push = |direct: &TcpStore| direct.queue_push("q", b"item").unwrap();
    let item = scene.wait_across_resets(|store| store.queue_pop("q", LONG), push);
    assert_eq!(item.unwrap().unwrap(), b"item");

    // The waiter has no connection when it is released, and the barrier's key is gone by the time
    // it has one.
    let release = |direct: &TcpStore| {
        scene.proxy.refuse();
        scene.proxy.reset();
        assert!(direct.barrier("gate", 2, LONG).unwrap());
        assert_eq!(direct.add("gate", 0).unwrap(), 2);
        direct.delete("gate").unwrap();
        scene.proxy.listen();
    };
    assert!(scene.wait_across_resets(|store| store.barrier("gate", 2, LONG), release).unwrap());
}

#[test]
fn without_a_ledger_only_reads_are_repeated() {
    let scene = scene(Kind::Plain);
    for (cut, count) in [(Cut::BeforeRequest, 0), (Cut::BeforeReply, 1)] {
        scene.store.check(&[]).unwrap();
        let error = unavailable(scene.across(&[cut], |store| store.add("n", 1)));
        assert!(error.contains("may or may not have run"), "{error}");
        assert_eq!(scene.direct.add("n", 0).unwrap(), count);
    }
    scene.store.check(&[]).unwrap();
    assert_eq!(scene.across(&[Cut::InReply], |store| store.get("n")).unwrap().unwrap(), b"1");
    assert_eq!(scene.store.keys().unwrap(), ["n"]);
}

#[test]
fn another_server_at_the_same_address_is_not_used() {
    for kind in [Kind::Ours, Kind::Plain] {
        let Scene { store, proxy, _server, .. } = scene(kind);
        let (successor, direct) = conformance::tcp(&TcpStoreOptions::default());
        proxy.redirect(successor.local_addr());
        proxy.reset();
        let _newcomer = TcpStore::connect(proxy.address, &TcpStoreOptions::default()).unwrap();
        for error in [unavailable(store.get("k")), unavailable(store.set("k", b""))] {
            assert!(error.ends_with("has taken its place, and has none of its keys"), "{error}");
        }
        assert!(direct.keys().unwrap().is_empty());
    }
}

#[test]
fn a_second_without_an_answer_and_then_one_of_refusals_are_outlasted() {
    let scene = scene(Kind::Ours);
    let backlog = scene.proxy.ignore();
    thread::scope(|threads| {
        threads.spawn(|| {
            thread::sleep(Duration::from_millis(800));
            drop(backlog);
            // The client's kernel tries again at 1 s, and meets the first refusal.
            thread::sleep(Duration::from_millis(1300));
            scene.proxy.listen();
        });
        assert_eq!(scene.across(&[Cut::BeforeReply], |store| store.add("n", 1)).unwrap(), 1);
    });
}

#[test]
fn a_server_that_is_gone_gives_an_error_within_seconds() {
    let Scene { store, proxy, _server, .. } = scene(Kind::Ours);
    proxy.refuse();
    proxy.plan(&[Cut::BeforeReply]);
    let started = Instant::now();
    let error = unavailable(store.add("n", 1));
    assert!((2..6).contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
    for part in ["may or may not have run", "has taken no connection for 2s", "refused"] {
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn a_refusal_gives_its_one_reason() {
    let (_server, store) =
        conformance::tcp(&TcpStoreOptions::default().capacity(1000).secret("key"));
    store.set("text", &[b'a'; 500]).unwrap();
    let refusals = [
        (store.add("text", 1).map(drop), "the key does not hold a number that can be added to"),
        (store.set("more", &[0; 500]), "the store would exceed its capacity of 1000 bytes"),
        (store.set("huge", &vec![0; 8 << 20]), "over the store's limit of 1000"),
        (store.get(&"k".repeat(2000)).map(drop), "over the store's limit of 1000"),
    ];
    for (result, reason) in refusals {
        let error = unavailable(result);
        assert!(error.ends_with(reason) && !error.contains("may not"), "{error}");
    }
}

#[test]
fn a_long_round_trip_fits_the_shortest_timeout() {
    let options = TcpStoreOptions::default().timeout(Duration::ZERO).secret("key");
    let server = TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &options).unwrap();
    let proxy = Proxy::to(server.local_addr());
    proxy.delay(Duration::from_millis(75));
    let store = TcpStore::connect(proxy.address, &options).unwrap();
    proxy.plan(&[Cut::BeforeReply]);
    assert_eq!(store.add("n", 1).unwrap(), 1);
    assert!(proxy.has_cut_all());
    assert!(!store.wait(&["absent"], Duration::from_millis(200)).unwrap());
}

#[test]
fn a_suspension_counts_against_neither_the_server_nor_a_wait() {
    Job::new(2).run(|rank| {
        let limit = Duration::from_millis(2500);
        if rank.rank == 0 {
            let pid: String = rank.fetch("pid");
            let signal = |name| {
                let kill = Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status();
                assert!(kill.unwrap().success());
            };
            signal("STOP");
            thread::sleep(limit + MOMENT);
            signal("CONT");
            return rank.post("continued", true);
        }
        let options = TcpStoreOptions::default().timeout(limit);
        let (server, direct) = conformance::tcp(&options);
        let proxy = Proxy::to(server.local_addr());
        let slow = TcpStore::connect(proxy.address, &options).unwrap();
        proxy.delay(Duration::from_millis(300));
        thread::scope(|threads| {
            let request = threads.spawn(|| slow.add("n", 1));
            let waiter = threads.spawn(|| direct.wait(&["k"], limit));
            thread::sleep(MOMENT);
            rank.post("pid", std::process::id());
            rank.fetch::<bool>("continued");
            thread::sleep(MOMENT);
            direct.set("k", b"").unwrap();
            assert_eq!(request.join().unwrap().unwrap(), 1);
            assert!(waiter.join().unwrap().unwrap());
        });
    });
}
