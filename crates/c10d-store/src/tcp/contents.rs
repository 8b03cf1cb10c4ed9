//! What a server holds, and what each command does to it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::protocol::{CANCELLED, Command, NOT_READY, READY, put_bytes};
use crate::table::{KeyValues, Refusal, Value};

/// About what a waiter's channel and its place on the list take.
const WAITER_SIZE: usize = 1024;

/// What all clients share.
pub(super) struct Contents {
    pub(super) capacity: usize,
    state: Mutex<State>,
}

struct State {
    key_values: KeyValues,
    waiters: HashMap<Event, HashMap<u64, watch::Sender<()>>>,
    next_waiter: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Event {
    Written(Vec<u8>),
    Released(Vec<u8>),
}

/// A client's pending wait or barrier.
#[derive(Clone)]
pub(super) struct Wait {
    waiter: Arc<Waiter>,
    happened: watch::Receiver<()>,
    /// The keys that are still to be waited for once the event has happened.
    rest: VecDeque<Vec<u8>>,
}

impl Wait {
    /// Waits for the event, and returns the command that does the rest of the waiting.
    pub(super) async fn next(&mut self) -> Command {
        let _ = self.happened.changed().await;
        Command::Wait(std::mem::take(&mut self.rest).into())
    }
}

/// A place on the list of waiters. Dropping this takes it off the list.
struct Waiter {
    contents: Arc<Contents>,
    id: u64,
    event: Event,
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let waiters = &mut self.contents.state.lock().waiters;
        let Some(list) = waiters.get_mut(&self.event) else { return };
        if list.remove(&self.id).is_some() && list.is_empty() {
            waiters.remove(&self.event);
        }
    }
}

#[derive(Clone)]
pub(super) enum Reply {
    Bytes(Vec<u8>),
    Values(Vec<Value>),
    Later(Wait),
}

impl Reply {
    /// Roughly how many bytes it keeps in memory.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Values(values) => values.iter().map(|value| value.len()).sum(),
            Self::Later(wait) => {
                let (Event::Written(key) | Event::Released(key)) = &wait.waiter.event;
                // The list of waiters has a copy of the key.
                2 * key.len() + WAITER_SIZE
            }
        }
    }
}

/// The reply to a command that the protocol does not answer.
const NO_REPLY: Reply = Reply::Bytes(Vec::new());

fn integer(value: impl TryInto<i64>) -> Reply {
    Reply::Bytes(value.try_into().unwrap_or(i64::MAX).to_ne_bytes().to_vec())
}

impl State {
    fn signal(&mut self, event: &Event) {
        // Dropping a sender wakes its receiver.
        self.waiters.remove(event);
    }

    fn write<T>(
        &mut self,
        key: Vec<u8>,
        change: impl FnOnce(&mut KeyValues, &[u8]) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let result = change(&mut self.key_values, &key)?;
        if !self.waiters.is_empty() && self.key_values.has(&key) {
            self.signal(&Event::Written(key));
        }
        Ok(result)
    }
}

impl Contents {
    pub(super) fn new(key_values: KeyValues) -> Arc<Self> {
        Arc::new(Self {
            capacity: key_values.capacity(),
            state: Mutex::new(State { key_values, waiters: HashMap::new(), next_waiter: 0 }),
        })
    }

    fn add_waiter(
        self: &Arc<Self>,
        state: &mut State,
        event: Event,
        rest: VecDeque<Vec<u8>>,
    ) -> Reply {
        let (wake, happened) = watch::channel(());
        state.next_waiter += 1;
        state.waiters.entry(event.clone()).or_default().insert(state.next_waiter, wake);
        let waiter = Arc::new(Waiter { contents: self.clone(), id: state.next_waiter, event });
        Reply::Later(Wait { waiter, happened, rest })
    }

    pub(super) fn apply(self: &Arc<Self>, command: Command) -> Result<Reply, Refusal> {
        let state = &mut *self.state.lock();
        Ok(match command {
            Command::Set(pairs) => {
                for (key, value) in pairs {
                    state.write(key, |key_values, key| key_values.set(key, value))?;
                }
                NO_REPLY
            }
            Command::Append(key, tail) => {
                state.write(key, |key_values, key| key_values.append(key, &tail))?;
                NO_REPLY
            }
            Command::QueuePush(key, item) => {
                state.write(key, |key_values, key| key_values.push(key, item))?;
                NO_REPLY
            }
            Command::Get(keys) => Reply::Values(
                keys.iter().map(|key| state.key_values.get(key).unwrap_or_default()).collect(),
            ),
            Command::CompareSet { key, expected, desired } => {
                let value = state.write(key, |key_values, key| {
                    key_values.compare_set(key, &expected, &desired)
                })?;
                Reply::Values(vec![value])
            }
            Command::Add(key, amount) => {
                integer(state.write(key, |key_values, key| key_values.add(key, amount))?)
            }
            Command::Delete(key) => integer(state.key_values.delete(&key)),
            Command::NumKeys => integer(state.key_values.keys().len()),
            Command::QueueLen(key) => integer(state.key_values.queue_len(&key)),
            Command::Check(keys) => {
                let has_all = keys.iter().all(|key| state.key_values.has(key));
                Reply::Bytes(vec![if has_all { READY } else { NOT_READY }])
            }
            Command::Ping(nonce) => Reply::Bytes(nonce.to_vec()),
            Command::CancelWait => Reply::Bytes(vec![CANCELLED]),
            Command::ListKeys => {
                let mut reply = (state.key_values.keys().len() as i64).to_ne_bytes().to_vec();
                for key in state.key_values.keys() {
                    put_bytes(&mut reply, key);
                }
                Reply::Bytes(reply)
            }
            Command::QueuePop(key) => {
                let mut reply = (state.key_values.queue_len(&key) as i64).to_ne_bytes().to_vec();
                if let Some(item) = state.key_values.pop(&key) {
                    put_bytes(&mut reply, &item);
                }
                Reply::Bytes(reply)
            }
            Command::Wait(keys) => {
                let mut keys = VecDeque::from(keys);
                while let Some(key) = keys.pop_front() {
                    if !state.key_values.has(&key) {
                        return Ok(self.add_waiter(state, Event::Written(key), keys));
                    }
                }
                Reply::Bytes(vec![READY])
            }
            Command::Barrier(key, size) => {
                let arrived = state.write(key.clone(), |key_values, key| key_values.add(key, 1))?;
                let event = Event::Released(key);
                if arrived < size {
                    return Ok(self.add_waiter(state, event, VecDeque::new()));
                }
                state.signal(&event);
                Reply::Bytes(vec![READY])
            }
        })
    }
}
