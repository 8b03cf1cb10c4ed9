//! Whose frame goes next on a link.
//!
//! Sends take turns, a chunk at a time, so a long message holds up no other. The exception is the
//! messages behind it with the same key: their receives come after its own, so sending them sooner
//! would only make the peer hold them.

use std::collections::{BTreeMap, VecDeque};

use crate::messaging::frame::MatchKey;
use crate::messaging::ledger::Ledger;
use crate::messaging::request::{Request, Stage};

/// A send's place in a queue. It stays there when the send is withdrawn, and is skipped.
#[derive(Clone, Copy, Debug)]
struct Turn {
    request: usize,
    /// Tells the request from a later one that has its index.
    time: u64,
}

impl Turn {
    fn send(self, ledger: &Ledger) -> Option<&Request> {
        ledger.requests.get(self.request).filter(|request| {
            request.time == self.time
                && request.stage != Stage::Idle
                && !ledger.has_faulted(request.transfer.key.group)
        })
    }
}

/// The sends of one key, while a long one is under way.
#[derive(Debug)]
struct Line {
    /// The time of the send that may take turns.
    head: u64,
    behind: VecDeque<Turn>,
}

#[derive(Debug, Default)]
pub(super) struct Turns {
    queue: VecDeque<Turn>,
    lines: BTreeMap<MatchKey, Line>,
}

impl Turns {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn push(&mut self, request: usize, ledger: &Ledger) {
        self.queue.push_back(Turn { request, time: ledger.requests[request].time });
    }

    /// Queues a send that has more chunks to go.
    pub(super) fn push_again(&mut self, request: usize, ledger: &Ledger) {
        let Request { transfer, time, .. } = &ledger.requests[request];
        self.lines.entry(transfer.key).or_insert(Line { head: *time, behind: VecDeque::new() });
        self.push(request, ledger);
    }

    pub(super) fn peek<'a>(&self, ledger: &'a Ledger) -> Option<&'a Request> {
        self.queue.front()?.send(ledger)
    }

    /// The send whose turn it is. It must be pushed again, or [released](Self::release).
    pub(super) fn pop(&mut self, ledger: &Ledger) -> Option<usize> {
        loop {
            let turn = self.queue.pop_front()?;
            let Some(send) = turn.send(ledger) else { continue };
            match self.lines.get_mut(&send.transfer.key) {
                Some(line) if line.head != turn.time => line.behind.push_back(turn),
                _ => return Some(turn.request),
            }
        }
    }

    /// Notes that a send has no more frames for now, and queues the one behind it.
    pub(super) fn release(&mut self, request: usize, ledger: &Ledger) {
        let Request { transfer, time, .. } = &ledger.requests[request];
        let Some(line) = self.lines.get_mut(&transfer.key).filter(|line| line.head == *time) else {
            return;
        };
        let mut behind = std::iter::from_fn(|| line.behind.pop_front());
        if let Some(next) = behind.find(|turn| turn.send(ledger).is_some()) {
            line.head = next.time;
            self.queue.push_back(next);
        } else {
            self.lines.remove(&transfer.key);
        }
    }
}
