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

use c10d_core::backend::Control;
use c10d_core::ranks::distances;
use c10d_sys::process::CloseOnFork;
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::Node;
use super::net::persist;
use crate::handshake::{Failure, Purpose};
use crate::wire::{self, Gossip, Notice};

/// How long a departing rank waits for its neighbours to hang up, which shows that they heard it.
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);
/// How long a rank waits after losing a neighbour before it links to another. At the end of a job
/// the rank has left by then, and makes no new link.
const REPAIR_DELAY: Duration = Duration::from_millis(50);
/// How long a rank waits for a neighbour's call before it checks that the neighbour is still there.
const CALLER_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Links {
    set: Mutex<LinkSet>,
    opened: Notify,
    ended: Notify,
}

#[derive(Default)]
struct LinkSet {
    open: HashMap<u64, Link>,
    next: u64,
    leaving: bool,
}

struct Link {
    peer: usize,
    outbox: mpsc::UnboundedSender<Gossip>,
}

impl LinkSet {
    fn reaches(&self, rank: usize) -> bool {
        self.open.values().any(|link| link.peer == rank)
    }
}

impl Links {
    pub(crate) fn broadcast(&self, notice: &Notice) {
        self.send_all(&Gossip::Notice(notice.clone()));
    }

    fn send_all(&self, message: &Gossip) {
        let set = self.set.lock();
        for link in set.open.values() {
            let _ = link.outbox.send(message.clone());
        }
    }

    pub(crate) async fn say_goodbye(&self) {
        self.set.lock().leaving = true;
        self.send_all(&Gossip::Goodbye);
        let all_ended = async {
            while !self.set.lock().open.is_empty() {
                self.ended.notified().await;
            }
        };
        let _ = timeout(GOODBYE_LIMIT, all_ended).await;
    }
}

/// The ranks that `rank` calls. Each pair of neighbours has one caller.
fn callees(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let calls_back = move |distance: usize| (size - distance).is_power_of_two();
    distances(size)
        .filter(move |&distance| rank + distance < size || !calls_back(distance))
        .map(move |distance| (rank + distance) % size)
}

/// The ranks that call `rank`.
fn callers(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    distances(size)
        .map(move |distance| (rank + size - distance) % size)
        .filter(move |&other| callees(other, size).any(|callee| callee == rank))
}

/// How a link ended.
enum End {
    Goodbye,
    /// The link broke before the peer's first message, so the peer may never have known of it.
    Unanswered,
    Broken,
}

impl Node {
    /// Returns once every neighbour is linked or gone.
    ///
    /// It also waits for the neighbours that call this rank. Otherwise this rank could fail and
    /// leave before they have a link, and they would never learn why.
    pub(crate) async fn link_neighbours(self: &Arc<Self>) -> io::Result<()> {
        let (own, size) = (self.credentials.rank, self.credentials.world_size);
        let start = |rank| {
            let (linked, outcome) = oneshot::channel();
            tokio::spawn(self.clone().call_link(rank, Some(linked)));
            outcome
        };
        let outcomes: Vec<_> = callees(own, size).map(start).collect();
        for outcome in outcomes {
            outcome.await.unwrap_or(Ok(()))?;
        }
        for caller in callers(own, size) {
            while !self.is_gone(caller) && !self.links.set.lock().reaches(caller) {
                if timeout(CALLER_WAIT, self.links.opened.notified()).await.is_err() {
                    self.check_presence(caller).await?;
                }
            }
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
            let report = |outcome| {
                if let Some(linked) = linked.lock().take() {
                    let _ = linked.send(outcome);
                }
            };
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

    pub(crate) async fn answer_link(self: Arc<Self>, stream: CloseOnFork<TcpStream>, rank: usize) {
        // The caller has completed the handshake, and counts the link as open from then on. Had it
        // left in good order, it would have said goodbye. So even an end before its first message
        // means that it died.
        let end = match self.run_link(stream, rank, || {}).await {
            End::Unanswered => End::Broken,
            end => end,
        };
        self.link_ended(rank, end).await;
    }

    async fn run_link(
        &self,
        mut stream: CloseOnFork<TcpStream>,
        rank: usize,
        on_hello: impl Fn(),
    ) -> End {
        let (outbox, mut queued) = mpsc::unbounded_channel();
        let id = {
            let notices = self.knowledge.lock().notices.clone();
            let mut set = self.links.set.lock();
            let _ = outbox.send(Gossip::Hello);
            for notice in notices {
                let _ = outbox.send(Gossip::Notice(notice));
            }
            if set.leaving {
                let _ = outbox.send(Gossip::Goodbye);
            }
            set.next += 1;
            let id = set.next;
            set.open.insert(id, Link { peer: rank, outbox });
            id
        };
        self.links.opened.notify_one();
        let (reader, mut writer) = stream.split();
        let write = async {
            while let Some(message) = queued.recv().await {
                if writer.write_all(&wire::encode(&message)).await.is_err() {
                    break;
                }
            }
            // A failed write proves nothing: a goodbye may be waiting to be read.
            std::future::pending().await
        };
        let read = async {
            let mut reader = BufReader::with_capacity(512, reader);
            let mut end = End::Unanswered;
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
        self.links.set.lock().open.remove(&id);
        self.links.ended.notify_one();
        end
    }

    async fn link_ended(self: &Arc<Self>, rank: usize, end: End) {
        // A neighbour that hears our goodbye hangs up without one of its own.
        if self.links.set.lock().leaving {
            return;
        }
        match end {
            End::Broken => self.learn(Notice::Died(rank)).await,
            End::Goodbye => {
                self.knowledge.lock().left.insert(rank);
            }
            End::Unanswered => {}
        }
        self.knowledge.lock().gone.insert(rank);

        // The ranks that remain stay connected as long as each is linked to the next of them.
        sleep(REPAIR_DELAY).await;
        let (own, size) = (self.credentials.rank, self.credentials.world_size);
        let next =
            (1..size).map(|distance| (own + distance) % size).find(|&rank| !self.is_gone(rank));
        let is_needed = |next: usize| {
            let set = self.links.set.lock();
            !set.leaving && !set.reaches(next)
        };
        if let Some(next) = next
            && is_needed(next)
        {
            tokio::spawn(self.clone().call_link(next, None));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::net::TcpListener;
    use std::thread;

    use c10d_core::failure::Cause;
    use c10d_sys::secret;
    use c10d_sys::secret::Secret;

    use super::*;
    use crate::handshake::Credentials;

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

            let mut awaited: Vec<_> = (0..size)
                .flat_map(|rank| callers(rank, size).map(move |caller| pair(rank, caller)))
                .collect();
            awaited.sort_unstable();
            assert_eq!(awaited, links, "{size} ranks");
        }
    }

    type Rank = (Arc<Node>, CloseOnFork<TcpListener>);

    /// A job of two, in which rank 0 calls rank 1.
    fn two_ranks() -> [Rank; 2] {
        let job = secret::nonce().unwrap();
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        listeners.map(|listener| {
            let rank = usize::from(listener.local_addr().unwrap() == addresses[1]);
            let credentials = Credentials { job, rank, world_size: 2, secret: Secret::new(b"") };
            listener.set_nonblocking(true).unwrap();
            let node = Node::start(credentials, addresses.to_vec(), 1 << 20).unwrap();
            (node, CloseOnFork::new(listener))
        })
    }

    #[test]
    fn a_slow_caller_learns_why_its_neighbour_left() {
        let [(slow, slow_listener), (quick, quick_listener)] = two_ranks();
        let cause = Cause::Aborted { rank: 1, reason: "it cannot start".into() };
        let notice = Notice::Failed { group: 0, cause };
        quick.knowledge.lock().notices.push(notice.clone());
        let leaving = thread::spawn(move || {
            quick.open(quick_listener, |_, _| {}, Duration::MAX).unwrap();
            quick.shutdown();
        });
        thread::sleep(GOODBYE_LIMIT + CALLER_WAIT);
        slow.open(slow_listener, |_, _| {}, Duration::MAX).unwrap();
        leaving.join().unwrap();
        while !slow.is_gone(1) {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(slow.knowledge.lock().notices, [notice]);
        slow.shutdown();
    }

    #[test]
    fn a_caller_that_is_gone_is_not_waited_for() {
        let [(caller, its_listener), (callee, listener)] = two_ranks();
        caller.shutdown();
        drop(its_listener);
        callee.open(listener, |_, _| {}, Duration::from_secs(60)).unwrap();
        assert!(callee.is_gone(0));
        callee.shutdown();
    }
}
