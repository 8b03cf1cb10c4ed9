//! Passing the roster from rank to rank, so that a large job does not fetch it all from the store.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::{Error, Result};
use c10d_sys::stream::AsyncStream;
use c10d_sys::tls::Side;
use c10d_sys::{net, process};
use tokio::runtime;
use tokio::time::timeout;

use crate::handshake::{Credentials, Purpose};
use crate::wire;

pub(super) async fn serve(stream: AsyncStream, roster: Arc<[u8]>) -> io::Result<()> {
    wire::write_document(&mut &stream, &roster).await
}

/// Fetches the roster from `rank`, before this rank has a control thread. That rank answers once it
/// has the roster itself; until then the connection waits in its listener.
pub fn fetch(
    credentials: Credentials,
    rank: usize,
    address: SocketAddr,
    limit: Duration,
    stack_size: usize,
) -> Result<Vec<u8>> {
    let fetching = async move {
        let socket = net::connect(address).await?;
        let mut stream = &AsyncStream::open(socket, credentials.tls.as_ref(), Side::Caller).await?;
        credentials.call(&mut stream, rank, Purpose::Roster).await?;
        wire::read_document(&mut stream).await
    };
    // On a thread of its own, since the caller's may be inside another runtime.
    let (roster, thread) = process::spawn_prepared("c10d-control", stack_size, move || {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        Ok((runtime.block_on(async { timeout(limit, fetching).await? }), || {}))
    })?;
    process::join(thread);
    roster.map_err(|error| Error::io(format!("cannot fetch the roster from rank {rank}"), error))
}
