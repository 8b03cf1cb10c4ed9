//! Ranks as threads, with a network and a board in memory that count what passes.
//!
//! A send completes only once it is received, so an algorithm that counts on buffering hangs.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use c10d_core::failure::Fault;

use crate::collectives::{Board, Hosts, Inboxes, Network, Outcome};

struct Message {
    from: usize,
    bytes: Vec<u8>,
    /// The number of steps that led up to the send.
    steps: usize,
}

enum Event {
    Message(Message),
    /// A peer has received one of this rank's messages.
    Received,
}

/// What a seat has published.
#[derive(Clone, Default)]
struct Slot {
    bytes: Arc<Vec<u8>>,
    /// The number of steps that led up to the publication.
    steps: usize,
}

type Slots = Vec<Slot>;

/// What the busiest rank had to do.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Measured {
    /// The longest chain of exchanges and board steps.
    pub(super) steps: usize,
    pub(super) sent: usize,
    pub(super) received: usize,
}

pub(super) struct Simulated<'a> {
    rank: usize,
    seat: usize,
    peers: &'a [Sender<Event>],
    inbox: Receiver<Event>,
    early: Vec<Message>,
    board: &'a (Barrier, Mutex<Slots>),
    outbox: Vec<u8>,
    last_step: Slots,
    measured: Measured,
}

impl Network for Simulated<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.peers.len()
    }

    fn exchange(&mut self, sends: &[(usize, &[u8])], recvs: &mut [(usize, &mut [u8])]) -> Outcome {
        for &(to, bytes) in sends {
            self.measured.sent += bytes.len();
            let message =
                Message { from: self.rank, bytes: bytes.to_vec(), steps: self.measured.steps };
            self.peers[to].send(Event::Message(message)).unwrap();
        }
        let mut unreceived = sends.len();
        let mut open: Vec<_> = recvs.iter_mut().collect();
        let mut backlog = std::mem::take(&mut self.early).into_iter();
        while unreceived > 0 || !open.is_empty() || backlog.len() > 0 {
            let event = match backlog.next() {
                Some(message) => Event::Message(message),
                None => self.inbox.recv_timeout(Duration::from_secs(60)).expect("deadlock"),
            };
            let Event::Message(message) = event else {
                unreceived -= 1;
                continue;
            };
            let Some(index) = open.iter().position(|(peer, _)| *peer == message.from) else {
                self.early.push(message);
                continue;
            };
            let (_, buffer) = open.remove(index);
            buffer.copy_from_slice(&message.bytes);
            self.measured.steps = self.measured.steps.max(message.steps);
            self.measured.received += message.bytes.len();
            self.peers[message.from].send(Event::Received).unwrap();
        }
        self.measured.steps += 1;
        Ok(())
    }

    fn board(&mut self) -> Option<&mut dyn Board> {
        if self.seats() > 1 { Some(self) } else { None }
    }
}

impl Inboxes for Slots {
    fn of(&self, seat: usize) -> &[u8] {
        &self[seat].bytes
    }
}

impl Board for Simulated<'_> {
    fn seat(&self) -> usize {
        self.seat
    }

    fn seats(&self) -> usize {
        self.last_step.len()
    }

    fn capacity(&self) -> usize {
        self.outbox.len()
    }

    fn outbox(&mut self, len: usize) -> Result<&mut [u8], Fault> {
        Ok(&mut self.outbox[..len])
    }

    fn step(&mut self) -> Outcome {
        let (barrier, slots) = self.board;
        // Nothing may rely on what an outbox held before.
        let garbage = vec![0xee; self.outbox.len()];
        let bytes = Arc::new(std::mem::replace(&mut self.outbox, garbage));
        slots.lock().unwrap()[self.seat] = Slot { bytes, steps: self.measured.steps };
        barrier.wait();
        self.last_step = slots.lock().unwrap().clone();
        barrier.wait();
        self.measured.steps = self.last_step.iter().map(|slot| slot.steps + 1).max().unwrap();
        Ok(())
    }

    fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
        (&mut self.outbox, &self.last_step)
    }

    fn length_mismatch(&self, seat: usize, sent: usize, expected: usize) -> Fault {
        panic!("seat {seat} sent {sent} bytes instead of {expected}")
    }
}

/// Runs `body` on every rank. `leaders` is as for [`Hosts::new`], and each seat's share of an
/// outbox is `cell` bytes.
pub(super) fn simulate(
    leaders: &[usize],
    cell: usize,
    body: impl Fn(&mut Simulated<'_>) + Sync,
) -> Measured {
    let hosts = Hosts::new(leaders);
    let (peers, inboxes): (Vec<_>, Vec<_>) = leaders.iter().map(|_| channel()).unzip();
    let empty = |rank: usize| vec![Slot::default(); hosts.neighbours(rank).len()];
    let boards: Vec<_> = (0..leaders.len())
        .map(|rank| (Barrier::new(empty(rank).len()), Mutex::new(empty(rank))))
        .collect();
    thread::scope(|scope| {
        let start = |(rank, inbox)| {
            let seat = hosts.neighbours(rank).partition_point(|&other| other < rank);
            let last_step = empty(rank);
            let board = &boards[leaders[rank]];
            let outbox = vec![0; cell * last_step.len()];
            let mut network = Simulated {
                rank,
                seat,
                peers: &peers,
                inbox,
                early: Vec::new(),
                board,
                outbox,
                last_step,
                measured: Measured::default(),
            };
            let body = &body;
            scope.spawn(move || {
                body(&mut network);
                assert!(
                    network.early.is_empty(),
                    "rank {rank} was sent a message that it never received"
                );
                network.measured
            })
        };
        let ranks: Vec<_> = inboxes.into_iter().enumerate().map(start).collect();
        let worst = |a: Measured, b: Measured| Measured {
            steps: a.steps.max(b.steps),
            sent: a.sent.max(b.sent),
            received: a.received.max(b.received),
        };
        ranks.into_iter().map(|rank| rank.join().unwrap()).fold(Measured::default(), worst)
    })
}
