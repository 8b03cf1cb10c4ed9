//! The accept loop of the store, the control plane and the links between neighbours.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::lobby::Lobby;
use crate::process::{CloseOnFork, is_out_of_descriptors};

/// How long a client may take over the handshake. This library's clients reconnect if they are
/// dropped.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// How long a handshake may take while other clients cannot be accepted for want of a descriptor.
const HANDSHAKE_LIMIT_IN_SHORTAGE: Duration = Duration::from_millis(100);
/// The pause after a failed `accept`, and the shorter one if a descriptor is about to be freed.
const RETRY: Duration = Duration::from_millis(50);
const RETRY_AFTER_EVICTION: Duration = Duration::from_millis(5);

/// A listening socket of tokio's.
pub trait Listener: AsFd + Send + Sync + 'static {
    type Stream: AsRawFd + Send + 'static;

    fn next(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn next(&self) -> io::Result<TcpStream> {
        Ok(self.accept().await?.0)
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn next(&self) -> io::Result<UnixStream> {
        Ok(self.accept().await?.0)
    }
}

/// What is behind a listener whose connections are of type `S`.
pub trait Service<S>: Send {
    /// How many clients may be in the handshake. Beyond that the oldest is dropped.
    const LOBBY: usize;
    /// How long clients may wait for a descriptor before the service is told to
    /// [`starve`](Self::starve). Until then, slow handshakes are dropped to free one.
    const SHORTAGE_LIMIT: Duration;

    /// Runs the handshake, and then hands the connection to a task of its own. The future may be
    /// dropped at any point. `PermissionDenied` is logged, and other errors are not.
    fn greet(
        &mut self,
        stream: CloseOnFork<S>,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static + use<Self, S>;

    /// Clients are waiting, and no descriptor is left for them.
    fn starve(&mut self, error: &io::Error) -> impl Future<Output = ()> + Send;
}

/// Takes connections for as long as the runtime runs.
pub async fn serve<L: Listener, V: Service<L::Stream>>(listener: CloseOnFork<L>, mut service: V) {
    let mut lobby = Lobby::<AbortHandle>::new(V::LOBBY, HANDSHAKE_LIMIT);
    let mut shortage_since = None;
    loop {
        let until_eviction = lobby.time_left().unwrap_or(Duration::MAX);
        let Ok(accepted) = timeout(until_eviction, listener.next()).await else {
            prune(&mut lobby);
            continue;
        };
        match accepted {
            Ok(stream) => {
                let greeting = service.greet(CloseOnFork::new(stream));
                lobby.enter(tokio::spawn(log_refusal(greeting)).abort_handle());
                prune(&mut lobby);
                shortage_since = None;
            }
            // At the descriptor limit, `accept` fails whether or not a client is waiting.
            Err(error) if is_out_of_descriptors(&error) && has_pending_connection(&*listener) => {
                prune(&mut lobby);
                if shortage_since.get_or_insert_with(Instant::now).elapsed() >= V::SHORTAGE_LIMIT {
                    service.starve(&error).await;
                    sleep(RETRY).await;
                } else if let Some(handshake) = lobby.evict_after(HANDSHAKE_LIMIT_IN_SHORTAGE) {
                    handshake.abort();
                    shortage_since = None;
                    sleep(RETRY_AFTER_EVICTION).await;
                } else {
                    sleep(RETRY).await;
                }
            }
            Err(_) => {
                shortage_since = None;
                sleep(RETRY).await;
            }
        }
    }
}

/// Forgets the handshakes that have ended, and drops those that are late or too many.
fn prune(lobby: &mut Lobby<AbortHandle>) {
    while lobby.take(|handshake| handshake.is_finished().then_some(())).is_some() {}
    while let Some(handshake) = lobby.evict() {
        handshake.abort();
    }
}

async fn log_refusal(greeting: impl Future<Output = io::Result<()>>) {
    if let Err(error) = greeting.await
        && error.kind() == io::ErrorKind::PermissionDenied
    {
        tracing::warn!("refused a connection: {error}");
    }
}

fn has_pending_connection(listener: &impl AsFd) -> bool {
    poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}
