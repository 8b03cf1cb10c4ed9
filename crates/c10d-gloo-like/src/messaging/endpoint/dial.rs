//! Opening links, on the control thread: shared memory if it works, and otherwise TCP.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use c10d_control::handshake::Failure;
use tokio::sync::oneshot;

use super::Endpoint;
use super::mail::Mail;
use crate::links::{Link, local, tcp};
use crate::rank::RankContext;

/// How often shared memory may fail for no clear reason before TCP is tried.
const SHM_ATTEMPTS: u32 = 3;

impl Endpoint {
    /// Dials `rank` for as long as the link is `wanted`, and mails the outcome.
    pub(super) fn dial(&self, rank: usize, mut wanted: oneshot::Sender<()>) {
        let context = self.rank.clone();
        let mailbox = self.mailbox.clone();
        self.rank.node.spawn(async move {
            let shm_failures = AtomicU32::new(0);
            let dialling = context.node.reach(rank, || attempt(&context, rank, &shm_failures));
            tokio::select! {
                biased;
                () = wanted.closed() => {}
                outcome = dialling => mailbox.send(Mail::Dialled(rank, outcome)),
            }
        });
    }
}

async fn attempt(
    RankContext { node, peers, sockets, .. }: &RankContext,
    rank: usize,
    shm_failures: &AtomicU32,
) -> Result<Box<dyn Link>, Failure> {
    // If both ranks dialled at once, retry until the peer's connection is installed.
    let crossed = || Failure::Transient(io::ErrorKind::AlreadyExists.into());
    let is_near = peers.are_neighbours(node.credentials().rank, rank);
    if is_near && shm_failures.load(Ordering::Relaxed) < SHM_ATTEMPTS {
        match local::dial(node, rank, peers.shm_address(rank), peers.ring_capacity).await {
            Ok(link) => return link.ok_or_else(crossed),
            Err(failure) if peers.requires_shm => return Err(failure),
            Err(Failure::Transient(error)) => {
                shm_failures.fetch_add(1, Ordering::Relaxed);
                return Err(Failure::Transient(error));
            }
            Err(failure) => {
                tracing::debug!(
                    "using TCP to rank {rank}, because shared memory failed: {failure:?}"
                )
            }
        }
    }
    tcp::dial(node, rank, *sockets).await?.ok_or_else(crossed)
}
