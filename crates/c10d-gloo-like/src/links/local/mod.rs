//! Calls between the ranks of a host: for a link over rings, or for a group's segment.
//!
//! `absent.rs` stands in when the `shm` feature is off.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use c10d_control::handshake::{Failure, Purpose};
use c10d_control::net::persist;
use c10d_control::node::Node;
use c10d_sys::process::{self, CloseOnFork};
use parking_lot::Mutex;
pub(crate) use shm_transport::raw::Lifeline;
use shm_transport::raw::{Connection, Handle, Rings, Segment, check_user, connect};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use super::{Admission, Callee, Link};

/// The segments of the groups that this rank is forming as a leader, by group id.
pub(crate) type Offers = Mutex<HashMap<u64, Arc<Handle>>>;

#[derive(Debug)]
pub(crate) struct Listener(CloseOnFork<shm_transport::Listener>);

impl Listener {
    pub(crate) fn bind() -> io::Result<Self> {
        Ok(Self(CloseOnFork::new(shm_transport::Listener::bind()?)))
    }

    pub(crate) fn address(&self) -> String {
        self.0.local_addr().to_string()
    }

    /// Takes calls on the control thread for as long as it runs.
    pub(crate) fn serve(self, node: &Arc<Node>, offers: Arc<Offers>, callee: impl Callee) {
        let owner = node.clone();
        let serve = move |stream, rank, purpose| {
            let node = owner.clone();
            let offers = offers.clone();
            let callee = callee.clone();
            async move {
                match answer(&callee, &offers, stream, rank, purpose).await {
                    Err(error) if process::is_out_of_descriptors(&error) => {
                        node.give_up(&error).await
                    }
                    Err(error) => tracing::debug!("cannot share memory with rank {rank}: {error}"),
                    Ok(()) => {}
                }
            }
        };
        let acceptor = node.clone();
        node.spawn(async move {
            // If this fails the listener closes, and callers fall back to TCP.
            if let Ok(listener) = self.0.try_map(|listener| UnixListener::from_std(listener.into()))
            {
                acceptor.accept(listener, check_user, serve).await;
            }
        });
    }
}

async fn answer(
    callee: &impl Callee,
    offers: &Offers,
    stream: CloseOnFork<UnixStream>,
    rank: usize,
    purpose: Purpose,
) -> io::Result<()> {
    match purpose {
        Purpose::Data => {
            let rings =
                stream.async_io(Interest::READABLE, || Connection::accept(&*stream)).await?;
            callee.admit(rank, join(stream, rings)?);
        }
        Purpose::Segment(group) => {
            let offer = offers.lock().get(&group).cloned();
            if let Some(segment) = offer {
                Segment::send(&*stream, &segment)?;
            }
        }
        Purpose::Gossip | Purpose::Query => {}
    }
    Ok(())
}

async fn call(
    node: &Node,
    rank: usize,
    address: &str,
    purpose: Purpose,
) -> Result<CloseOnFork<UnixStream>, Failure> {
    let mut stream = CloseOnFork::new(UnixStream::from_std(connect(&address.parse()?)?)?);
    node.credentials.call(&mut *stream, rank, purpose).await?;
    Ok(stream)
}

fn join(stream: CloseOnFork<UnixStream>, rings: Rings) -> io::Result<Box<dyn Link>> {
    Ok(Box::new(stream.try_map(|stream| Ok(Connection::new(stream.into_std()?, rings)))?))
}

/// Opens a link to the neighbour at `address`, unless its own call stands.
pub(crate) async fn dial(
    node: &Node,
    rank: usize,
    address: &str,
) -> Result<Option<Box<dyn Link>>, Failure> {
    let mut stream = call(node, rank, address, Purpose::Data).await?;
    let rings = Connection::offer(&*stream).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Failure::Transient(error),
        _ => Failure::Fatal(error),
    })?;
    Ok(match Admission::read(&mut *stream).await? {
        Admission::Taken => Some(join(stream, rings)?),
        Admission::Crossed => None,
    })
}

/// Fetches a group's segment, of `len` bytes, from its leader at `address`.
pub(crate) async fn fetch(
    node: &Node,
    leader: usize,
    address: &str,
    group: u64,
    len: usize,
) -> Result<Segment, Failure> {
    let stream = persist(|| call(node, leader, address, Purpose::Segment(group))).await?;
    Ok(stream.async_io(Interest::READABLE, || Segment::receive(&*stream, len)).await?)
}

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
