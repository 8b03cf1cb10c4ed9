//! Opening links over TCP, each of one connection or several.

mod striped;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use c10d_control::handshake::{Failure, Stripe};
use c10d_control::node::Node;
use c10d_sys::stream::AsyncStream;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::striped::Striped;
use super::{Acceptor, Admission, Link};

/// Opens a link of `count` connections. Returns `None` if the peer is dialling this rank too, and
/// its link is the one to keep.
pub(crate) async fn dial(
    node: &Node,
    rank: usize,
    count: u8,
) -> Result<Option<Box<dyn Link>>, Failure> {
    static LINKS: AtomicU64 = AtomicU64::new(0);
    let link = LINKS.fetch_add(1, Ordering::Relaxed);
    // A rank that many peers dial at once would drop handshakes beyond a hundred or so.
    let handshakes = Semaphore::new(4);
    let connect = async |index| {
        let turn = handshakes.acquire().await;
        let stream = node.dial(rank, Stripe { link, index, count }).await?;
        drop(turn);
        let admission = Admission::read(&mut &stream).await?;
        Ok::<_, Failure>((admission == Admission::Taken).then_some(stream))
    };
    let streams: Option<Vec<_>> =
        try_join_all((0..count).map(connect)).await?.into_iter().collect();
    Ok(streams.map(Striped::boxed).transpose()?)
}

/// Collects the connections that ranks dial, and passes each link on once it is whole.
pub(crate) struct Assembly<A> {
    acceptor: A,
    partial: Mutex<HashMap<usize, Partial>>,
}

/// A rank's latest link, and the connections of it that have come.
#[derive(Default)]
struct Partial {
    latest: u64,
    streams: Vec<Option<AsyncStream>>,
}

impl<A: Acceptor> Assembly<A> {
    pub(crate) fn new(acceptor: A) -> Self {
        Self { acceptor, partial: Mutex::default() }
    }

    /// Takes a connection from `rank`, whose handshake is done.
    pub(crate) fn add(
        &self,
        stream: AsyncStream,
        rank: usize,
        Stripe { link, index, count }: Stripe,
    ) {
        let mut partial = self.partial.lock();
        let Partial { latest, streams } = partial.entry(rank).or_default();
        // The rank has given up on all links before its latest.
        if link < *latest || index >= count {
            return;
        }
        if link > std::mem::replace(latest, link) {
            streams.clear();
        }
        streams.resize_with(count.into(), || None);
        streams[usize::from(index)] = Some(stream);
        if streams.iter().all(Option::is_some)
            && let Ok(link) = Striped::boxed(streams.drain(..).flatten().collect())
        {
            self.acceptor.admit(rank, link);
        }
    }
}
