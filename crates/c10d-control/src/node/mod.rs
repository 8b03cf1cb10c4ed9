//! One rank's control thread. It runs the control plane, and opens the data plane's connections.

mod accept;
pub mod relay;
mod sockets;
mod visits;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use c10d_core::backend::Control;
use c10d_core::{Error, Result, Scribe};
use c10d_sys::process::CloseOnFork;
use c10d_sys::stream::AsyncStream;
use c10d_sys::tls::Side;
use c10d_sys::wait::Pauses;
use c10d_sys::{process, tcp};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::sleep;

pub use self::sockets::DataSocket;
use self::sockets::Sockets;
use crate::handshake::{Credentials, Failure, Purpose, Stripe};
use crate::plane::{Host, Plane, Sign};

pub struct Node {
    pub plane: Arc<Plane>,
    sockets: Arc<Sockets>,
    /// Kept only by a rank that others fetch it from.
    roster: Option<Arc<[u8]>>,
    impatience: Notify,
    scribe: OnceLock<Arc<Scribe>>,
}

/// Repeats an attempt until it succeeds, is refused, or fails for good.
pub async fn persist<T, F: Future<Output = Result<T, Failure>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T, Failure> {
    let mut pauses = Pauses::new(Duration::from_millis(5), Duration::from_millis(250));
    loop {
        match attempt().await {
            Err(Failure::Transient(_)) => sleep(pauses.advance()).await,
            outcome => return outcome,
        }
    }
}

impl Node {
    /// Starts the thread. `addresses` holds each rank's listeners, and the first of them serves the control
    /// plane. The `roster` is handed to the ranks that ask.
    pub fn start(
        credentials: Credentials,
        addresses: Vec<Vec<SocketAddr>>,
        roster: Option<Arc<[u8]>>,
        stack_size: usize,
    ) -> Result<Arc<Self>> {
        let Credentials { rank, world_size, .. } = credentials;
        let sockets = Sockets::start(credentials, addresses, stack_size)?;
        Ok(Arc::new(Self {
            plane: Plane::new(rank, world_size, sockets.clone()),
            sockets,
            roster,
            impatience: Notify::new(),
            scribe: OnceLock::new(),
        }))
    }

    pub fn credentials(&self) -> &Credentials {
        &self.sockets.credentials
    }

    /// Starts taking calls, and waits for at most `limit` until the neighbours are linked.
    ///
    /// Data connections go to `on_data` with the caller's rank, on the control thread.
    pub fn open(
        self: &Arc<Self>,
        listeners: Vec<CloseOnFork<std::net::TcpListener>>,
        on_data: impl Fn(AsyncStream, usize, Stripe) + Send + Sync + 'static,
        limit: Duration,
    ) -> Result<()> {
        let node = self.clone();
        let on_data = Arc::new(on_data);
        let opening = |plane: Arc<Plane>| async move {
            for listener in listeners {
                let (owner, on_data) = (node.clone(), on_data.clone());
                let greet = move |socket| owner.clone().answer(socket, on_data.clone());
                tokio::spawn(node.clone().accept(listener.try_map(TcpListener::from_std)?, greet));
            }
            let linked = tokio::select! {
                linked = plane.link_neighbours() => linked,
                () = node.impatience.notified() => Ok(()),
            };
            linked.map_err(|error| match error.raw_os_error() {
                Some(code) => io::Error::from_raw_os_error(code),
                None => io::Error::new(error.kind(), error),
            })
        };
        // A neighbour that does not answer is named when the group fails to form.
        self.plane
            .block_on(limit, opening)
            .unwrap_or(io::Result::Ok(()))
            .map_err(|error| Error::io("init: cannot connect to the other ranks", error))
    }

    /// Makes [`open`](Self::open) return without waiting for the links.
    pub fn stop_opening(&self) {
        self.impatience.notify_one();
    }

    async fn answer(
        self: Arc<Self>,
        socket: CloseOnFork<TcpStream>,
        on_data: Arc<impl Fn(AsyncStream, usize, Stripe)>,
    ) -> io::Result<()> {
        // A link works without the tuning, only less well.
        let _ = tcp::tune(&*socket);
        let credentials = self.credentials();
        let stream = AsyncStream::open(socket, credentials.tls.as_ref(), Side::Callee).await?;
        match credentials.answer(&mut &stream).await? {
            (rank, Purpose::Control) => {
                self.plane.accept(rank, self.sockets.clone().carry(rank, stream))
            }
            (rank, Purpose::Data(stripe)) => on_data(stream, rank, stripe),
            (_, Purpose::Roster) => {
                if let Some(roster) = &self.roster {
                    tokio::spawn(relay::serve(stream, roster.clone()));
                }
            }
            (_, purpose @ (Purpose::Report | Purpose::Record)) => {
                self.answer_visitor(&mut &stream, purpose).await?
            }
            (_, Purpose::Rings | Purpose::Segment(_) | Purpose::Buffer(_)) => {}
        }
        Ok(())
    }

    /// Runs a task on the control thread. The task must never block.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.sockets.spawn(Box::pin(task));
    }

    /// One attempt to open a data connection to a rank of the job over TCP. The connections of a
    /// link go to the rank's addresses in turn.
    pub async fn dial(&self, rank: usize, stripe: Stripe) -> Result<AsyncStream, Failure> {
        self.sockets.connect(rank, stripe.index.into(), Purpose::Data(stripe)).await
    }

    /// Repeats an attempt to reach a rank until it succeeds or fails for good. Returns `None` once
    /// the rank is known to be gone, which a refusal alone does not show.
    pub async fn reach<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        rank: usize,
        attempt: impl Fn() -> F,
    ) -> Option<io::Result<T>> {
        let attempt = || async {
            attempt().await.map_err(|failure| match failure {
                Failure::Refused(reason) => {
                    self.plane.ping(rank);
                    Failure::Transient(io::Error::other(reason))
                }
                failure => failure,
            })
        };
        tokio::select! {
            biased;
            () = self.plane.await_gone(rank) => None,
            outcome = persist(attempt) => Some(outcome.map_err(io::Error::from)),
        }
    }

    /// Counts a link's connections as a sign of its peer's life, and helps them through outages.
    pub fn watch(&self, rank: usize, sockets: &[Arc<DataSocket>]) {
        self.sockets.watch(rank, sockets);
    }

    /// Gives the control plane the lifelines of the ranks on this host. `sign_of` must not block.
    pub fn watch_lifelines(&self, sign_of: impl Fn(usize) -> Sign + Send + Sync + 'static) {
        self.sockets.lifelines.get_or_init(|| Box::new(sign_of));
    }

    /// Gives the control plane each rank's beacon: a port that is open for as long as its process is
    /// a member. A job that grows is replaced by another, and its ports close. A rank that was cut off
    /// meanwhile must not take that for the death of the others, or it would go on alone.
    pub fn watch_beacons(&self, beacons: Vec<SocketAddr>) {
        self.sockets.beacons.get_or_init(|| beacons);
    }

    /// Fails all of this rank's groups because it cannot serve its peers.
    pub async fn give_up(&self, error: &io::Error) {
        let reason = format!("it cannot accept a connection: {}", process::explain(error));
        self.plane.abort_all(&reason).await;
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.plane.fmt(f)
    }
}
