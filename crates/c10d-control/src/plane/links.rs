//! Making, running and ending links.
//!
//! A rank keeps links to its neighbours, so that news crosses the job in a logarithmic number of
//! hops, and dials any other rank for as long as it has questions. A link begins with all the news
//! that its ends have, so none is lost while one is down. Links deliver in order and ranks pass news
//! on before they act on it, so a cause always arrives before its consequences.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_sys::wait::Pauses;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::peers::{self, Dialled, Fate, Link, Peer, Stage};
use super::time::within;
use super::{Break, Connection, Plane};
use crate::handshake::Failure;
use crate::wire::Message;

/// How long a departing rank waits for its peers to close their links, which shows that they heard.
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);
/// How long a rank waits after losing a peer before it links to another. At the end of a job the
/// rank has left by then, and makes no new link.
const REPAIR_DELAY: Duration = Duration::from_millis(50);
/// How long a starting rank waits for a neighbour's call before it calls that neighbour.
const CALLER_WAIT: Duration = Duration::from_millis(100);
/// How long a link stays that will likely be needed again.
const LINGER: Duration = Duration::from_secs(2);
/// The pauses between calls that fail. The first are short because a dying process closes its
/// sockets one by one.
const PAUSES: Pauses = Pauses::new(Duration::from_millis(1), Duration::from_millis(100));
/// The most that one failed call adds to an outage. If it took longer, this process was suspended.
const LONGEST_CALL: Duration = Duration::from_secs(10);

/// Keeps a rank dialled. With the last of these goes any link that was made for them.
pub(super) struct Lease {
    plane: Arc<Plane>,
    rank: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.plane.update(self.rank, |peer| {
            peer.users -= 1;
            // With no link, no late answer will come to end the doubt.
            peer.unheard_since.take_if(|_| peer.users == 0 && peer.links.is_empty());
        });
    }
}

impl Plane {
    /// Changes what is known of a rank, and then dials it or hangs up if that is now due.
    pub(super) fn update<T>(
        self: &Arc<Self>,
        rank: usize,
        change: impl FnOnce(&mut Peer) -> T,
    ) -> T {
        let mut peers = self.peers.lock();
        let value = change(peers.get(rank));
        let is_kept = peers.keeps(rank) || peers.awaits_call(rank) || peers.stage == Stage::Leaving;
        let should_dial = peers.should_dial(rank);
        let peer = peers.get(rank);
        peer.changed.notify_waiters();
        if !is_kept && peer.users == 0 {
            let is_spare =
                |link: &&mut Link| link.is_dialled && link.is_greeted && !link.is_closing;
            for link in peer.links.iter_mut().filter(is_spare) {
                link.is_closing = true;
                link.send(Message::Hangup);
            }
        }
        if should_dial && !peer.has_keeper {
            peer.has_keeper = true;
            drop(peers);
            self.host.spawn(Box::pin(self.clone().keep(rank)));
        }
        value
    }

    /// Waits until `look` finds what it wants in what is known of a rank.
    pub(super) async fn until<T>(
        &self,
        rank: usize,
        mut look: impl FnMut(&mut Peer) -> Option<T>,
    ) -> T {
        let changed = self.peers.lock().get(rank).changed.clone();
        loop {
            let notified = changed.notified();
            if let Some(value) = look(self.peers.lock().get(rank)) {
                return value;
            }
            notified.await;
        }
    }

    pub(super) fn lease(self: &Arc<Self>, rank: usize) -> Lease {
        self.update(rank, |peer| {
            peer.users += 1;
            // A keeper's result is recent, and it may not dial again until it has heard from us.
            peer.dialled.take_if(|_| !peer.has_keeper);
        });
        Lease { plane: self.clone(), rank }
    }

    /// Keeps a rank dialled for a while, so that the next request needs no new link.
    pub(super) fn linger(self: &Arc<Self>, rank: usize) {
        let lease = self.lease(rank);
        self.host.spawn(Box::pin(async move {
            sleep(LINGER).await;
            drop(lease);
        }));
    }

    /// Dials a rank until there is no reason to.
    async fn keep(self: Arc<Self>, rank: usize) {
        let mut pauses = PAUSES;
        let mut lifeless_since = None;
        while self.peers.lock().should_dial(rank) {
            let started = Instant::now();
            let dialled = match self.host.dial(rank).await {
                Ok(connection) => {
                    let id = self.attach(rank, connection, true);
                    let is_pending = |link: &Link| link.id == id && !link.is_greeted;
                    self.until(rank, |peer| (!peer.links.iter().any(is_pending)).then_some(()))
                        .await;
                    Dialled::Connected
                }
                Err(Failure::Refused(_)) => Dialled::Refused,
                Err(Failure::Transient(_)) => Dialled::Unreached,
                Err(Failure::Fatal(error)) => Dialled::Failed(Arc::new(error)),
            };
            self.update(rank, |peer| peer.dialled = Some(dialled.clone()));
            if matches!(dialled, Dialled::Refused) {
                self.examine(rank, &mut lifeless_since).await;
            } else {
                lifeless_since = None;
            }
            sleep(pauses.advance()).await;
            if matches!(dialled, Dialled::Unreached) {
                self.update(rank, |peer| {
                    peer.outage += started.elapsed().min(LONGEST_CALL);
                    // Otherwise a rank that is cut off would go on dialling all that it ever asked.
                    peer.is_suspect &= peer.broke.is_some() || peer.users > 0;
                });
            }
        }
        self.update(rank, |peer| peer.has_keeper = false);
    }

    /// Takes a connection that `rank` has dialled.
    pub fn accept(self: &Arc<Self>, rank: usize, connection: Connection) {
        self.attach(rank, connection, false);
    }

    /// Starts a link on a connection, and returns its id.
    fn attach(self: &Arc<Self>, rank: usize, connection: Connection, is_dialled: bool) -> u64 {
        let Connection { outbox, inbox } = connection;
        let (id, stage, fate) = {
            let mut peers = self.peers.lock();
            (peers.next_serial(), peers.stage, peers.fate(rank))
        };
        let link = Link { id, outbox, is_dialled, is_greeted: false, is_closing: false };
        link.send(Message::Hello);
        // A rank that was declared dead is told so, and is not listened to. Any other gets its link
        // before the news so far, so that it misses none that another thread spreads meanwhile.
        if fate != Some(Fate::Died) {
            self.update(rank, |peer| peer.links.push(link.clone()));
            self.host.spawn(Box::pin(self.clone().run_link(rank, id, inbox)));
        }
        for notice in &self.knowledge.lock().notices {
            link.send(Message::Notice(notice.clone()));
        }
        if stage == Stage::Leaving {
            link.send(Message::Goodbye);
        }
        id
    }

    async fn run_link(
        self: Arc<Self>,
        rank: usize,
        id: u64,
        mut inbox: mpsc::UnboundedReceiver<Result<Message, Break>>,
    ) {
        let broke = loop {
            let message = match inbox.recv().await.unwrap_or(Err(Break::Reset)) {
                Ok(message) => message,
                Err(how) => break Some(how),
            };
            match self.peers.lock().get(rank) {
                Peer { fate: Some(Fate::Died), .. } => return,
                peer => peer.unheard_since = None,
            }
            match message {
                Message::Hello => self.greeted(rank, id),
                Message::Notice(notice) => self.learn(notice).await,
                Message::Request(number, request) => self.serve(rank, id, number, request),
                Message::Response(number, response) => self.deliver(number, response),
                Message::Claim(claim) => self.hear_claim(claim),
                Message::Ping => {}
                Message::Hangup => break None,
                Message::Goodbye => {
                    self.settle(rank, Fate::Left);
                    break None;
                }
            }
        };
        self.update(rank, |peer| {
            let link = peer.links.extract_if(.., |link| link.id == id).next();
            if let Some(link) = link.filter(|link| broke.is_some() && !link.is_closing) {
                peer.broke = broke;
                peer.owed_goodbye |= link.is_greeted;
                peer.is_suspect = true;
                peer.dialled = None;
                // If another link is left, it may have ended just as silently.
                peer.links.iter().for_each(|link| link.send(Message::Ping));
            }
        });
    }

    /// A rank's first message on a link withdraws all suspicion of it.
    fn greeted(self: &Arc<Self>, rank: usize, id: u64) {
        self.update(rank, |peer| {
            for link in &mut peer.links {
                if link.id == id {
                    link.is_greeted = true;
                } else {
                    // The peer may have dialled because it has lost this link.
                    link.send(Message::Ping);
                }
            }
            peer.fate.take_if(|fate| !fate.is_final());
            peer.broke = None;
            peer.owed_goodbye = false;
            peer.is_suspect = false;
            peer.outage = Duration::ZERO;
        });
    }

    /// Notes that a rank is gone, and links to the next living rank if that has changed.
    pub(super) fn settle(self: &Arc<Self>, rank: usize, fate: Fate) {
        self.update(rank, |peer| {
            if fate == Fate::Died {
                peer.links.clear();
            }
            if fate == Fate::Died || !peer.fate.is_some_and(Fate::is_final) {
                peer.fate = Some(fate);
            }
        });
        let plane = self.clone();
        self.host.spawn(Box::pin(async move {
            sleep(REPAIR_DELAY).await;
            let next = plane.peers.lock().nearest(plane.rank, true);
            if let Some(next) = next {
                plane.update(next, |_| {});
            }
        }));
    }

    /// Returns once every neighbour is linked or gone. An error means that this rank cannot dial.
    ///
    /// It also waits for the neighbours that call this rank. Otherwise this rank could fail and
    /// leave before they have a link, and they would never learn why.
    pub async fn link_neighbours(self: Arc<Self>) -> Result<(), Arc<io::Error>> {
        for callee in peers::callees(self.rank, self.size) {
            self.update(callee, |_| {});
        }
        for rank in peers::neighbours(self.rank, self.size) {
            let outcome = |peer: &mut Peer| match &peer.dialled {
                _ if peer.is_linked() || peer.fate.is_some() => Some(Ok(())),
                Some(Dialled::Failed(error)) => Some(Err(error.clone())),
                _ => None,
            };
            let mut lease = None;
            if within(self.limit(CALLER_WAIT), self.until(rank, outcome)).await.is_none() {
                lease = Some(self.lease(rank));
                self.suspect(rank);
            }
            self.until(rank, outcome).await?;
            drop(lease);
        }
        self.peers.lock().stage = Stage::Running;
        Ok(())
    }

    /// Tells the peers that this rank is leaving, and gives them time to hear it.
    pub async fn say_goodbye(self: Arc<Self>) {
        let ranks: Vec<usize> = {
            let mut peers = self.peers.lock();
            peers.stage = Stage::Leaving;
            peers.send_all(&Message::Goodbye);
            peers.known.keys().copied().collect()
        };
        let all_heard = async {
            for rank in ranks {
                let has_heard = |peer: &mut Peer| {
                    let is_redialling =
                        peer.has_keeper && peer.fate.is_none() && peer.broke == Some(Break::Reset);
                    (peer.links.is_empty() && !is_redialling).then_some(())
                };
                self.until(rank, has_heard).await;
            }
        };
        within(self.limit(GOODBYE_LIMIT), all_heard).await;
    }
}
