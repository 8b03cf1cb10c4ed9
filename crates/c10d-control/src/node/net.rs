//! Making and taking connections between ranks.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_sys::accept::{self, Listener, Service};
use c10d_sys::process::CloseOnFork;
use c10d_sys::wait::Pauses;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};

use super::Node;
use crate::handshake::{Failure, Purpose};

/// Turns on `TCP_NODELAY`, and keepalive, since a host that vanishes closes no connection.
///
/// The probes give up after 11 minutes. So a call with the default deadline reports a cut link
/// first, and a shorter outage does no harm.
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
    let mut pauses = Pauses::new(Duration::from_millis(5), Duration::from_millis(250));
    loop {
        match attempt().await {
            Err(Failure::Transient(_)) => tokio::time::sleep(pauses.advance()).await,
            outcome => return outcome,
        }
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

    /// Takes connections for ever, and hands those from ranks of this job to `serve`, with the
    /// caller's rank. `prepare` sees each socket first, and may refuse it.
    pub async fn accept<L, F>(
        self: Arc<Self>,
        listener: CloseOnFork<L>,
        prepare: fn(&L::Stream) -> io::Result<()>,
        serve: impl Fn(CloseOnFork<L::Stream>, usize, Purpose) -> F + Clone + Send + 'static,
    ) where
        L: Listener<Stream: AsyncRead + AsyncWrite + Unpin>,
        F: Future<Output = ()> + Send + 'static,
    {
        accept::serve(listener, RankService { node: self, prepare, serve }).await;
    }
}

/// Lets in the ranks of this job.
struct RankService<S, V> {
    node: Arc<Node>,
    prepare: fn(&S) -> io::Result<()>,
    serve: V,
}

impl<S, V, F> Service<S> for RankService<S, V>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    V: Fn(CloseOnFork<S>, usize, Purpose) -> F + Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    const LOBBY: usize = 128;
    const SHORTAGE_LIMIT: Duration = Duration::from_millis(300);

    fn greet(
        &mut self,
        mut stream: CloseOnFork<S>,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static + use<S, V, F> {
        let node = self.node.clone();
        let prepare = self.prepare;
        let serve = self.serve.clone();
        async move {
            prepare(&stream)?;
            let (rank, purpose) = node.credentials.answer(&mut *stream).await?;
            tokio::spawn(serve(stream, rank, purpose));
            Ok(())
        }
    }

    async fn starve(&mut self, error: &io::Error) {
        self.node.give_up(error).await;
    }
}
