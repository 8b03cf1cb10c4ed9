//! Putting requests to other ranks over links, and serving theirs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::backend::LINKS_AT_ONCE;
use futures_util::future::{join_all, select_all};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::Plane;
use super::news::Shrink;
use super::peers::{self, Dialled, Peer};
use super::time::within;
use crate::diagnosis::Reply;
use crate::wire::{Answer, Message, Question, Request, Response};

/// A rank that takes longer than this to answer counts as stopped or cut off.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_millis(750);
/// After this much silence, the link to a rank is in doubt.
const DOUBT: Duration = Duration::from_millis(250);

/// What came of a request.
pub(super) enum Outcome {
    Heard(Response),
    /// The rank is gone, or it is a witness and refuses calls.
    Absent,
    Silent,
    /// This rank cannot make calls.
    Failed(Arc<io::Error>),
}

/// Stops waiting for a response when it is dropped.
struct Pending<'a>(&'a Plane, u64);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.pending.lock().remove(&self.1);
    }
}

impl Plane {
    /// Sends a request, and sends it again whenever its link ends.
    pub(super) async fn request(
        self: &Arc<Self>,
        rank: usize,
        request: Request,
        limit: Duration,
    ) -> Outcome {
        let _lease = self.lease(rank);
        let number = self.peers.lock().next_serial();
        let (respond, response) = oneshot::channel();
        self.pending.lock().insert(number, respond);
        let _pending = Pending(self, number);

        let is_witness = matches!(request, Request::Testify(_));
        let send = |peer: &mut Peer| match (peer.link(), &peer.dialled) {
            _ if peer.fate.is_some() => Some(Err(Outcome::Absent)),
            (Some(link), _) => {
                link.send(Message::Request(number, request.clone()));
                Some(Ok(link.id))
            }
            (None, Some(Dialled::Refused)) if is_witness => Some(Err(Outcome::Absent)),
            (None, Some(Dialled::Failed(error))) => Some(Err(Outcome::Failed(error.clone()))),
            _ => None,
        };
        let sending = async {
            loop {
                let id = match self.until(rank, send).await {
                    Ok(id) => id,
                    Err(outcome) => return outcome,
                };
                let has_ended = |peer: &mut Peer| peer.links.iter().all(|link| link.id != id);
                self.until(rank, |peer| has_ended(peer).then_some(())).await;
            }
        };
        let outcome = async {
            tokio::select! {
                biased;
                Ok(response) = response => Outcome::Heard(response),
                outcome = sending => outcome,
            }
        };
        within(limit, outcome).await.unwrap_or(Outcome::Silent)
    }

    pub(super) fn deliver(&self, number: u64, response: Response) {
        if let Some(respond) = self.pending.lock().remove(&number) {
            let _ = respond.send(response);
        }
    }

    /// Responds on the link that a request came on, and so after all the news that this rank has.
    pub(super) fn serve(self: &Arc<Self>, from: usize, link: u64, number: u64, request: Request) {
        let plane = self.clone();
        let respond = move |response| {
            let mut peers = plane.peers.lock();
            if let Some(link) = peers.get(from).links.iter().find(|open| open.id == link) {
                link.send(Message::Response(number, response));
            }
        };
        let is_peer = |rank| rank < self.size && rank != self.rank;
        match request {
            Request::Presence => respond(Response::Present),
            Request::Status(question) => respond(Response::Status(Some(self.answer(question)))),
            Request::Relay(rank, question) if is_peer(rank) => self.spawn(|plane| async move {
                let reply = plane.ask(rank, question, ANSWER_LIMIT).await;
                respond(Response::Status(reply.ok().and_then(Reply::into_answer)));
            }),
            Request::Testify(rank) if is_peer(rank) => self.spawn(|plane| async move {
                respond(Response::Testimony(plane.testify(rank).await));
            }),
            Request::Table(key, request) => self.spawn(|plane| async move {
                respond(Response::Value(plane.arbitrate(&key, request).await));
            }),
            Request::Relay(..) | Request::Testify(_) => {}
        }
    }

    pub(super) fn answer(&self, Question { group: id, upto, is_brief }: Question) -> Answer {
        let groups = self.knowledge.lock().groups();
        let mut status =
            groups.iter().find(|group| group.identity.id == id).map(|group| group.status(upto));
        if let Some(status) = &mut status
            && is_brief
        {
            status.calls.drain(..status.calls.len().saturating_sub(1));
        }
        let healthy = groups.iter().filter(|group| group.failure().is_none());
        let blocked_on = healthy.flat_map(|group| group.blocked_on()).collect();

        let doubt = self.limit(DOUBT);
        let is_unheard = |peer: &Peer| {
            peer.fate.is_none() && peer.unheard_since.is_some_and(|since| since.elapsed() >= doubt)
        };
        let unheard = {
            let peers = self.peers.lock();
            peers.known.iter().filter(|(_, peer)| is_unheard(peer)).map(|(&rank, _)| rank).collect()
        };
        let shrinking = {
            let knowledge = self.knowledge.lock();
            let ongoing = |(&id, shrink): (&u64, &Shrink)| {
                Some((id, shrink.arbiter, shrink.since?.elapsed()))
            };
            knowledge.shrinks.iter().filter_map(ongoing).collect()
        };
        Answer { status, blocked_on, unheard, shrinking }
    }

    /// Asks a rank of the job. An error means that this rank cannot ask.
    pub(super) async fn ask(
        self: &Arc<Self>,
        rank: usize,
        question: Question,
        base_limit: Duration,
    ) -> Result<Reply, Arc<io::Error>> {
        self.suspect(rank);
        self.peers.lock().get(rank).unheard_since.get_or_insert_with(Instant::now);
        match self.request(rank, Request::Status(question), self.limit(base_limit)).await {
            Outcome::Heard(Response::Status(Some(answer))) => Ok(Reply::Alive(answer)),
            Outcome::Heard(_) | Outcome::Silent => Ok(Reply::Silent),
            Outcome::Absent => Ok(Reply::Gone),
            Outcome::Failed(error) => Err(error),
        }
    }

    /// Asks a rank, and if it is slow to answer also asks it through the neighbours. That tells a stopped
    /// rank from a broken path.
    pub(super) async fn ask_by_any_path(
        self: &Arc<Self>,
        rank: usize,
        question: Question,
    ) -> Result<Reply, Arc<io::Error>> {
        let through = |relay| async move {
            match self.request(relay, Request::Relay(rank, question), Duration::MAX).await {
                Outcome::Heard(Response::Status(Some(answer))) => answer,
                _ => std::future::pending().await,
            }
        };
        let relayed = async {
            sleep(self.limit(DOUBT)).await;
            let relays: Vec<usize> = {
                let peers = self.peers.lock();
                let is_sound = |peer: &Peer| peer.is_linked() && peer.unheard_since.is_none();
                let neighbours = peers::neighbours(self.rank, self.size);
                neighbours.filter(|relay| peers.known.get(relay).is_some_and(is_sound)).collect()
            };
            if relays.is_empty() {
                return std::future::pending().await;
            }
            let attempts = relays.into_iter().map(|relay| Box::pin(through(relay)));
            select_all(attempts).await.0
        };
        // A relayed answer needs time of its own, after the doubt.
        let base_limit = ANSWER_LIMIT + self.limit(Duration::ZERO);
        tokio::select! {
            biased;
            reply = self.ask(rank, question, base_limit) => reply,
            answer = relayed => Ok(Reply::Alive(answer)),
        }
    }

    /// Those of `ranks` that do not answer within `base_limit`.
    pub(super) async fn find_unreached(
        self: &Arc<Self>,
        ranks: &[usize],
        base_limit: Duration,
    ) -> Vec<usize> {
        let limit = self.limit(base_limit);
        let check = |&rank: &usize| async move {
            self.suspect(rank);
            let outcome = self.request(rank, Request::Presence, limit).await;
            (!matches!(outcome, Outcome::Heard(_))).then_some(rank)
        };
        let mut unreached = Vec::new();
        for batch in ranks.chunks(LINKS_AT_ONCE) {
            unreached.extend(join_all(batch.iter().map(check)).await.into_iter().flatten());
        }
        unreached
    }
}
