//! Serving one client's requests.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use c10d_sys::process::CloseOnFork;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::protocol::{CANCELLED, Command, NOT_READY, READY, put_bytes};
use crate::table::{KeyValues, Refusal, Value};

/// Small, because a server may have tens of thousands of clients.
const BUFFER: usize = 512;

/// What all clients share.
pub(super) struct Contents {
    capacity: usize,
    state: Mutex<State>,
}

struct State {
    table: KeyValues,
    waiters: HashMap<Event, HashMap<u64, oneshot::Sender<()>>>,
    next_waiter: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Event {
    Written(Vec<u8>),
    Released(Vec<u8>),
}

/// A client's pending wait or barrier. Dropping it withdraws it.
struct Wait {
    contents: Arc<Contents>,
    id: u64,
    event: Event,
    happened: oneshot::Receiver<()>,
    /// The keys to wait for after this one.
    rest: VecDeque<Vec<u8>>,
}

impl Drop for Wait {
    fn drop(&mut self) {
        let waiters = &mut self.contents.state.lock().waiters;
        if waiters
            .get_mut(&self.event)
            .is_some_and(|list| list.remove(&self.id).is_some() && list.is_empty())
        {
            waiters.remove(&self.event);
        }
    }
}

enum Reply {
    Bytes(Vec<u8>),
    Values(Vec<Value>),
    Later(Wait),
}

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
        let result = change(&mut self.table, &key)?;
        if !self.waiters.is_empty() && self.table.has(&key) {
            self.signal(&Event::Written(key));
        }
        Ok(result)
    }
}

impl Contents {
    pub(super) fn new(table: KeyValues) -> Arc<Self> {
        Arc::new(Self {
            capacity: table.capacity(),
            state: Mutex::new(State { table, waiters: HashMap::new(), next_waiter: 0 }),
        })
    }

    fn later(self: &Arc<Self>, state: &mut State, event: Event, rest: VecDeque<Vec<u8>>) -> Reply {
        let (wake, happened) = oneshot::channel();
        state.next_waiter += 1;
        state.waiters.entry(event.clone()).or_default().insert(state.next_waiter, wake);
        Reply::Later(Wait { contents: self.clone(), id: state.next_waiter, event, happened, rest })
    }

    fn apply(self: &Arc<Self>, request: Command) -> Result<Reply, Refusal> {
        let state = &mut *self.state.lock();
        let nothing = |()| Reply::Bytes(Vec::new());
        Ok(match request {
            Command::Set(pairs) => nothing(pairs.into_iter().try_for_each(|(key, value)| {
                state.write(key, |table, key| table.set(key, value))
            })?),
            Command::Append(key, tail) => {
                nothing(state.write(key, |table, key| table.append(key, &tail))?)
            }
            Command::QueuePush(key, item) => {
                nothing(state.write(key, |table, key| table.push(key, item))?)
            }
            Command::Get(keys) => Reply::Values(
                keys.iter().map(|key| state.table.get(key).unwrap_or_default()).collect(),
            ),
            Command::CompareSet { key, expected, desired } => Reply::Values(vec![
                state.write(key, |table, key| table.compare_set(key, &expected, &desired))?,
            ]),
            Command::Add(key, amount) => {
                integer(state.write(key, |table, key| table.add(key, amount))?)
            }
            Command::Delete(key) => integer(state.table.delete(&key)),
            Command::NumKeys => integer(state.table.keys().len()),
            Command::QueueLen(key) => integer(state.table.queue_len(&key)),
            Command::Check(keys) => {
                Reply::Bytes(vec![if keys.iter().all(|key| state.table.has(key)) {
                    READY
                } else {
                    NOT_READY
                }])
            }
            Command::Ping(nonce) => Reply::Bytes(nonce.to_vec()),
            Command::CancelWait => Reply::Bytes(vec![CANCELLED]),
            Command::ListKeys => {
                let mut reply = (state.table.keys().len() as i64).to_ne_bytes().to_vec();
                state.table.keys().for_each(|key| put_bytes(&mut reply, key));
                Reply::Bytes(reply)
            }
            Command::QueuePop(key) => {
                let mut reply = (state.table.queue_len(&key) as i64).to_ne_bytes().to_vec();
                state.table.pop(&key).into_iter().for_each(|item| put_bytes(&mut reply, &item));
                Reply::Bytes(reply)
            }
            Command::Wait(keys) => {
                let mut keys = VecDeque::from(keys);
                match std::iter::from_fn(|| keys.pop_front()).find(|key| !state.table.has(key)) {
                    Some(missing) => self.later(state, Event::Written(missing), keys),
                    None => Reply::Bytes(vec![READY]),
                }
            }
            Command::Barrier(key, size) => {
                let (arrived, event) = (
                    state.write(key.clone(), |table, key| table.add(key, 1))?,
                    Event::Released(key),
                );
                if arrived < size {
                    return Ok(self.later(state, event, VecDeque::new()));
                }
                state.signal(&event);
                Reply::Bytes(vec![READY])
            }
        })
    }
}

pub(super) async fn serve(mut stream: CloseOnFork<TcpStream>, contents: Arc<Contents>) {
    if let Err(error) = converse(&mut stream, &contents).await
        && error.kind() == io::ErrorKind::InvalidData
    {
        tracing::warn!("the store dropped a client: {error}");
    }
}

async fn converse(stream: &mut TcpStream, contents: &Arc<Contents>) -> io::Result<()> {
    let (reader, writer) = stream.split();
    let (mut reader, mut writer) =
        (BufReader::with_capacity(BUFFER, reader), BufWriter::with_capacity(BUFFER, writer));
    let mut pending: Option<Wait> = None;
    loop {
        // Replies to requests that came together leave together.
        if reader.buffer().is_empty() {
            writer.flush().await?;
        }
        // Requests are still read during a wait, so that it can be cancelled.
        let woken = match &mut pending {
            Some(wait) => tokio::select! {
                _ = &mut wait.happened => true,
                input = reader.fill_buf() => input.map(|_| false)?,
            },
            None => false,
        };
        let request = match pending.take_if(|_| woken) {
            Some(mut wait) => Command::Wait(std::mem::take(&mut wait.rest).into()),
            None => Command::read(&mut reader, contents.capacity).await?,
        };
        if request == Command::CancelWait {
            pending = None;
        }
        match contents.apply(request)? {
            Reply::Bytes(bytes) => writer.write_all(&bytes).await?,
            Reply::Values(values) => {
                for value in values {
                    writer.write_all(&(value.len() as u64).to_ne_bytes()).await?;
                    writer.write_all(&value).await?;
                }
            }
            Reply::Later(wait) => pending = Some(wait),
        }
    }
}
