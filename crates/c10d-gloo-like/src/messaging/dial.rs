//! Opening links, on the control thread: shared memory if it works, and otherwise TCP.
//!
//! After the handshake the callee gives a one-byte verdict. It writes that and installs the link
//! under one lock, so of two ranks that call each other at once, both keep the same link.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use c10d_control::handshake::{Failure, Purpose};
use c10d_control::net::persist;
use c10d_core::Error;
use c10d_core::backend::Control;
use c10d_sys::process::CloseOnFork;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::TcpStream;

use super::endpoint::Endpoint;
use crate::links::Link;
use crate::shm;

/// How often shared memory may fail for no clear reason before TCP is tried.
const SHM_ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Taken,
    /// The callee's own call stands instead.
    Crossed,
}

impl Admission {
    pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        Ok(if stream.read_u8().await? == Self::Taken as u8 { Self::Taken } else { Self::Crossed })
    }
}

/// Takes a call over TCP.
pub(crate) fn answer_tcp(endpoint: &Arc<Endpoint>, stream: CloseOnFork<TcpStream>, rank: usize) {
    if let Ok(stream) = stream.try_map(TcpStream::into_std) {
        endpoint.admit(rank, stream, |stream, admission| (&**stream).write_all(&[admission as u8]));
    }
}

impl Endpoint {
    /// Decides on a call from `rank`, and lets `tell` write the verdict.
    pub(crate) fn admit<L: Link + 'static>(
        self: &Arc<Self>,
        rank: usize,
        link: L,
        tell: impl FnOnce(&L, Admission) -> io::Result<()>,
    ) {
        self.update(|state| {
            let admission =
                if state.engine.admits(rank) { Admission::Taken } else { Admission::Crossed };
            // Hanging up on a caller makes it try again, and find this rank gone.
            if !state.stopped && tell(&link, admission).is_ok() && admission == Admission::Taken {
                state.engine.install(rank, Box::new(link), &self.epoll);
            }
        });
    }

    pub(super) fn dial(self: &Arc<Self>, rank: usize) {
        let endpoint = self.clone();
        self.node.spawn(async move {
            let shm_failures = AtomicU32::new(0);
            let outcome = persist(|| endpoint.attempt(rank, &shm_failures)).await;
            endpoint.update(|state| match outcome {
                Ok(Some(link)) if state.engine.is_dialing(rank) => {
                    state.engine.install(rank, link, &endpoint.epoll)
                }
                Ok(_) => {}
                Err(Failure::Gone(_)) => state.engine.dial_failed(rank, None, &endpoint.epoll),
                Err(Failure::Fatal(error) | Failure::Transient(error)) => {
                    let error =
                        Error::io(format!("cannot connect to rank {rank} of the job"), error);
                    state.engine.dial_failed(rank, Some(error), &endpoint.epoll);
                }
            });
        });
    }

    /// `None` if the peer's call has arrived meanwhile.
    async fn attempt(
        &self,
        rank: usize,
        shm_failures: &AtomicU32,
    ) -> Result<Option<Box<dyn Link>>, Failure> {
        if !self.state.lock().engine.is_dialing(rank) {
            return Ok(None);
        }
        // Its host may be gone too, and then would not even refuse.
        if self.node.is_gone(rank) {
            return Err(Failure::Gone("it has left".into()));
        }
        let crossed = || Failure::Transient(io::ErrorKind::AlreadyExists.into());
        if self.peers.are_neighbours(self.node.credentials.rank, rank)
            && shm_failures.load(Ordering::Relaxed) < SHM_ATTEMPTS
        {
            match shm::dial(self, rank).await {
                Ok(link) => return link.map(Some).ok_or_else(crossed),
                Err(failure) if self.peers.requires_shm => return Err(failure),
                Err(Failure::Transient(error)) => {
                    shm_failures.fetch_add(1, Ordering::Relaxed);
                    return Err(Failure::Transient(error));
                }
                Err(failure) => tracing::debug!(
                    "using TCP to rank {rank}, because shared memory failed: {failure:?}"
                ),
            }
        }
        let mut stream = self.node.dial(rank, Purpose::Data).await?;
        match Admission::read(&mut *stream).await? {
            Admission::Taken => Ok(Some(Box::new(stream.try_map(TcpStream::into_std)?))),
            Admission::Crossed => Err(crossed()),
        }
    }
}
