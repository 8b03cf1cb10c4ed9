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
    ///
    /// ```
    /// # use c10d_store::{MemoryStore, PrefixStore, Store};
    /// let store = MemoryStore::new();
    /// PrefixStore::new("job-1", store.clone()).set("port", b"29500")?;
    /// assert_eq!(store.keys()?, ["job-1/port"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(prefix: impl Into<String>, inner: impl Store + 'static) -> Self {
        Self { prefix: prefix.into(), inner: Arc::new(inner) }
    }

    fn key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }

    fn with_keys<T>(&self, keys: &[&str], call: impl FnOnce(&[&str]) -> T) -> T {
        let keys: Vec<String> = keys.iter().map(|key| self.key(key)).collect();
        call(&keys.iter().map(String::as_str).collect::<Vec<_>>())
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
        self.with_keys(keys, |keys| self.inner.wait(keys, timeout))
    }

    fn keys(&self) -> Result<Vec<String>> {
        let all = self.inner.keys()?;
        let prefix = self.key("");
        Ok(all.iter().filter_map(|key| key.strip_prefix(&prefix)).map(str::to_owned).collect())
    }

    fn queue_push(&self, key: &str, item: &[u8]) -> Result<()> {
        self.inner.queue_push(&self.key(key), item)
    }

    fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.inner.queue_pop(&self.key(key), timeout)
    }

    fn queue_len(&self, key: &str) -> Result<usize> {
        self.inner.queue_len(&self.key(key))
    }

    fn check(&self, keys: &[&str]) -> Result<bool> {
        self.with_keys(keys, |keys| self.inner.check(keys))
    }

    fn multi_get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>> {
        self.with_keys(keys, |keys| self.inner.multi_get(keys))
    }

    fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let (keys, values): (Vec<&str>, Vec<&[u8]>) = pairs.iter().copied().unzip();
        self.with_keys(&keys, |keys| {
            let prefixed: Vec<_> = keys.iter().copied().zip(values).collect();
            self.inner.multi_set(&prefixed)
        })
    }

    fn barrier(&self, key: &str, parties: usize, timeout: Duration) -> Result<bool> {
        self.inner.barrier(&self.key(key), parties, timeout)
    }

    fn route(&self) -> Option<Route> {
        self.inner.route()
    }
}
