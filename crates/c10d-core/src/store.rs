//! The key-value store through which ranks find each other.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::Result;

/// A key-value store that all ranks of a job can reach, with the semantics of PyTorch's `Store`.
///
/// Unless it says otherwise, a method is atomic, its effect is visible to all clients when it
/// returns, and it fails only if the store is unreachable or a limit is exceeded.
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
    fn keys(&self) -> Result<Vec<String>>;

    /// Adds `item` to the end of the queue under `key`. Queues are apart from values, but one that
    /// is not empty counts as existing for [`check`](Self::check) and [`wait`](Self::wait).
    fn queue_push(&self, key: &str, item: &[u8]) -> Result<()>;

    /// Takes the oldest item of a queue. Returns `None` if it stays empty for `timeout`.
    fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>>;

    /// The number of items in a queue.
    fn queue_len(&self, key: &str) -> Result<usize>;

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
        let (count, last) = (format!("{key}/num_members"), format!("{key}/last_member"));
        if usize::try_from(self.add(&count, 1)?).is_ok_and(|arrived| arrived >= parties) {
            self.set(&last, b"1")?;
        }
        self.wait(&[&last], timeout)
    }

    /// The network route to the store, if it has one. Ranks listen for each other on its local end,
    /// and without one on loopback.
    fn route(&self) -> Option<Route> {
        None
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
