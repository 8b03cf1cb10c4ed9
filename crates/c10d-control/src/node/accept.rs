//! Taking connections from the ranks of this job.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_sys::accept::{self, Listener, Service};
use c10d_sys::process::CloseOnFork;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Node;
use crate::handshake::Purpose;

impl Node {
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
            let (rank, purpose) = node.credentials().answer(&mut *stream).await?;
            tokio::spawn(serve(stream, rank, purpose));
            Ok(())
        }
    }

    async fn starve(&mut self, error: &io::Error) {
        self.node.give_up(error).await;
    }
}
