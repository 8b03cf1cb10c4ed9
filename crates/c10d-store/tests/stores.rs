//! What every store does alike.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use c10d_core::Error;
use c10d_store::{MemoryStore, PrefixStore, Store, TcpStore, TcpStoreOptions, TcpStoreServer};

fn tcp(options: &TcpStoreOptions) -> (TcpStoreServer, TcpStore) {
    let server = TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), options).unwrap();
    let client = TcpStore::connect(server.local_addr(), options).unwrap();
    (server, client)
}

fn on_every_store(capacity: usize, test: impl Fn(&dyn Store)) {
    test(&MemoryStore::with_capacity(capacity));
    test(&PrefixStore::new("job", Arc::new(MemoryStore::with_capacity(capacity))));
    test(&tcp(&TcpStoreOptions::default().capacity(capacity)).1);
    test(&tcp(&TcpStoreOptions::default().capacity(capacity).secret("key")).1);
}

#[test]
fn values() {
    on_every_store(1 << 30, |store| {
        assert_eq!(store.get("k").unwrap(), None);
        store.set("k", b"").unwrap();
        assert_eq!(store.get("k").unwrap(), Some(Vec::new()));
        store.append("k", b"a\0").and_then(|()| store.append("k", b"b")).unwrap();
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
    });
}

#[test]
fn waiting() {
    on_every_store(1 << 30, |store| {
        let started = Instant::now();
        assert!(
            !store.wait(&["a"], Duration::from_millis(50)).unwrap()
                && started.elapsed() >= Duration::from_millis(50)
        );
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
    });
}

#[test]
fn limits() {
    on_every_store(20 << 20, |store| {
        let (large, too_large) = (vec![1; 8 << 20], vec![1; (8 << 20) + 1]);
        for refusal in [
            store.set("k", &too_large),
            store.set(&"k".repeat(8192), b""),
            store.wait(&vec!["k"; 131_073], Duration::ZERO).map(drop),
        ] {
            assert!(matches!(refusal, Err(Error::InvalidArgument { .. })), "{refusal:?}");
        }
        store.set("k", &large).and_then(|()| store.append("k", &large)).unwrap();
        let full = store.set("more", &large).unwrap_err().to_string();
        assert!(full.contains("full") || full.contains("capacity"), "{full}");
        assert_eq!(store.get("k").unwrap().unwrap().len(), 16 << 20);
        store.delete("k").and_then(|_| store.set("more", &large)).unwrap();
    });
}

#[test]
fn a_prefix_is_joined_with_a_slash() {
    let inner = MemoryStore::new();
    PrefixStore::new("0/", Arc::new(inner.clone())).set("k", b"v").unwrap();
    assert_eq!(inner.get("0//k").unwrap().unwrap(), b"v");
}
