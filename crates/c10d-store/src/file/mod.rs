//! The file store.

mod log;
mod record;

use std::path::{self, Path};
use std::thread;
use std::time::Duration;

use c10d_core::{Error, Result, Route, Store};
use c10d_sys::net;
use c10d_sys::process::ForkEpoch;
use c10d_sys::wait::Pauses;
use parking_lot::Mutex;

use self::log::{Access, Log};
use self::record::{DELETE, POP, PUSH};
use crate::table::{KeyValues, Refusal, check_pairs, check_request, user_keys};
use c10d_sys::countdown::Countdown;

/// How long an operation waits for the file's lock.
const LOCK_LIMIT: Duration = Duration::from_secs(60);
/// How long dropping the store waits for the file's lock.
const LEAVE_LIMIT: Duration = Duration::from_secs(2);
/// The pauses between two looks while waiting.
const PAUSES: Pauses = Pauses::new(Duration::from_micros(200), Duration::from_millis(10));

/// A store in a file, which it can share with PyTorch's `FileStore`.
///
/// The file system must support `flock`. The file only grows, so it suits a rendezvous and not
/// steady traffic.
/// A record that a killed writer left half written is ignored, and cut off by the next writer.
#[derive(Debug)]
pub struct FileStore {
    log: Mutex<Log>,
    workers: Option<usize>,
    fork_epoch: ForkEpoch,
}

fn user_key(key: &str) -> Vec<u8> {
    format!("/{key}").into_bytes()
}

fn marked(mark: u8, key: &[u8]) -> Vec<u8> {
    [&[mark], key].concat()
}

/// Repeats `attempt` until it finds something or time is up.
fn poll<T>(timeout: Duration, attempt: impl Fn() -> Result<Option<T>>) -> Result<Option<T>> {
    let countdown = Countdown::start(timeout);
    let mut pauses = PAUSES;
    loop {
        let left = countdown.left();
        match attempt()? {
            None if !left.is_zero() => thread::sleep(pauses.advance().min(left)),
            found => return Ok(found),
        }
    }
}

impl FileStore {
    /// Opens the store in the file at `path`, or starts one there. The file stays afterwards.
    ///
    /// ```
    /// # use c10d_store::{FileStore, Store};
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("store");
    /// FileStore::open(&path)?.set("key", b"value")?;
    /// assert_eq!(FileStore::open(&path)?.get("key")?.unwrap(), b"value");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the file cannot be written or locked, or holds something else, which is
    /// then left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_within(path.as_ref(), LOCK_LIMIT)
    }

    #[doc(hidden)]
    pub fn open_within(path: &Path, limit: Duration) -> Result<Self> {
        let absolute = path::absolute(path)
            .map_err(|error| Error::io(format!("cannot use the store file {path:?}"), error))?;
        let mut log = Log::new(absolute, limit.clamp(LEAVE_LIMIT, LOCK_LIMIT));
        log.transact(Access::Write, |_, _| Ok(()))?;
        Ok(Self { log: Mutex::new(log), workers: None, fork_epoch: ForkEpoch::now() })
    }

    /// Makes the last process to close the file remove it, once at least `workers` have closed it.
    ///
    /// ```
    /// # use c10d_store::FileStore;
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("store");
    /// drop(FileStore::open(&path)?.remove_after(2));
    /// assert!(path.exists());
    /// drop(FileStore::open(&path)?.remove_after(2));
    /// assert!(!path.exists());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn remove_after(mut self, workers: usize) -> Self {
        self.workers = Some(workers);
        self
    }

    fn read<T>(&self, keys: &[&str], look: impl FnOnce(&KeyValues) -> T) -> Result<T> {
        check_request(keys, &[])?;
        self.log.lock().transact(Access::Read, |contents, _| Ok(look(contents)))
    }

    fn write<T>(
        &self,
        key: &str,
        values: &[&[u8]],
        change: impl FnOnce(&KeyValues, &[u8], &mut Vec<u8>) -> Result<T, Refusal>,
    ) -> Result<T> {
        check_request(&[key], values)?;
        self.log
            .lock()
            .transact(Access::Write, |contents, records| change(contents, &user_key(key), records))
    }
}

impl Drop for FileStore {
    fn drop(&mut self) {
        let log = self.log.get_mut();
        log.lock_limit = LEAVE_LIMIT;
        if !self.fork_epoch.is_inherited()
            && let Err(error) = log.leave(self.workers)
        {
            tracing::debug!("cannot sign out of the store file {}: {error}", log.path.display());
        }
    }
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.multi_set(&[(key, value)])
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.multi_get(&[key])?.pop().flatten())
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.write(key, &[], |contents, key, records| {
            let sum = contents.sum(key, amount)?;
            record::put(records, key, sum.to_string().as_bytes());
            Ok(sum)
        })
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.write(key, &[expected, desired], |contents, key, records| {
            Ok(match contents.get(key) {
                Some(current) if *current != expected => current.to_vec(),
                None if !expected.is_empty() => expected.to_vec(),
                _ => {
                    record::put(records, key, desired);
                    desired.to_vec()
                }
            })
        })
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(key, &[value], |contents, key, records| {
            let old = contents.get(key).unwrap_or_default();
            record::put(records, key, &[&old, value].concat());
            Ok(())
        })
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.write(key, &[], |contents, key, records| {
            let exists = contents.get(key).is_some();
            if exists {
                record::put(records, &marked(DELETE, key), b"");
            }
            Ok(exists)
        })
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        let has_all = |contents: &KeyValues| {
            keys.iter().all(|key| contents.has(&user_key(key))).then_some(())
        };
        Ok(poll(timeout, || self.read(keys, has_all))?.is_some())
    }

    fn keys(&self) -> Result<Vec<String>> {
        self.read(&[], |contents| user_keys(contents.keys()))
    }

    fn queue_push(&self, key: &str, item: &[u8]) -> Result<()> {
        self.write(key, &[item], |_, key, records| {
            record::put(records, &marked(PUSH, key), item);
            Ok(())
        })
    }

    fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        poll(timeout, || {
            self.write(key, &[], |contents, key, records| {
                let Some(item) = contents.front(key) else { return Ok(None) };
                record::put(records, &marked(POP, key), b"");
                Ok(Some(item.clone()))
            })
        })
    }

    fn queue_len(&self, key: &str) -> Result<usize> {
        self.read(&[key], |contents| contents.queue_len(&user_key(key)))
    }

    fn multi_get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>> {
        self.read(keys, |contents| {
            keys.iter().map(|key| Some(contents.get(&user_key(key))?.to_vec())).collect()
        })
    }

    fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        check_pairs(pairs)?;
        self.log.lock().transact(Access::Write, |_, records| {
            for (key, value) in pairs {
                record::put(records, &user_key(key), value);
            }
            Ok(())
        })
    }

    /// A shared file says nothing of the network, so this is the host's outward address.
    fn route(&self) -> Option<Route> {
        let address = net::outward_address();
        Some(Route::new(address, address))
    }
}
