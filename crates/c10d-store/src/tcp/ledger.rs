//! What the server remembers of each connection, for a client that lost a reply with it.
//!
//! A client has one request under way on a connection, so the reply to the last change is all that
//! it can miss. Of connections that have ended, only the latest are remembered.

use std::collections::{HashMap, VecDeque};

use tokio::sync::oneshot;

use super::contents::Reply;
use super::protocol::Ticket;

/// How many ended connections are remembered: two for each rank of the largest job.
const ENDED_LIMIT: usize = 128 << 10;
/// How many bytes their replies may hold together. The latest is kept whatever its size.
const ENDED_BYTES_LIMIT: usize = 64 << 20;

/// What became of the request that a [`Ticket`] names.
pub(super) enum Outcome {
    NotRun,
    Ran(Reply),
    Refused(String),
    Forgotten,
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: HashMap<u64, Entry>,
    last_number: u64,
    /// The ended connections among `entries`, oldest first.
    ended: VecDeque<u64>,
    ended_bytes: usize,
}

#[derive(Default)]
struct Entry {
    /// How many changes the connection has made.
    changes: u64,
    /// The reply to the last of them, until the client shows that it has it.
    reply: Option<Reply>,
    /// Why the server hung up, if it did.
    refusal: Option<String>,
    /// Present until the connection has ended. Dropping it stops the connection's task.
    open: Option<oneshot::Sender<()>>,
}

impl Entry {
    fn size(&self) -> usize {
        self.reply.as_ref().map_or(0, Reply::size)
    }
}

impl Ledger {
    /// Numbers a new connection, and keeps `open` until that has ended.
    pub(super) fn enter(&mut self, open: oneshot::Sender<()>) -> u64 {
        self.last_number += 1;
        self.entries.insert(self.last_number, Entry { open: Some(open), ..Entry::default() });
        self.last_number
    }

    fn open_entry(&mut self, connection: u64) -> Option<&mut Entry> {
        self.entries.get_mut(&connection).filter(|entry| entry.open.is_some())
    }

    pub(super) fn note_change(&mut self, connection: u64, reply: Reply) {
        if let Some(entry) = self.open_entry(connection) {
            entry.changes += 1;
            entry.reply = Some(reply);
        }
    }

    /// The client has gone on to another request, so it has the last reply.
    pub(super) fn drop_reply(&mut self, connection: u64) {
        if let Some(entry) = self.open_entry(connection) {
            entry.reply = None;
        }
    }

    /// Ends a connection, unless it has ended already.
    pub(super) fn end(&mut self, connection: u64, refusal: Option<String>) {
        let Some(entry) = self.open_entry(connection) else { return };
        entry.open = None;
        entry.refusal = refusal;
        self.ended_bytes += entry.size();
        while (self.ended.len() >= ENDED_LIMIT || self.ended_bytes > ENDED_BYTES_LIMIT)
            && let Some(oldest) = self.ended.pop_front()
        {
            self.ended_bytes -= self.entries.remove(&oldest).map_or(0, |entry| entry.size());
        }
        self.ended.push_back(connection);
    }

    /// Ends the ticket's connection, so that a request that is still on its way there never runs,
    /// and tells what became of it. Asking again gives the same answer.
    pub(super) fn settle(&mut self, ticket: Ticket) -> Outcome {
        self.end(ticket.connection, None);
        let Some(entry) = self.entries.get(&ticket.connection) else { return Outcome::Forgotten };
        if entry.changes > ticket.changes_before {
            entry.reply.clone().map_or(Outcome::Forgotten, Outcome::Ran)
        } else {
            entry.refusal.clone().map_or(Outcome::NotRun, Outcome::Refused)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::Value;

    /// The ticket for the only change of a connection that has ended.
    fn change_and_end(ledger: &mut Ledger, reply: &Value) -> Ticket {
        let connection = ledger.enter(oneshot::channel().0);
        ledger.note_change(connection, Reply::Values(vec![reply.clone()]));
        ledger.end(connection, None);
        Ticket { connection, changes_before: 0 }
    }

    #[test]
    fn past_either_limit_the_oldest_is_forgotten_and_never_taken_for_not_run() {
        for (size, kept) in [(0, ENDED_LIMIT), (8 << 20, 8), (65 << 20, 1)] {
            let mut ledger = Ledger::default();
            let reply = Value::new(vec![0; size]);
            let tickets: Vec<_> = (0..=kept).map(|_| change_and_end(&mut ledger, &reply)).collect();
            assert_eq!(ledger.entries.len(), kept);
            assert!(matches!(ledger.settle(tickets[0]), Outcome::Forgotten));
            assert!(matches!(ledger.settle(tickets[1]), Outcome::Ran(_)));
        }
    }
}
