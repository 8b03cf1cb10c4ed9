//! What every store does alike.

use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use c10d_core::Error;
use c10d_store::{
    FileStore, MemoryStore, PrefixStore, Store, TcpStore, TcpStoreOptions, TcpStoreServer,
};

pub(crate) fn tcp(options: &TcpStoreOptions) -> (TcpStoreServer, TcpStore) {
    let server = TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), options).unwrap();
    let client = TcpStore::connect(server.local_addr(), options).unwrap();
    (server, client)
}

fn on_bounded_stores(capacity: usize, test: impl Fn(&dyn Store)) {
    test(&MemoryStore::with_capacity(capacity));
    test(&PrefixStore::new("job", MemoryStore::with_capacity(capacity)));
    test(&tcp(&TcpStoreOptions::default().capacity(capacity)).1);
    test(&tcp(&TcpStoreOptions::default().capacity(capacity).secret("key")).1);
}

/// The whole suite, on a store that is empty.
pub(crate) fn check(store: &dyn Store) {
    let parts =
        [listing, values, waiting, many_keys, queues, barrier, races, requests_past_the_limits];
    for part in parts {
        part(store);
    }
}

#[test]
fn every_store_conforms() {
    on_bounded_stores(1 << 30, check);
    let directory = tempfile::tempdir().unwrap();
    check(&FileStore::open(directory.path().join("store")).unwrap());
}

fn listing(store: &dyn Store) {
    for key in ["", "/", "a/b", "-/é", "gone"] {
        store.set(key, b"").unwrap();
    }
    store.delete("gone").unwrap();
    store.queue_push("queue", b"").unwrap();
    let mut keys = store.keys().unwrap();
    keys.sort();
    assert_eq!(keys, ["", "-/é", "/", "a/b"]);
}

fn many_keys(store: &dyn Store) {
    store.multi_set(&[("x", b"old"), ("y", b""), ("x", b"new")]).unwrap();
    let (x, y) = (Some(b"new".to_vec()), Some(Vec::new()));
    assert_eq!(store.multi_get(&["y", "x"]).unwrap(), [y.clone(), x.clone()]);
    assert_eq!(store.multi_get(&["x", "z", "y"]).unwrap(), [x, None, y]);
    assert!(store.check(&["x", "y"]).unwrap());
    assert!(!store.check(&["x", "z"]).unwrap());
    store.multi_set(&[]).unwrap();
    assert!(store.multi_get(&[]).unwrap().is_empty());
}

fn queues(store: &dyn Store) {
    assert_eq!(store.queue_pop("q", Duration::from_millis(20)).unwrap(), None);
    store.queue_push("q", b"1").unwrap();
    store.queue_push("q", b"").unwrap();
    assert_eq!((store.queue_len("q").unwrap(), store.check(&["q"]).unwrap()), (2, true));
    assert_eq!(store.get("q").unwrap(), None);
    let pop = || store.queue_pop("q", Duration::ZERO).unwrap();
    assert_eq!([pop(), pop(), pop()], [Some(b"1".to_vec()), Some(Vec::new()), None]);
    assert!(!store.check(&["q"]).unwrap());

    let mut taken = thread::scope(|threads| {
        let takers = [(); 3]
            .map(|()| threads.spawn(|| store.queue_pop("q", Duration::MAX).unwrap().unwrap()));
        thread::sleep(Duration::from_millis(30));
        for item in 0..3 {
            store.queue_push("q", &[item]).unwrap();
        }
        takers.map(|taker| taker.join().unwrap())
    });
    taken.sort();
    assert_eq!(taken, [[0], [1], [2]]);
}

fn barrier(store: &dyn Store) {
    assert!(!store.barrier("meet", 4, Duration::from_millis(20)).unwrap());
    thread::scope(|threads| {
        let early =
            [(); 2].map(|()| threads.spawn(|| store.barrier("meet", 4, Duration::MAX).unwrap()));
        thread::sleep(Duration::from_millis(50));
        assert!(!early.iter().any(|party| party.is_finished()));
        assert!(store.barrier("meet", 4, Duration::MAX).unwrap());
        assert_eq!(early.map(|party| party.join().unwrap()), [true; 2]);
    });
    assert!(store.barrier("meet", 4, Duration::ZERO).unwrap());
}

fn races(store: &dyn Store) {
    let race = |own: u8| {
        for _ in 0..50 {
            store.add("counter", 1).unwrap();
        }
        store.compare_set("winner", b"", &[own]).unwrap()
    };
    let winners = thread::scope(|threads| {
        [0, 1, 2, 3].map(|own| threads.spawn(move || race(own))).map(|racer| racer.join().unwrap())
    });
    assert!(winners.iter().all(|winner| *winner == winners[0]));
    assert_eq!(store.add("counter", 0).unwrap(), 200);
}

fn requests_past_the_limits(store: &dyn Store) {
    let too_large = vec![1; (8 << 20) + 1];
    let refusals = [
        store.set("k", &too_large),
        store.multi_set(&[("fits", b""), ("k", &too_large)]),
        store.queue_push("k", &too_large),
        store.set(&"k".repeat(8192), b""),
        store.wait(&vec!["k"; 131_073], Duration::ZERO).map(drop),
    ];
    for refusal in refusals {
        assert!(matches!(refusal, Err(Error::InvalidArgument { .. })), "{refusal:?}");
    }
    assert!(!store.check(&["fits"]).unwrap());
}

fn values(store: &dyn Store) {
    assert_eq!(store.get("k").unwrap(), None);
    store.set("k", b"").unwrap();
    assert_eq!(store.get("k").unwrap(), Some(Vec::new()));
    store.append("k", b"a\0").unwrap();
    store.append("k", b"b").unwrap();
    assert_eq!(store.get("k").unwrap().unwrap(), b"a\0b");
    assert!(store.add("k", 1).is_err());
    assert_eq!([store.delete("k").unwrap(), store.delete("k").unwrap()], [true, false]);

    assert_eq!([store.add("n", -7).unwrap(), store.add("n", 2).unwrap()], [-7, -5]);
    assert_eq!(store.get("n").unwrap().unwrap(), b"-5");

    assert_eq!(store.compare_set("c", b"old", b"new").unwrap(), b"old");
    assert_eq!(store.get("c").unwrap(), None);
    assert_eq!(store.compare_set("c", b"", b"first").unwrap(), b"first");
    assert_eq!(store.compare_set("c", b"", b"second").unwrap(), b"first");
    assert_eq!(store.compare_set("c", b"first", b"third").unwrap(), b"third");
}

fn waiting(store: &dyn Store) {
    let started = Instant::now();
    assert!(!store.wait(&["a"], Duration::from_millis(50)).unwrap());
    assert!(started.elapsed() >= Duration::from_millis(50));
    assert!(store.wait(&[], Duration::ZERO).unwrap());
    thread::scope(|threads| {
        let waiter = threads.spawn(|| store.wait(&["a", "b"], Duration::MAX).unwrap());
        store.set("b", b"").unwrap();
        thread::sleep(Duration::from_millis(50));
        assert!(!waiter.is_finished());
        store.add("a", 1).unwrap();
        assert!(waiter.join().unwrap());
    });
    assert!(store.wait(&["a"], Duration::ZERO).unwrap());
}

#[test]
fn a_full_store_refuses_more_and_keeps_what_it_has() {
    on_bounded_stores(20 << 20, |store| {
        let large = vec![1; 8 << 20];
        store.set("k", &large).unwrap();
        store.append("k", &large).unwrap();
        let full = store.set("more", &large).unwrap_err().to_string();
        assert!(full.contains("full") || full.contains("capacity"), "{full}");
        assert_eq!(store.get("k").unwrap().unwrap().len(), 16 << 20);
        store.delete("k").unwrap();
        store.set("more", &large).unwrap();
    });
}

#[test]
fn a_prefix_is_joined_with_a_slash() {
    let inner = MemoryStore::new();
    PrefixStore::new("0/", inner.clone()).set("k", b"v").unwrap();
    assert_eq!(inner.get("0//k").unwrap().unwrap(), b"v");
}
