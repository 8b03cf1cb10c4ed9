//! Taking connections from the ranks of this job.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_sys::accept::{self, Listener, Service};
use c10d_sys::process::CloseOnFork;

use super::Node;

impl Node {
    /// Takes connections for ever. `greet` must run the handshake on each, and then hand it to a
    /// task of its own.
    pub async fn accept<L: Listener, F>(
        self: Arc<Self>,
        listener: CloseOnFork<L>,
        greet: impl Fn(CloseOnFork<L::Stream>) -> F + Send,
    ) where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        accept::serve(listener, RankService { node: self, greet }).await;
    }
}

/// Lets in the ranks of this job.
struct RankService<G> {
    node: Arc<Node>,
    greet: G,
}

impl<S, G, F> Service<S> for RankService<G>
where
    G: Fn(CloseOnFork<S>) -> F + Send,
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    const LOBBY: usize = 128;
    const SHORTAGE_LIMIT: Duration = Duration::from_millis(300);

    fn greet(
        &mut self,
        stream: CloseOnFork<S>,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static + use<S, G, F> {
        (self.greet)(stream)
    }

    async fn starve(&mut self, error: &io::Error) {
        self.node.give_up(error).await;
    }
}
