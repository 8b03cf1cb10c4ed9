//! Opening links, on the control thread: shared memory if it works, and otherwise TCP.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use c10d_control::handshake::Failure;
use c10d_control::node::persist;
use c10d_core::Error;
use c10d_core::backend::Control;

use super::Endpoint;
use crate::links::{Acceptor, Admission, Link, local, tcp};
use crate::rank::RankContext;

/// How often shared memory may fail for no clear reason before TCP is tried.
const SHM_ATTEMPTS: u32 = 3;

impl Acceptor for Arc<Endpoint> {
    /// The answer is written and the link installed under one lock, which is what makes two ranks
    /// that dial each other at once keep the same link.
    fn admit(&self, rank: usize, link: Box<dyn Link>) {
        self.update(|state| {
            // Dropping the link makes the peer dial again, and find this rank gone.
            if state.stopped {
                return;
            }
            let admission =
                if state.engine.admits(rank) { Admission::Taken } else { Admission::Crossed };
            if admission.write(&*link).is_ok() && admission == Admission::Taken {
                state.engine.install(rank, link);
            }
        });
    }
}

impl Endpoint {
    pub(super) fn dial(self: &Arc<Self>, rank: usize) {
        let endpoint = self.clone();
        self.rank.node.spawn(async move {
            let shm_failures = AtomicU32::new(0);
            let outcome = persist(|| endpoint.attempt(rank, &shm_failures)).await;
            endpoint.update(|state| match outcome {
                Ok(Some(link)) if state.engine.is_dialing(rank) => state.engine.install(rank, link),
                Ok(_) => {}
                Err(Failure::Gone(_)) => state.engine.dial_failed(rank, None),
                Err(Failure::Fatal(error) | Failure::Transient(error)) => {
                    let error =
                        Error::io(format!("cannot connect to rank {rank} of the job"), error);
                    state.engine.dial_failed(rank, Some(error));
                }
            });
        });
    }

    /// Dials `rank` once. Returns `None` if a connection from that rank has been accepted
    /// meanwhile.
    async fn attempt(
        &self,
        rank: usize,
        shm_failures: &AtomicU32,
    ) -> Result<Option<Box<dyn Link>>, Failure> {
        let RankContext { node, peers, .. } = &self.rank;
        if !self.state.lock().engine.is_dialing(rank) {
            return Ok(None);
        }
        // Do not dial a rank that is gone. If its host is gone too, nothing would even refuse the
        // connection.
        if node.is_gone(rank) {
            return Err(Failure::Gone("it has left".into()));
        }
        // If both ranks dialled at once, retry. A later attempt finds the peer's connection
        // installed.
        let unless_crossed = |link| match link {
            Some(link) => Ok(Some(link)),
            None => Err(Failure::Transient(io::ErrorKind::AlreadyExists.into())),
        };
        let is_near = peers.are_neighbours(node.credentials.rank, rank);
        if is_near && shm_failures.load(Ordering::Relaxed) < SHM_ATTEMPTS {
            match local::dial(node, rank, peers.shm_address(rank)).await {
                Ok(link) => return unless_crossed(link),
                Err(failure) if peers.requires_shm => return Err(failure),
                Err(Failure::Transient(error)) => {
                    shm_failures.fetch_add(1, Ordering::Relaxed);
                    return Err(Failure::Transient(error));
                }
                Err(failure) => tracing::debug!(
                    "using TCP to rank {rank}, because shared memory failed: {failure:?}"
                ),
            }
        }
        unless_crossed(tcp::dial(node, rank).await?)
    }
}
