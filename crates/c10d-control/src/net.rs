//! Making and taking connections between ranks.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_sys::process;
use c10d_sys::process::CloseOnFork;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::AbortHandle;

use crate::handshake::{Failure, Purpose};
use crate::node::Node;

/// How long a caller may take over the handshake. A rank that is dropped calls again.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// How many callers may be in the handshake; beyond that the oldest is dropped.
const STRANGERS: usize = 128;
/// How long callers may be kept waiting for want of a descriptor before the job fails.
const SHORTAGE_LIMIT: Duration = Duration::from_millis(300);
/// The first and the longest pause between attempts.
const PAUSES: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(250));

/// A host that vanishes closes nothing, so probes must find it. They give up after 11 minutes: a
/// call with the default deadline reports a cut link first, and a shorter outage does no harm.
pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(30))
        .with_retries(20);
    SockRef::from(stream).set_tcp_keepalive(&keepalive)?;
    stream.set_nodelay(true)
}

/// Repeats an attempt until it succeeds or fails for good.
pub async fn persist<T, F: Future<Output = Result<T, Failure>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T, Failure> {
    let mut pause = PAUSES.0;
    loop {
        match attempt().await {
            Err(Failure::Transient(_)) => tokio::time::sleep(pause).await,
            outcome => return outcome,
        }
        pause = (pause * 2).min(PAUSES.1);
    }
}

impl Node {
    /// One attempt to reach a rank of the job over TCP.
    pub async fn dial(
        &self,
        rank: usize,
        purpose: Purpose,
    ) -> Result<CloseOnFork<TcpStream>, Failure> {
        let address = self.addresses[rank];
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        let mut stream = CloseOnFork::new(socket.connect(address).await?);
        tune(&stream)?;
        self.credentials.call(&mut *stream, rank, purpose).await?;
        Ok(stream)
    }

    /// Takes connections for ever, and hands those from ranks of this job to `serve`.
    pub async fn accept<S, A, F>(
        self: Arc<Self>,
        listener: BorrowedFd<'_>,
        mut next: impl FnMut() -> A,
        serve: impl Fn(CloseOnFork<S>, usize, Purpose) -> F + Clone + Send + 'static,
    ) where
        S: AsyncRead + AsyncWrite + AsRawFd + Unpin + Send + 'static,
        A: Future<Output = io::Result<S>>,
        F: Future<Output = ()> + Send + 'static,
    {
        let mut strangers = VecDeque::<(Instant, AbortHandle)>::new();
        let mut short_since = None;
        loop {
            let accepted = next().await;
            strangers.retain(|(_, stranger)| !stranger.is_finished());
            // At the limit `accept` fails whether or not anyone is calling.
            let has_caller = || {
                poll(&mut [PollFd::new(listener, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
            };
            let is_short = accepted
                .as_ref()
                .is_err_and(|error| process::is_out_of_descriptors(error) && has_caller());
            let is_full = strangers.len() >= STRANGERS;
            let must_go = |(since, _): &mut (Instant, _)| {
                is_full || (is_short && since.elapsed() >= SHORTAGE_LIMIT / 3)
            };
            let evicted =
                strangers.pop_front_if(must_go).inspect(|(_, stranger)| stranger.abort()).is_some();
            if evicted || !is_short {
                short_since = None;
            }
            match accepted {
                Ok(stream) => {
                    let (node, mut stream, serve) =
                        (self.clone(), CloseOnFork::new(stream), serve.clone());
                    let greeting = tokio::spawn(async move {
                        match tokio::time::timeout(
                            HANDSHAKE_LIMIT,
                            node.credentials.answer(&mut *stream),
                        )
                        .await
                        {
                            Ok(Ok((rank, purpose))) => {
                                drop(tokio::spawn(serve(stream, rank, purpose)))
                            }
                            Ok(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                                tracing::warn!("refused a connection: {error}")
                            }
                            _ => {}
                        }
                    });
                    strangers.push_back((Instant::now(), greeting.abort_handle()));
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    tracing::warn!("refused a connection: {error}")
                }
                Err(error) => {
                    if is_short
                        && short_since.get_or_insert_with(Instant::now).elapsed() >= SHORTAGE_LIMIT
                    {
                        self.give_up(&error).await;
                    }
                    tokio::time::sleep(if evicted { PAUSES.0 } else { Duration::from_millis(50) })
                        .await;
                }
            }
        }
    }
}
