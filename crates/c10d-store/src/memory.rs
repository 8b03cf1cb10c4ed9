//! A store inside one process.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::{Result, Store};
use parking_lot::{Condvar, Mutex};

use crate::table::{DEFAULT_CAPACITY, KeyValues, Refusal, check_pairs, check_request};

/// A store for ranks that are threads of one process. Its clones share their contents.
#[derive(Clone)]
pub struct MemoryStore(Arc<Shared>);

struct Shared {
    contents: Mutex<KeyValues>,
    changed: Condvar,
}

impl MemoryStore {
    /// An empty store that holds up to 4 GiB.
    ///
    /// ```
    /// # use c10d_store::{MemoryStore, Store};
    /// let store = MemoryStore::new();
    /// store.clone().set("key", b"value")?;
    /// assert!(store.check(&["key"])?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new() -> Self {
        Self::with_capacity(DEFAULT_CAPACITY)
    }

    /// An empty store that holds up to `bytes`.
    ///
    /// ```
    /// # use c10d_store::{MemoryStore, Store};
    /// assert!(MemoryStore::with_capacity(1000).set("key", &[0; 2000]).is_err());
    /// ```
    pub fn with_capacity(bytes: usize) -> Self {
        let contents = Mutex::new(KeyValues::new(bytes));
        Self(Arc::new(Shared { contents, changed: Condvar::new() }))
    }

    fn apply<T>(
        &self,
        key: &str,
        values: &[&[u8]],
        action: impl FnOnce(&mut KeyValues, &[u8]) -> Result<T, Refusal>,
    ) -> Result<T> {
        check_request(&[key], values)?;
        let result = action(&mut self.0.contents.lock(), key.as_bytes())?;
        self.0.changed.notify_all();
        Ok(result)
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.apply(key, &[value], |contents, key| contents.set(key, value.to_vec()))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        check_request(&[key], &[])?;
        Ok(self.0.contents.lock().get(key.as_bytes()).map(Arc::unwrap_or_clone))
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.apply(key, &[], |contents, key| contents.add(key, amount))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.apply(key, &[expected, desired], |contents, key| {
            contents.compare_set(key, expected, desired).map(Arc::unwrap_or_clone)
        })
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.apply(key, &[value], |contents, key| contents.append(key, value))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.apply(key, &[], |contents, key| Ok(contents.delete(key)))
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        check_request(keys, &[])?;
        let lacks_one =
            |contents: &mut KeyValues| !keys.iter().all(|key| contents.has(key.as_bytes()));
        let mut contents = self.0.contents.lock();
        self.0.changed.wait_while_for(&mut contents, lacks_one, timeout);
        Ok(!lacks_one(&mut contents))
    }

    fn keys(&self) -> Result<Vec<String>> {
        let contents = self.0.contents.lock();
        Ok(contents.keys().map(|key| String::from_utf8_lossy(key).into_owned()).collect())
    }

    fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        check_pairs(pairs)?;
        pairs.iter().try_for_each(|(key, value)| self.set(key, value))
    }

    fn queue_push(&self, key: &str, item: &[u8]) -> Result<()> {
        self.apply(key, &[item], |contents, key| contents.push(key, item.to_vec()))
    }

    fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        check_request(&[key], &[])?;
        let key = key.as_bytes();
        let mut contents = self.0.contents.lock();
        self.0.changed.wait_while_for(
            &mut contents,
            |contents| contents.queue_len(key) == 0,
            timeout,
        );
        Ok(contents.pop(key))
    }

    fn queue_len(&self, key: &str) -> Result<usize> {
        check_request(&[key], &[])?;
        Ok(self.0.contents.lock().queue_len(key.as_bytes()))
    }
}
