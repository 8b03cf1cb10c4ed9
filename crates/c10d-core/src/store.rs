//! The key-value store through which ranks find each other.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::Result;

/// A key-value store that all ranks of a job can reach, with the semantics of PyTorch's `Store`.
///
/// Every method is atomic, and its effect is visible to all clients when it returns. A method
/// fails only if the store is unreachable or a limit is exceeded, unless it says otherwise.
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

    /// The network route to the store, if it has one. Ranks listen for each other on its local end.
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
