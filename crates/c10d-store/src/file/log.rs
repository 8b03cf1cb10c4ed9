//! One process's view of a store file: locking it, catching up with it, and adding to it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use c10d_core::{Error, Result};
use c10d_sys::wait::Pauses;

use super::record::{self, CLOSED, Damage, OPENED};
use crate::table::{DEFAULT_CAPACITY, KeyValues, Refusal};
use c10d_sys::countdown::Countdown;

/// The pauses between attempts to lock.
const PAUSES: Pauses = Pauses::new(Duration::from_micros(100), Duration::from_millis(10));

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Debug)]
pub(super) struct Log {
    pub(super) path: PathBuf,
    pub(super) lock_limit: Duration,
    /// The file that `contents` was read from. While it is open, no other can get its inode number.
    known: Option<File>,
    contents: KeyValues,
    /// The end of the file's last whole record.
    offset: u64,
}

/// Unlocks when dropped. Closing would not, while a forked child has a copy of the descriptor.
struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn identity(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Puts a record that adds `amount` to the counter at `key`, and returns the sum.
fn add_to_counter(
    contents: &KeyValues,
    records: &mut Vec<u8>,
    key: &[u8],
    amount: i64,
) -> Result<i64, Refusal> {
    let sum = contents.sum(key, amount)?;
    record::put(records, key, sum.to_string().as_bytes());
    Ok(sum)
}

impl Log {
    pub(super) fn new(path: PathBuf, lock_limit: Duration) -> Self {
        Self {
            path,
            lock_limit,
            known: None,
            contents: KeyValues::new(DEFAULT_CAPACITY),
            offset: 0,
        }
    }

    /// Runs `action` on the current contents, and appends the records that it puts out.
    pub(super) fn transact<T>(
        &mut self,
        access: Access,
        action: impl FnOnce(&KeyValues, &mut Vec<u8>) -> Result<T, Refusal>,
    ) -> Result<T> {
        let file = self.enter(access).map_err(|error| self.explain(error))?;
        let mut records = Vec::new();
        let value = action(&self.contents, &mut records)?;
        // Deleting a key, or popping an item, must work on a full store too.
        if records.len() > self.contents.room() && !record::frees(&records) {
            return Err(Refusal::Full { capacity: self.contents.capacity() }.into());
        }
        self.append(&file.0, &records).map_err(|error| self.explain(error))?;
        Ok(value)
    }

    /// Counts this process as having closed the file. Removes the file if nobody has it open, and
    /// at least `workers` have closed it.
    pub(super) fn leave(&mut self, workers: Option<usize>) -> io::Result<()> {
        if !self.path.try_exists()? {
            return Ok(());
        }
        let file = self.enter(Access::Write)?;
        let mut records = Vec::new();
        let closed = add_to_counter(&self.contents, &mut records, CLOSED, 1)?;
        let open = add_to_counter(&self.contents, &mut records, OPENED, -1)?;
        self.append(&file.0, &records)?;
        if open == 0 && workers.is_some_and(|workers| closed >= workers as i64) {
            fs::remove_file(&self.path)?;
        }
        Ok(())
    }

    fn explain(&self, error: io::Error) -> Error {
        Error::io(format!("cannot use the store file {}", self.path.display()), error)
    }

    /// Locks the file and catches up with it. If the file is new to this process, also counts the
    /// process as having it open.
    fn enter(&mut self, access: Access) -> io::Result<Locked> {
        let file = self.lock(access)?;
        let metadata = file.0.metadata()?;
        let known = self.known.as_ref().and_then(|known| known.metadata().ok());
        let is_known = known.is_some_and(|known| identity(&known) == identity(&metadata));
        if is_known && metadata.len() >= self.offset {
            self.catch_up(&file.0)?;
        } else if access == Access::Read {
            drop(file);
            return self.enter(Access::Write);
        } else {
            *self = Self::new(self.path.clone(), self.lock_limit);
            self.catch_up(&file.0)?;
            let kept_open = File::open(&self.path)?;
            let mut records = Vec::new();
            add_to_counter(&self.contents, &mut records, OPENED, 1)?;
            self.append(&file.0, &records)?;
            self.known = Some(kept_open);
        }
        Ok(file)
    }

    /// Opens the file anew each time, which is what makes NFS show the latest writes.
    fn lock(&self, access: Access) -> io::Result<Locked> {
        let countdown = Countdown::start(self.lock_limit);
        let mut pauses = PAUSES;
        loop {
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(&self.path)?;
            let metadata = file.metadata()?;
            if !metadata.is_file() {
                return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
            }
            match if access == Access::Read { file.try_lock_shared() } else { file.try_lock() } {
                Ok(()) => {
                    // The last holder of the lock may have removed it.
                    let file = Locked(file);
                    if fs::metadata(&self.path)
                        .is_ok_and(|now| identity(&now) == identity(&metadata))
                    {
                        return Ok(file);
                    }
                }
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error),
            }
            if countdown.is_over() {
                let problem =
                    format!("another process has kept it locked for {:?}", self.lock_limit);
                return Err(io::Error::new(ErrorKind::TimedOut, problem));
            }
            thread::sleep(pauses.advance());
        }
    }

    fn catch_up(&mut self, file: &File) -> io::Result<()> {
        // In pieces, so that some other large file is refused before much of it is read.
        let end = file.metadata()?.len();
        let mut piece = 64 << 10;
        loop {
            let start = self.offset;
            let left = end.saturating_sub(start);
            let mut bytes = vec![0; left.min(piece) as usize];
            file.read_exact_at(&mut bytes, start)?;
            self.replay(&bytes)?;
            if left <= piece {
                return Ok(());
            }
            if self.offset == start {
                piece *= 2;
            }
        }
    }

    fn replay(&mut self, bytes: &[u8]) -> io::Result<()> {
        let problem = match record::replay(bytes, &mut self.contents, &mut self.offset) {
            Ok(()) => return Ok(()),
            Err(Damage::Refused(refusal)) => return Err(refusal.into()),
            Err(Damage::At(0)) => {
                "it holds something else; name a file that does not exist yet".into()
            }
            Err(Damage::At(offset)) => {
                format!("it is damaged at byte {offset}; remove it while no job uses it")
            }
        };
        Err(io::Error::new(ErrorKind::InvalidData, problem))
    }

    fn append(&mut self, file: &File, records: &[u8]) -> io::Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        // What follows the last whole record was left by a writer that died.
        if file.metadata()?.len() > self.offset {
            file.set_len(self.offset)?;
        }
        if let Err(error) = file.write_all_at(records, self.offset) {
            let _ = file.set_len(self.offset);
            return Err(error);
        }
        self.replay(records)
    }
}
