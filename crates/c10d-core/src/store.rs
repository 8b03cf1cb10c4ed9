//! The key-value store through which ranks find each other.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Result};

/// A key-value store that all ranks of a job can reach, with the semantics of PyTorch's `Store`.
///
/// Unless it says otherwise, a method is atomic, and its effect is visible to all clients when it
/// returns. A store of your own needs only the required methods for ranks to meet through it.
///
/// ```
/// use std::time::Duration;
///
/// use c10d::store::{MemoryStore, Store};
///
/// let store = MemoryStore::new();
/// let timeout = Duration::from_secs(10);
/// store.set("leader", b"a")?;
/// assert_eq!(store.compare_set("leader", b"", b"b")?, b"a");
/// store.append("leader", b"!")?;
/// assert_eq!(store.get("leader")?.unwrap(), b"a!");
/// assert_eq!(store.add("epoch", 2)?, 2);
/// assert!(store.wait(&["leader", "epoch"], timeout)?);
/// assert!(store.delete("leader")? && !store.check(&["leader"])?);
/// assert_eq!(store.keys()?, ["epoch"]);
///
/// store.multi_set(&[("x", b"1"), ("y", b"2")])?;
/// assert_eq!(store.multi_get(&["y", "z"])?, [Some(b"2".to_vec()), None]);
/// store.queue_push("tasks", b"first")?;
/// assert_eq!(store.queue_len("tasks")?, 1);
/// assert_eq!(store.queue_pop("tasks", timeout)?.unwrap(), b"first");
/// assert!(store.barrier("ready", 1, timeout)?);
/// # Ok::<(), c10d::Error>(())
/// ```
///
/// # Errors
///
/// Every method fails with [`Error::Unavailable`] or [`Error::Io`] if the store cannot be reached,
/// and with [`Error::InvalidArgument`] past a limit. A server that is full refuses, which is
/// `Unavailable` too. Listing and queues are [`Error::Unsupported`] where a store lacks them.
#[allow(clippy::missing_errors_doc, reason = "they are the same for all methods")]
pub trait Store: fmt::Debug + Send + Sync {
    /// Stores `value` under `key`.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value under `key`, if any. It does not wait for one.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Adds to the decimal number under `key`, which is 0 if absent, and returns the sum.
    /// It fails if the key holds anything else.
    fn add(&self, key: &str, amount: i64) -> Result<i64>;

    /// Stores `desired` if `key` holds `expected`, where an absent key counts as empty.
    ///
    /// Returns what the key holds afterwards, or `expected` if it is still absent.
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>>;

    /// Adds `value` to the end of what `key` holds, creating the key if need be.
    fn append(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Removes `key`, and tells whether it was there.
    fn delete(&self, key: &str) -> Result<bool>;

    /// Waits until all `keys` exist. Returns `false` if `timeout` passes first.
    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool>;

    /// All keys that hold a value, in no particular order. Queues are not among them.
    fn keys(&self) -> Result<Vec<String>> {
        Err(Error::unsupported("this store cannot list its keys"))
    }

    /// Adds `item` to the end of the queue under `key`. Queues are apart from values, but one that
    /// is not empty counts as existing for [`check`](Self::check) and [`wait`](Self::wait).
    fn queue_push(&self, key: &str, item: &[u8]) -> Result<()> {
        let _ = item;
        Err(no_queue(key))
    }

    /// Takes the oldest item of a queue. Returns `None` if it stays empty for `timeout`.
    fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let _ = timeout;
        Err(no_queue(key))
    }

    /// The number of items in a queue.
    fn queue_len(&self, key: &str) -> Result<usize> {
        Err(no_queue(key))
    }

    /// Whether all `keys` exist now.
    fn check(&self, keys: &[&str]) -> Result<bool> {
        self.wait(keys, Duration::ZERO)
    }

    /// The value under each key, as by [`get`](Self::get). It need not be atomic.
    fn multi_get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    /// Stores each value under its key, in order. It need not be atomic.
    fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        pairs.iter().try_for_each(|(key, value)| self.set(key, value))
    }

    /// Waits until `parties` calls have been made with this `key`. Returns `false` if `timeout`
    /// passes first, and the call still counts. A barrier never resets, so use a key only once.
    fn barrier(&self, key: &str, parties: usize, timeout: Duration) -> Result<bool> {
        // PyTorch's stores use the same two keys.
        let count_key = format!("{key}/num_members");
        let last_key = format!("{key}/last_member");
        let arrived = self.add(&count_key, 1)?;
        if usize::try_from(arrived).is_ok_and(|arrived| arrived >= parties) {
            self.set(&last_key, b"1")?;
        }
        self.wait(&[&last_key], timeout)
    }

    /// The network route to the store, if it has one. Ranks listen for each other on its local end,
    /// and without one on loopback. Across hosts they need this, or `C10D_SOCKET_IFNAME`.
    fn route(&self) -> Option<Route> {
        None
    }
}

fn no_queue(key: &str) -> Error {
    Error::unsupported(format!("this store has no queues, so {key:?} cannot be one"))
}

macro_rules! forward {
    ($(fn $method:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $method(&self, $($argument: $type),*) -> $result {
            (**self).$method($($argument),*)
        }
    )*};
}

#[deny(clippy::missing_trait_methods)]
impl<S: Store + ?Sized> Store for Arc<S> {
    forward! {
        fn set(key: &str, value: &[u8]) -> Result<()>;
        fn get(key: &str) -> Result<Option<Vec<u8>>>;
        fn add(key: &str, amount: i64) -> Result<i64>;
        fn compare_set(key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>>;
        fn append(key: &str, value: &[u8]) -> Result<()>;
        fn delete(key: &str) -> Result<bool>;
        fn wait(keys: &[&str], timeout: Duration) -> Result<bool>;
        fn keys() -> Result<Vec<String>>;
        fn queue_push(key: &str, item: &[u8]) -> Result<()>;
        fn queue_pop(key: &str, timeout: Duration) -> Result<Option<Vec<u8>>>;
        fn queue_len(key: &str) -> Result<usize>;
        fn check(keys: &[&str]) -> Result<bool>;
        fn multi_get(keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>>;
        fn multi_set(pairs: &[(&str, &[u8])]) -> Result<()>;
        fn barrier(key: &str, parties: usize, timeout: Duration) -> Result<bool>;
        fn route() -> Option<Route>;
    }
}

/// The two ends of a connection to a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// This host's address.
    pub local: IpAddr,
    /// The store's address.
    pub remote: IpAddr,
}

impl Route {
    /// The route from `local` to `remote`.
    pub fn new(local: IpAddr, remote: IpAddr) -> Self {
        Self { local, remote }
    }
}
