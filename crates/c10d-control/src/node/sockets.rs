//! The control plane's [`Host`] in a real process: a thread, and TCP.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use c10d_core::Result;
use c10d_sys::host::SILENCE_LIMIT;
use c10d_sys::stream::{AsyncStream, StdStream};
use c10d_sys::tls::Side;
use c10d_sys::{net, process, tcp};
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::runtime::{self, Handle};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::handshake::{Credentials, Failure, Purpose};
use crate::plane::{Break, Connection, Host, Sign, Task};
use crate::wire;

/// After this long a call is made afresh, rather than left to the kernel's ever longer pauses.
const CONNECT_LIMIT: Duration = Duration::from_secs(4);
/// How long a control link outlasts its peer's silence. Nothing is lost with it.
const LINK_LIMIT: Duration = Duration::from_secs(30);
/// How often the data connections are checked for an outage.
const OUTAGE_CHECK: Duration = Duration::from_secs(1);
/// A longer round trip is taken for an outage, and does not stretch the control plane's limits.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(2);

/// A data connection, which the control thread looks at but never reads or writes.
pub type DataSocket = StdStream;
type Lifelines = Box<dyn Fn(usize) -> Sign + Send + Sync>;

pub(super) struct Sockets {
    pub(super) credentials: Credentials,
    pub(super) lifelines: OnceLock<Lifelines>,
    /// See [`Node::watch_beacons`](super::Node::watch_beacons).
    pub(super) beacons: OnceLock<Vec<SocketAddr>>,
    addresses: Vec<Vec<SocketAddr>>,
    runtime: Handle,
    running: Mutex<Option<Running>>,
    round_trips: Mutex<RoundTrips>,
    data: Mutex<BTreeMap<usize, Vec<Weak<DataSocket>>>>,
    this: Weak<Self>,
}

/// The latest round trip to each rank.
#[derive(Default)]
struct RoundTrips {
    by_rank: BTreeMap<usize, Duration>,
    by_length: BTreeSet<(Duration, usize)>,
}

struct Running {
    stop: oneshot::Sender<Task>,
    thread: JoinHandle<()>,
}

impl Sockets {
    /// Starts the thread.
    pub(super) fn start(
        credentials: Credentials,
        addresses: Vec<Vec<SocketAddr>>,
        stack_size: usize,
    ) -> Result<Arc<Self>> {
        let (stop, stopped) = oneshot::channel::<Task>();
        let (runtime, thread) = process::spawn_prepared("c10d-control", stack_size, || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let run = async {
                if let Ok(farewell) = stopped.await {
                    farewell.await;
                }
            };
            Ok((runtime.handle().clone(), move || runtime.block_on(run)))
        })?;
        Ok(Arc::new_cyclic(|this| Self {
            credentials,
            lifelines: OnceLock::new(),
            beacons: OnceLock::new(),
            addresses,
            runtime,
            running: Mutex::new(Some(Running { stop, thread })),
            round_trips: Mutex::default(),
            data: Mutex::default(),
            this: this.clone(),
        }))
    }

    pub(super) fn first_addresses(&self) -> Vec<SocketAddr> {
        self.addresses.iter().filter_map(|addresses| addresses.first().copied()).collect()
    }

    /// Calls a rank at its address of this `index`, counted round and round.
    pub(super) async fn connect(
        &self,
        rank: usize,
        index: usize,
        purpose: Purpose,
    ) -> Result<AsyncStream, Failure> {
        let addresses = &self.addresses[rank];
        self.connect_at(addresses[index % addresses.len()], rank, purpose).await
    }

    async fn connect_at(
        &self,
        address: SocketAddr,
        rank: usize,
        purpose: Purpose,
    ) -> Result<AsyncStream, Failure> {
        let connecting = net::connect(address);
        let socket = timeout(CONNECT_LIMIT, connecting).await.map_err(io::Error::from)??;
        tcp::tune(&*socket)?;
        self.note_round_trip(rank, &*socket);
        // No limit holds for a rank that is stopped, since its host acknowledges the greeting.
        tcp::set_outage_limit(&*socket, Some(LINK_LIMIT))?;
        let stream = AsyncStream::open(socket, self.credentials.tls.as_ref(), Side::Caller).await?;
        self.credentials.call(&mut &stream, rank, purpose).await?;
        Ok(stream)
    }

    fn note_round_trip(&self, rank: usize, stream: &impl AsFd) {
        if let Ok(condition) = tcp::condition(stream) {
            let length = condition.round_trip.min(LONGEST_ROUND_TRIP);
            let RoundTrips { by_rank, by_length } = &mut *self.round_trips.lock();
            if let Some(earlier) = by_rank.insert(rank, length) {
                by_length.remove(&(earlier, rank));
            }
            by_length.insert((length, rank));
        }
    }

    /// Starts moving messages over a stream whose handshake is done.
    pub(super) fn carry(self: Arc<Self>, rank: usize, stream: AsyncStream) -> Connection {
        let (outbox, mut outgoing) = mpsc::unbounded_channel();
        let (incoming, inbox) = mpsc::unbounded_channel();
        // A link works without this, only less well.
        let _ = tcp::set_outage_limit(&stream, Some(LINK_LIMIT));
        tokio::spawn(async move {
            let mut writer = &stream;
            // Only the first call after a reset is told of it. If that is a write, the read finds
            // an ordinary end.
            let was_reset = OnceLock::new();
            let write = async {
                let mut batch = Vec::new();
                while outgoing.recv_many(&mut batch, usize::MAX).await > 0 {
                    let bytes: Vec<u8> = batch.drain(..).flat_map(|it| wire::encode(&it)).collect();
                    // Go on after a failure: a goodbye may be waiting to be read.
                    let written = writer.write_all(&bytes).await;
                    if written.is_err_and(|error| error.kind() != io::ErrorKind::BrokenPipe) {
                        let _ = was_reset.set(());
                    }
                }
            };
            let read = async {
                let mut reader = BufReader::with_capacity(512, &stream);
                let error = loop {
                    self.note_round_trip(rank, &stream);
                    match wire::read(&mut reader).await {
                        Ok(message) => drop(incoming.send(Ok(message))),
                        Err(error) => break error,
                    }
                };
                let is_orderly =
                    error.kind() == io::ErrorKind::UnexpectedEof && was_reset.get().is_none();
                let _ = incoming.send(Err(if is_orderly { Break::Closed } else { Break::Reset }));
            };
            // Writing first means that our own goodbye is out before we act on the peer's.
            tokio::select! {
                biased;
                () = write => {}
                () = read => {}
            }
        });
        Connection { outbox, inbox }
    }

    /// Takes note of the data connections to a rank, for as long as their owner keeps them.
    pub(super) fn watch(self: &Arc<Self>, rank: usize, sockets: &[Arc<DataSocket>]) {
        for socket in sockets {
            let _ = tcp::set_outage_limit(socket, None);
        }
        let mut data = self.data.lock();
        if data.is_empty() {
            self.runtime.spawn(self.clone().watch_for_outages());
        }
        data.insert(rank, sockets.iter().map(Arc::downgrade).collect());
    }

    /// Makes data connections retry often during an outage, and give up at [`SILENCE_LIMIT`]. At other
    /// times they have no limit, because it would also end a connection to a stopped rank.
    async fn watch_for_outages(self: Arc<Self>) {
        let mut in_outage = BTreeMap::new();
        loop {
            sleep(OUTAGE_CHECK).await;
            let data = self.data.lock().clone();
            let each = data.iter().flat_map(|(&rank, sockets)| {
                (0..).zip(sockets).map(move |(index, socket)| ((rank, index), socket))
            });
            for (key, socket) in each {
                if let Some(socket) = socket.upgrade()
                    && let Ok(tcp::Condition { is_in_outage, .. }) = tcp::condition(&socket)
                    && (in_outage.insert(key, is_in_outage) == Some(true) || is_in_outage)
                {
                    let _ = tcp::set_outage_limit(&socket, is_in_outage.then_some(SILENCE_LIMIT));
                }
            }
        }
    }
}

impl Host for Sockets {
    fn dial(&self, rank: usize) -> Task<Result<Connection, Failure>> {
        let this = self.this.upgrade().expect("the plane owns its host");
        Box::pin(async move {
            let mut stream = this.connect(rank, 0, Purpose::Control).await;
            let beacon = this.beacons.get().map(|beacons| beacons[rank]);
            if let (Err(Failure::Refused(_)), Some(beacon)) = (&stream, beacon)
                && beacon != this.addresses[rank][0]
            {
                // Nobody answers there, so a process that lives looks like one that is stopped.
                stream = this.connect_at(beacon, rank, Purpose::Control).await;
            }
            Ok(this.carry(rank, stream?))
        })
    }

    fn spawn(&self, task: Task) {
        self.runtime.spawn(task);
    }

    fn sign_of(&self, rank: usize) -> Sign {
        let is_attached = || {
            let socket = self.data.lock().get(&rank).and_then(|sockets| sockets.first()?.upgrade());
            socket.is_some_and(|socket| tcp::condition(&socket).is_ok_and(|it| it.is_established))
        };
        match self.lifelines.get().map_or(Sign::None, |sign_of| sign_of(rank)) {
            Sign::None if is_attached() => Sign::Attached,
            sign => sign,
        }
    }

    fn round_trip(&self) -> Duration {
        self.round_trips.lock().by_length.last().map_or(Duration::ZERO, |&(length, _)| length)
    }

    fn stop(&self, farewell: Task) {
        let running = self.running.lock().take();
        if let Some(Running { stop, thread }) = running {
            let _ = stop.send(farewell);
            process::join(thread);
        }
    }
}
