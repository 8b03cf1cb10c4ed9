//! What the control plane needs from the machine that it runs on.

use std::pin::Pin;
use std::time::Duration;

use tokio::sync::mpsc;

use crate::handshake::Failure;
use crate::wire::Message;

pub type Task<T = ()> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The network and the thread. Time is tokio's, which a simulation can pause.
pub trait Host: Send + Sync {
    /// One attempt to connect to a rank. It fails within seconds if the rank's host is out of
    /// reach, and waits for as long as the rank is stopped.
    fn dial(&self, rank: usize) -> Task<Result<Connection, Failure>>;

    fn spawn(&self, task: Task);

    /// What shows of a rank apart from its control links.
    fn sign_of(&self, rank: usize) -> Sign;

    /// The longest round trip to any rank that this one has talked to.
    fn round_trip(&self) -> Duration;

    /// Runs `farewell`, then ends all tasks.
    fn stop(&self, farewell: Task);
}

/// One end of an ordered stream of messages. Dropping it closes the stream after what was sent.
#[derive(Debug)]
pub struct Connection {
    pub outbox: mpsc::UnboundedSender<Message>,
    pub inbox: mpsc::UnboundedReceiver<Result<Message, Break>>,
}

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    /// The peer's host closed it in good order, as it does when the process ends.
    Closed,
    /// It was reset or timed out, which the network can cause too.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// The rank is on this host, and its lifeline is broken.
    Dead,
    /// The rank is on this host, and holds its lifeline.
    Alive,
    /// The data connection to the rank has not ended. That of a dead rank ends only once what it
    /// had sent has arrived.
    Attached,
    None,
}
