//! Ranks as threads, with a network and a board in memory that count what passes.
//!
//! A send completes only once it is received, so an algorithm that counts on buffering hangs.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use c10d_core::failure::Fault;

use crate::collectives::{Board, Hosts, Inboxes, Network, Outcome};

enum Event {
    /// From a rank, with the number of steps that led up to it.
    Message(usize, Vec<u8>, usize),
    Taken,
}

type Slots = Vec<(Arc<Vec<u8>>, usize)>;

/// What the busiest rank had to do.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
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
    early: Vec<(usize, Vec<u8>, usize)>,
    board: &'a (Barrier, Mutex<Slots>),
    outbox: Vec<u8>,
    last_step: Slots,
    tally: Tally,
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
            self.tally.sent += bytes.len();
            self.peers[to]
                .send(Event::Message(self.rank, bytes.to_vec(), self.tally.steps))
                .unwrap();
        }
        let (mut untaken, mut open): (_, Vec<_>) = (sends.len(), recvs.iter_mut().collect());
        let mut backlog = std::mem::take(&mut self.early).into_iter();
        while untaken > 0 || !open.is_empty() || backlog.len() > 0 {
            let waiting = || self.inbox.recv_timeout(Duration::from_secs(60)).expect("deadlock");
            match backlog
                .next()
                .map_or_else(waiting, |(from, bytes, steps)| Event::Message(from, bytes, steps))
            {
                Event::Taken => untaken -= 1,
                Event::Message(from, bytes, steps) => {
                    match open.iter().position(|(peer, _)| *peer == from) {
                        Some(index) => {
                            open.remove(index).1.copy_from_slice(&bytes);
                            self.tally = Tally {
                                steps: self.tally.steps.max(steps),
                                received: self.tally.received + bytes.len(),
                                ..self.tally
                            };
                            self.peers[from].send(Event::Taken).unwrap();
                        }
                        None => self.early.push((from, bytes, steps)),
                    }
                }
            }
        }
        self.tally.steps += 1;
        Ok(())
    }

    fn board(&mut self) -> Option<&mut dyn Board> {
        if self.seats() > 1 { Some(self) } else { None }
    }
}

impl Inboxes for Slots {
    fn of(&self, seat: usize) -> &[u8] {
        &self[seat].0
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
        slots.lock().unwrap()[self.seat] =
            (Arc::new(std::mem::replace(&mut self.outbox, garbage)), self.tally.steps);
        barrier.wait();
        self.last_step = slots.lock().unwrap().clone();
        barrier.wait();
        self.tally.steps = self.last_step.iter().map(|&(_, steps)| steps + 1).max().unwrap();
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
) -> Tally {
    let hosts = Hosts::new(leaders);
    let (peers, inboxes): (Vec<_>, Vec<_>) = leaders.iter().map(|_| channel()).unzip();
    let empty = |rank: usize| vec![(Arc::default(), 0); hosts.neighbours(rank).len()];
    let boards: Vec<_> = (0..leaders.len())
        .map(|rank| (Barrier::new(empty(rank).len()), Mutex::new(empty(rank))))
        .collect();
    thread::scope(|scope| {
        let start = |(rank, inbox)| {
            let (seat, last_step) =
                (hosts.neighbours(rank).partition_point(|&other| other < rank), empty(rank));
            let (board, outbox) = (&boards[leaders[rank]], vec![0; cell * last_step.len()]);
            let mut network = Simulated {
                rank,
                seat,
                peers: &peers,
                inbox,
                early: Vec::new(),
                board,
                outbox,
                last_step,
                tally: Tally::default(),
            };
            let body = &body;
            scope.spawn(move || {
                body(&mut network);
                assert!(
                    network.early.is_empty(),
                    "rank {rank} was sent a message that it never received"
                );
                network.tally
            })
        };
        let ranks: Vec<_> = inboxes.into_iter().enumerate().map(start).collect();
        let worst = |a: Tally, b: Tally| Tally {
            steps: a.steps.max(b.steps),
            sent: a.sent.max(b.sent),
            received: a.received.max(b.received),
        };
        ranks.into_iter().map(|rank| rank.join().unwrap()).fold(Tally::default(), worst)
    })
}
