//! Connections between the ranks of a host, which set up a link over rings or pass a
//! segment: a group's, or a `SharedBuffer`'s.
//!
//! `absent.rs` stands in when the `shm` feature is off.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use c10d_control::handshake::{Failure, Purpose};
use c10d_control::node::{Node, persist};
use c10d_kernels::copy;
use c10d_sys::pages;
use c10d_sys::process::{self, CloseOnFork};
use parking_lot::Mutex;
pub(crate) use shm_transport::raw::Lifeline;
use shm_transport::raw::{Connection, Handle, Rings, Segment, check_user, connect};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use super::{Acceptor, Admission, Link};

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

    /// Accepts connections on the control thread for as long as it runs. A `ring` has this many bytes.
    pub(crate) fn serve(
        self,
        node: &Arc<Node>,
        offers: Arc<Offers>,
        ring: usize,
        acceptor: impl Acceptor,
    ) {
        let owner = node.clone();
        let greet = move |mut stream: CloseOnFork<UnixStream>| {
            let node = owner.clone();
            let offers = offers.clone();
            let acceptor = acceptor.clone();
            async move {
                check_user(&*stream)?;
                let (rank, purpose) = node.credentials().answer(&mut *stream).await?;
                tokio::spawn(async move {
                    match accept(&acceptor, &offers, ring, stream, rank, purpose).await {
                        Err(error) if process::is_out_of_descriptors(&error) => {
                            node.give_up(&error).await
                        }
                        Err(error) => {
                            tracing::debug!("cannot share memory with rank {rank}: {error}")
                        }
                        Ok(()) => {}
                    }
                });
                Ok(())
            }
        };
        let owner = node.clone();
        node.spawn(async move {
            // If this fails the listener closes, and peers fall back to TCP.
            let listener = self.0.try_map(|listener| UnixListener::from_std(listener.into()));
            if let Ok(listener) = listener {
                owner.accept(listener, greet).await;
            }
        });
    }
}

async fn accept(
    acceptor: &impl Acceptor,
    offers: &Offers,
    ring: usize,
    stream: CloseOnFork<UnixStream>,
    rank: usize,
    purpose: Purpose,
) -> io::Result<()> {
    match purpose {
        Purpose::Rings => {
            let rings =
                stream.async_io(Interest::READABLE, || Connection::accept(&*stream, ring)).await?;
            acceptor.admit(rank, into_link(stream, rings)?);
        }
        Purpose::Segment(group) => {
            let offer = offers.lock().get(&group).cloned();
            if let Some(segment) = offer {
                Segment::send(&*stream, &segment)?;
            }
        }
        Purpose::Buffer(id) => {
            if let Some(region) = pages::with_id(id) {
                Segment::send_file(&*stream, region.file())?;
            }
        }
        Purpose::Control
        | Purpose::Data(_)
        | Purpose::Roster
        | Purpose::Report
        | Purpose::Record => {}
    }
    Ok(())
}

/// Connects to a neighbour's listener, and runs the handshake.
async fn open(
    node: &Node,
    rank: usize,
    address: &str,
    purpose: Purpose,
) -> Result<CloseOnFork<UnixStream>, Failure> {
    let stream = connect(&address.parse()?)?;
    let mut stream = CloseOnFork::new(UnixStream::from_std(stream)?);
    node.credentials().call(&mut *stream, rank, purpose).await?;
    Ok(stream)
}

fn into_link(stream: CloseOnFork<UnixStream>, rings: Rings) -> io::Result<Box<dyn Link>> {
    let connection =
        stream.try_map(|stream| Ok(Connection::new(stream.into_std()?, rings, copy)))?;
    Ok(Box::new(connection))
}

/// Opens a link to the neighbour at `address`. Returns `None` if the neighbour is dialling this
/// rank too, and its connection is the one to keep.
pub(crate) async fn dial(
    node: &Node,
    rank: usize,
    address: &str,
    ring: usize,
) -> Result<Option<Box<dyn Link>>, Failure> {
    let mut stream = open(node, rank, address, Purpose::Rings).await?;
    let rings = Connection::offer(&*stream, ring).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Failure::Transient(error),
        _ => Failure::Fatal(error),
    })?;
    Ok(match Admission::read(&mut *stream).await? {
        Admission::Taken => Some(into_link(stream, rings)?),
        Admission::Crossed => None,
    })
}

/// Fetches a segment of `len` bytes from its owner at `address`.
pub(crate) async fn fetch(
    node: &Node,
    owner: usize,
    address: &str,
    purpose: Purpose,
    len: usize,
) -> Result<Segment, Failure> {
    let stream = persist(|| open(node, owner, address, purpose)).await?;
    Ok(stream.async_io(Interest::READABLE, || Segment::receive(&*stream, len)).await?)
}

impl Link for CloseOnFork<Connection> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Connection::read(self, buffer)
    }

    fn write(&mut self, frame: [&[u8]; 2]) -> io::Result<usize> {
        Connection::write(self, &frame.map(IoSlice::new))
    }

    fn has_room(&mut self, len: usize) -> bool {
        Connection::has_room(self, len)
    }

    fn is_socket(&self) -> bool {
        false
    }

    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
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
