//! The lasting links, over which deaths are noticed and failures spread.
//!
//! Each rank links to the ranks at distance ±2^k, so news crosses the job in a logarithmic number
//! of hops. A link that ends without a goodbye is a death. Links deliver in order and ranks pass
//! news on before they act on it, so a cause always arrives before its consequences.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::control::Control;
use c10d_core::process::Private;
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::handshake::{Failure, Purpose};
use crate::net::persist;
use crate::node::Node;
use crate::wire::{self, Gossip, Notice};

/// How long a departing rank waits for its neighbours to hang up, which shows that they heard it.
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);
/// How long after losing a neighbour a rank looks for another. At the end of a job it never does.
const REPAIR_DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Links {
    table: Mutex<Table>,
    ended: Notify,
}

#[derive(Default)]
struct Table {
    open: HashMap<u64, (usize, mpsc::UnboundedSender<Gossip>)>,
    next: u64,
    leaving: bool,
}

impl Links {
    pub(crate) fn spread(&self, notice: &Notice) {
        self.send_all(&Gossip::Notice(notice.clone()));
    }

    fn send_all(&self, message: &Gossip) {
        self.table.lock().open.values().for_each(|(_, outbox)| drop(outbox.send(message.clone())));
    }

    pub(crate) async fn say_goodbye(&self) {
        self.table.lock().leaving = true;
        self.send_all(&Gossip::Goodbye);
        let all_ended = async {
            while !self.table.lock().open.is_empty() {
                self.ended.notified().await;
            }
        };
        let _ = tokio::time::timeout(GOODBYE_LIMIT, all_ended).await;
    }
}

/// The ranks that `rank` calls. Each pair of neighbours has one caller.
fn callees(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let distances =
        (0..usize::BITS).map(|bit| 1usize << bit).take_while(move |&distance| distance < size);
    let calls_back = move |distance: usize| (size - distance).is_power_of_two();
    distances
        .filter(move |&distance| rank + distance < size || !calls_back(distance))
        .map(move |distance| (rank + distance) % size)
}

/// How a link ended.
enum End {
    Goodbye,
    /// Before the peer's first message: it may never have known of the link.
    Unanswered,
    Broken,
}

impl Node {
    pub(crate) async fn link_neighbours(self: &Arc<Self>) -> io::Result<()> {
        let start = |rank| {
            let (linked, outcome) = oneshot::channel();
            tokio::spawn(self.clone().call_link(rank, Some(linked)));
            outcome
        };
        for outcome in callees(self.credentials.rank, self.credentials.world_size)
            .map(start)
            .collect::<Vec<_>>()
        {
            outcome.await.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    /// Makes a link and runs it to its end. Boxed, because that end may lead to another call.
    fn call_link(
        self: Arc<Self>,
        rank: usize,
        linked: Option<oneshot::Sender<io::Result<()>>>,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            let linked = Mutex::new(linked);
            let report = |outcome| drop(linked.lock().take().map(|linked| linked.send(outcome)));
            let attempt = || async {
                let stream = self.dial(rank, Purpose::Gossip).await?;
                match self.run_link(stream, rank, || report(Ok(()))).await {
                    End::Unanswered => Err(Failure::Transient(io::ErrorKind::UnexpectedEof.into())),
                    end => Ok(end),
                }
            };
            match persist(attempt).await {
                Ok(end) => self.link_ended(rank, end).await,
                Err(Failure::Gone(_)) => {
                    report(Ok(()));
                    self.link_ended(rank, End::Unanswered).await;
                }
                Err(Failure::Fatal(error) | Failure::Transient(error)) => report(Err(error)),
            }
        })
    }

    pub(crate) async fn answer_link(self: Arc<Self>, stream: Private<TcpStream>, rank: usize) {
        // A caller counts the link as open from its last word in the handshake, and so would have
        // said goodbye.
        let end = match self.run_link(stream, rank, || {}).await {
            End::Unanswered => End::Broken,
            end => end,
        };
        self.link_ended(rank, end).await;
    }

    async fn run_link(
        &self,
        mut stream: Private<TcpStream>,
        rank: usize,
        on_hello: impl Fn(),
    ) -> End {
        let (outbox, mut queued) = mpsc::unbounded_channel();
        let id = {
            let notices = self.knowledge.lock().notices.clone();
            let mut table = self.links.table.lock();
            let backlog = notices
                .into_iter()
                .map(Gossip::Notice)
                .chain(table.leaving.then_some(Gossip::Goodbye));
            [Gossip::Hello]
                .into_iter()
                .chain(backlog)
                .for_each(|message| drop(outbox.send(message)));
            table.next += 1;
            let id = table.next;
            table.open.insert(id, (rank, outbox));
            id
        };
        let (reader, mut writer) = stream.split();
        let write = async {
            while let Some(message) = queued.recv().await
                && writer.write_all(&wire::encode(&message)).await.is_ok()
            {}
            // A failed write proves nothing: a goodbye may be waiting to be read.
            std::future::pending().await
        };
        let read = async {
            let (mut reader, mut end) = (BufReader::with_capacity(512, reader), End::Unanswered);
            loop {
                match wire::read(&mut reader).await {
                    Ok(Gossip::Hello) => on_hello(),
                    Ok(Gossip::Notice(notice)) => self.learn(notice).await,
                    Ok(Gossip::Goodbye) => return End::Goodbye,
                    Err(_) => return end,
                }
                end = End::Broken;
            }
        };
        // Writing first means that our own goodbye is out before we act on the peer's.
        let end = tokio::select! {
            biased;
            never = write => never,
            end = read => end,
        };
        self.links.table.lock().open.remove(&id);
        self.links.ended.notify_one();
        end
    }

    async fn link_ended(self: &Arc<Self>, rank: usize, end: End) {
        // A neighbour that hears our goodbye hangs up without one of its own.
        if self.links.table.lock().leaving {
            return;
        }
        match end {
            End::Broken => self.learn(Notice::Died(rank)).await,
            End::Goodbye => drop(self.knowledge.lock().left.insert(rank)),
            End::Unanswered => {}
        }
        self.knowledge.lock().gone.insert(rank);

        // The ranks that remain stay connected as long as each is linked to the next of them.
        tokio::time::sleep(REPAIR_DELAY).await;
        let (own, size) = (self.credentials.rank, self.credentials.world_size);
        let next =
            (1..size).map(|distance| (own + distance) % size).find(|&rank| !self.is_gone(rank));
        let is_needed = |&next: &usize| {
            let table = self.links.table.lock();
            !table.leaving && table.open.values().all(|&(rank, _)| rank != next)
        };
        if let Some(next) = next.filter(is_needed) {
            tokio::spawn(self.clone().call_link(next, None));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_pair_of_neighbours_has_exactly_one_link() {
        for size in 1..=70 {
            let pair = |a: usize, b: usize| (a.min(b), a.max(b));
            let mut links: Vec<_> = (0..size)
                .flat_map(|rank| callees(rank, size).map(move |callee| pair(rank, callee)))
                .collect();
            links.sort_unstable();
            let distances = || (0..7).map(|bit| 1 << bit).filter(|&distance| distance < size);
            let expected: BTreeSet<_> = (0..size)
                .flat_map(|rank| {
                    distances().map(move |distance| pair(rank, (rank + distance) % size))
                })
                .collect();
            assert_eq!(links, Vec::from_iter(expected), "{size} ranks");
        }
    }
}
