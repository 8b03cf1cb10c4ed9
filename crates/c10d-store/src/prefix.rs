//! A part of another store.

use std::sync::Arc;
use std::time::Duration;

use c10d_core::{Result, Route, Store};

/// A view of a store in which key `k` stands for `prefix/k`, as with PyTorch's `PrefixStore`.
#[derive(Clone, Debug)]
pub struct PrefixStore {
    prefix: String,
    inner: Arc<dyn Store>,
}

impl PrefixStore {
    /// The part of `inner` under `prefix`.
    pub fn new(prefix: impl Into<String>, inner: Arc<dyn Store>) -> Self {
        Self { prefix: prefix.into(), inner }
    }

    fn key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }
}

impl Store for PrefixStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.inner.set(&self.key(key), value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.inner.get(&self.key(key))
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.inner.add(&self.key(key), amount)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.inner.compare_set(&self.key(key), expected, desired)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.inner.append(&self.key(key), value)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.inner.delete(&self.key(key))
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        let keys: Vec<String> = keys.iter().map(|key| self.key(key)).collect();
        self.inner.wait(&keys.iter().map(String::as_str).collect::<Vec<_>>(), timeout)
    }

    fn route(&self) -> Option<Route> {
        self.inner.route()
    }
}
