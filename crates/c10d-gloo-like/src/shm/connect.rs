//! Calls between the ranks of a host, for a link or for a group's segment.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use c10d_control::handshake::{Failure, Purpose};
use c10d_control::net::persist;
use c10d_sys::process;
use c10d_sys::process::CloseOnFork;
use shm_transport::raw::{Connection, Rings, Segment, check_user, connect};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use super::Listener;
use crate::links::Link;
use crate::messaging::{Admission, Endpoint};

impl Link for CloseOnFork<Connection> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Connection::read(self, buffer)
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Connection::write(self, slices)
    }

    fn has_room(&mut self, len: usize) -> bool {
        Connection::has_room(self, len)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn arm_wakeup(&mut self, for_room: bool) -> bool {
        Connection::arm_wakeup(self, for_room)
    }

    fn disarm_wakeup(&mut self) {
        Connection::disarm_wakeup(self);
    }

    fn acknowledge(&mut self) {
        Connection::acknowledge(self);
    }
}

async fn call(
    endpoint: &Endpoint,
    rank: usize,
    purpose: Purpose,
) -> Result<CloseOnFork<UnixStream>, Failure> {
    let address = endpoint.peers.shm_address(rank).parse()?;
    let mut stream = CloseOnFork::new(UnixStream::from_std(connect(&address)?)?);
    endpoint.node.credentials.call(&mut *stream, rank, purpose).await?;
    Ok(stream)
}

fn join(stream: CloseOnFork<UnixStream>, rings: Rings) -> io::Result<CloseOnFork<Connection>> {
    stream.try_map(|stream| Ok(Connection::new(stream.into_std()?, rings)))
}

/// Opens a link, unless the peer's own call stands.
pub(crate) async fn dial(
    endpoint: &Endpoint,
    rank: usize,
) -> Result<Option<Box<dyn Link>>, Failure> {
    let mut stream = call(endpoint, rank, Purpose::Data).await?;
    let rings = Connection::offer(&*stream).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Failure::Transient(error),
        _ => Failure::Fatal(error),
    })?;
    Ok(match Admission::read(&mut *stream).await? {
        Admission::Taken => Some(Box::new(join(stream, rings)?)),
        Admission::Crossed => None,
    })
}

/// Fetches a group's segment from its leader.
pub(super) async fn fetch(
    endpoint: &Endpoint,
    leader: usize,
    group: u64,
    len: usize,
) -> Result<Segment, Failure> {
    let stream = persist(|| call(endpoint, leader, Purpose::Segment(group))).await?;
    Ok(stream.async_io(Interest::READABLE, || Segment::receive(&*stream, len)).await?)
}

async fn answer(
    endpoint: &Arc<Endpoint>,
    stream: CloseOnFork<UnixStream>,
    rank: usize,
    purpose: Purpose,
) -> io::Result<()> {
    match purpose {
        Purpose::Data => {
            let rings =
                stream.async_io(Interest::READABLE, || Connection::accept(&*stream)).await?;
            let tell = |link: &CloseOnFork<Connection>, admission| {
                SockRef::from(&**link)
                    .send_with_flags(&[admission as u8], nix::libc::MSG_NOSIGNAL)
                    .map(drop)
            };
            endpoint.admit(rank, join(stream, rings)?, tell);
        }
        Purpose::Segment(group) => {
            let offer = endpoint.neighbourhood.offers.lock().get(&group).cloned();
            offer.map_or(Ok(()), |segment| Segment::send(&*stream, &segment))?;
        }
        Purpose::Gossip | Purpose::Query => {}
    }
    Ok(())
}

/// Takes calls on the control thread for as long as it runs.
pub(crate) fn serve(endpoint: &Arc<Endpoint>, listener: Listener) {
    let (node, owner) = (endpoint.node.clone(), endpoint.clone());
    endpoint.node.spawn(async move {
        // If this fails the listener closes, and callers fall back to TCP.
        let Ok(listener) = listener.0.try_map(|listener| UnixListener::from_std(listener.into()))
        else {
            return;
        };
        let next = || async {
            listener.accept().await.and_then(|(stream, _)| check_user(&stream).map(|()| stream))
        };
        let serve = move |stream, rank, purpose| {
            let endpoint = owner.clone();
            async move {
                match answer(&endpoint, stream, rank, purpose).await {
                    Err(error) if process::is_out_of_descriptors(&error) => {
                        endpoint.node.give_up(&error).await
                    }
                    Err(error) => tracing::debug!("cannot share memory with rank {rank}: {error}"),
                    Ok(()) => {}
                }
            }
        };
        node.accept(listener.as_fd(), next, serve).await;
    });
}
