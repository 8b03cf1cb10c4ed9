//! A store's contents and limits, without locking or I/O.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use c10d_core::Error;

/// PyTorch's limits on one request.
pub(crate) const KEY_LIMIT: usize = 8 << 10;
pub(crate) const VALUE_LIMIT: usize = 8 << 20;
pub(crate) const KEY_COUNT_LIMIT: usize = 128 << 10;
pub(crate) const DEFAULT_CAPACITY: usize = 4 << 30;

/// What each entry is charged on top of its bytes, so that empty ones are not free.
pub(crate) const OVERHEAD: usize = 64;

/// Shared, so that many readers of a large value do not each hold a copy.
pub(crate) type Value = Arc<Vec<u8>>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    TooLarge { what: &'static str, size: u64, limit: usize },
    Full { capacity: usize },
    NotANumber,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { what, size, limit } => {
                write!(f, "{what} is {size}, over the store's limit of {limit}")
            }
            Self::Full { capacity } => {
                write!(f, "the store would exceed its capacity of {capacity} bytes")
            }
            Self::NotANumber => f.write_str("the key does not hold a number that can be added to"),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Error::invalid_argument(refusal.to_string())
    }
}

pub(crate) fn within(what: &'static str, size: u64, limit: usize) -> Result<usize, Refusal> {
    match usize::try_from(size) {
        Ok(size) if size <= limit => Ok(size),
        _ => Err(Refusal::TooLarge { what, size, limit }),
    }
}

/// Checks a client's request against the limits. On the wire each key gains a leading slash.
pub(crate) fn check_request(keys: &[&str], values: &[&[u8]]) -> Result<(), Refusal> {
    within("the number of keys", keys.len() as u64, KEY_COUNT_LIMIT)?;
    for key in keys {
        within("a key's length", key.len() as u64, KEY_LIMIT - 1)?;
    }
    for value in values {
        within("a value's length", value.len() as u64, VALUE_LIMIT)?;
    }
    Ok(())
}

pub(crate) fn check_pairs(pairs: &[(&str, &[u8])]) -> Result<(), Refusal> {
    let (keys, values): (Vec<&str>, Vec<&[u8]>) = pairs.iter().copied().unzip();
    check_request(&keys, &values)
}

/// On the wire and in files a user's key has a slash before it; the other keys are bookkeeping.
pub(crate) fn user_keys<'a>(raw: impl Iterator<Item = &'a Vec<u8>>) -> Vec<String> {
    raw.filter_map(|key| key.strip_prefix(b"/"))
        .map(|key| String::from_utf8_lossy(key).into_owned())
        .collect()
}

#[derive(Debug)]
pub(crate) struct KeyValues {
    values: HashMap<Vec<u8>, Value>,
    /// A queue is removed when its last item is popped, so none is empty.
    queues: HashMap<Vec<u8>, VecDeque<Vec<u8>>>,
    budget: Budget,
}

#[derive(Debug)]
struct Budget {
    used: usize,
    capacity: usize,
}

impl Budget {
    fn charge(&mut self, added: usize, freed: usize) -> Result<(), Refusal> {
        let used = self.used - freed + added;
        if used > self.capacity {
            return Err(Refusal::Full { capacity: self.capacity });
        }
        self.used = used;
        Ok(())
    }
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    OVERHEAD + key.len() + value.len()
}

impl KeyValues {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            values: HashMap::new(),
            queues: HashMap::new(),
            budget: Budget { used: 0, capacity },
        }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.budget.capacity
    }

    /// How many bytes of keys and values surely fit, however they are divided into a request.
    pub(crate) fn room(&self) -> usize {
        (self.budget.capacity - self.budget.used).saturating_sub(OVERHEAD * KEY_COUNT_LIMIT)
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<Value> {
        self.values.get(key).cloned()
    }

    /// A queue that is not empty counts as present.
    pub(crate) fn has(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    pub(crate) fn keys(&self) -> impl ExactSizeIterator<Item = &Vec<u8>> {
        self.values.keys()
    }

    pub(crate) fn set(&mut self, key: &[u8], value: Vec<u8>) -> Result<(), Refusal> {
        let old = self.values.get_mut(key);
        let freed = old.as_ref().map_or(0, |old| cost(key, old));
        self.budget.charge(cost(key, &value), freed)?;
        match old {
            Some(old) => match Arc::get_mut(old) {
                Some(unshared) => *unshared = value,
                None => *old = Arc::new(value),
            },
            None => {
                self.values.insert(key.to_vec(), Arc::new(value));
            }
        }
        Ok(())
    }

    pub(crate) fn append(&mut self, key: &[u8], tail: &[u8]) -> Result<(), Refusal> {
        let added = if self.values.contains_key(key) { tail.len() } else { cost(key, tail) };
        self.budget.charge(added, 0)?;
        Arc::make_mut(self.values.entry(key.to_vec()).or_default()).extend_from_slice(tail);
        Ok(())
    }

    /// What [`add`](Self::add) would store.
    pub(crate) fn sum(&self, key: &[u8], amount: i64) -> Result<i64, Refusal> {
        let old = match self.values.get(key) {
            Some(text) => str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok()),
            None => Some(0),
        };
        old.and_then(|old| old.checked_add(amount)).ok_or(Refusal::NotANumber)
    }

    pub(crate) fn add(&mut self, key: &[u8], amount: i64) -> Result<i64, Refusal> {
        let sum = self.sum(key, amount)?;
        self.set(key, sum.to_string().into_bytes())?;
        Ok(sum)
    }

    pub(crate) fn compare_set(
        &mut self,
        key: &[u8],
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Value, Refusal> {
        if self.values.get(key).map_or(&[][..], |current| current) == expected {
            self.set(key, desired.to_vec())?;
        }
        Ok(self.get(key).unwrap_or_else(|| Arc::new(expected.to_vec())))
    }

    pub(crate) fn delete(&mut self, key: &[u8]) -> bool {
        let Some(old) = self.values.remove(key) else { return false };
        self.budget.used -= cost(key, &old);
        true
    }

    pub(crate) fn push(&mut self, key: &[u8], item: Vec<u8>) -> Result<(), Refusal> {
        self.budget.charge(cost(key, &item), 0)?;
        self.queues.entry(key.to_vec()).or_default().push_back(item);
        Ok(())
    }

    pub(crate) fn pop(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let queue = self.queues.get_mut(key)?;
        let item = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(key);
        }
        self.budget.used -= cost(key, &item);
        Some(item)
    }

    pub(crate) fn front(&self, key: &[u8]) -> Option<&Vec<u8>> {
        self.queues.get(key)?.front()
    }

    pub(crate) fn queue_len(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }
}
