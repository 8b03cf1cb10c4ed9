//! Passing the roster from rank to rank, so that a large job does not fetch it all from the store.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::{Error, Result};
use c10d_sys::stream::AsyncStream;
use c10d_sys::tls::Side;
use c10d_sys::{net, process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime;
use tokio::time::timeout;

use crate::handshake::{Credentials, Purpose};

pub(super) async fn serve(stream: AsyncStream, roster: Arc<[u8]>) -> io::Result<()> {
    let mut stream = &stream;
    stream.write_u64(roster.len() as u64).await?;
    stream.write_all(&roster).await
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
        let len = stream.read_u64().await?;
        // Memory grows with the bytes that arrive, not with the length that is claimed.
        let mut roster = Vec::new();
        if stream.take(len).read_to_end(&mut roster).await? as u64 != len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        io::Result::Ok(roster)
    };
    // On a thread of its own, since the caller's may be inside another runtime.
    let (roster, thread) = process::spawn_prepared("c10d-control", stack_size, move || {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        Ok((runtime.block_on(async { timeout(limit, fetching).await? }), || {}))
    })?;
    process::join(thread);
    roster.map_err(|error| Error::io(format!("cannot fetch the roster from rank {rank}"), error))
}
