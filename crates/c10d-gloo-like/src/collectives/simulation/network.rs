//! Ranks as threads, with a network and a board in memory that count what passes.
//!
//! A send completes only once it is received, so an algorithm that counts on buffering hangs.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;
use std::{mem, thread};

use c10d_core::call::Payload;
use c10d_core::failure::Fault;

use crate::collectives::cells::{publish_words, word};
use crate::collectives::{
    Board, Hosts, Inboxes, Lent, Loan, Loans, Network, Outcome, Transfers, WorkOnLoans,
};

/// Small, so that short buffers have both whole pages and ragged ends.
const PAGE: usize = 32;

struct Message {
    from: usize,
    tag: u32,
    bytes: Vec<u8>,
    /// The number of steps that led up to the send.
    steps: usize,
}

enum Event {
    Message(Message),
    /// A peer has received one of this rank's messages with this tag.
    Received(u32),
}

/// The transfers of one tag that are not complete.
#[derive(Default)]
struct Step {
    unreceived: usize,
    /// Not really `'static`: see [`Network::post`].
    recvs: Vec<(usize, &'static mut [u8])>,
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
    /// The most bytes of its outbox that a step has used.
    pub(super) outbox: usize,
}

pub(super) struct Simulated<'a> {
    rank: usize,
    peers: &'a [Sender<Event>],
    inbox: Receiver<Event>,
    early: RefCell<Vec<Message>>,
    open: RefCell<BTreeMap<u32, Step>>,
    /// The number of steps that each tag has behind it. A new one starts at the rank's.
    steps: RefCell<BTreeMap<u32, usize>>,
    measured: Cell<Measured>,
}

struct Seated<'a> {
    network: &'a Simulated<'a>,
    seat: usize,
    board: &'a (Barrier, Mutex<Slots>),
    outbox: Vec<u8>,
    last_step: Slots,
}

impl Simulated<'_> {
    fn count(&self, more: Measured) {
        let Measured { steps, sent, received, outbox } = self.measured.get();
        self.measured.set(Measured {
            steps: steps.max(more.steps),
            sent: sent + more.sent,
            received: received + more.received,
            outbox: outbox.max(more.outbox),
        });
    }

    /// Puts a message into its receive's buffer, if that has been posted.
    fn deliver(&self, message: &Message) -> Option<()> {
        let mut open = self.open.borrow_mut();
        let recvs = &mut open.get_mut(&message.tag)?.recvs;
        let (_, buffer) = recvs.remove(recvs.iter().position(|recv| recv.0 == message.from)?);
        buffer.copy_from_slice(&message.bytes);
        self.steps.borrow_mut().entry(message.tag).and_modify(|it| *it = message.steps.max(*it));
        self.count(Measured { received: buffer.len(), ..Measured::default() });
        self.peers[message.from].send(Event::Received(message.tag)).unwrap();
        Some(())
    }
}

impl Network for Simulated<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.peers.len()
    }

    unsafe fn post(&self, tag: u32, transfers: Transfers<'_, '_>) -> Outcome {
        let steps = *self.steps.borrow_mut().entry(tag).or_insert(self.measured.get().steps);
        let mut step = Step::default();
        for (peer, payload) in transfers {
            match payload {
                Payload::Send(bytes) => {
                    step.unreceived += 1;
                    self.count(Measured { sent: bytes.len(), ..Measured::default() });
                    let message = Message { from: self.rank, tag, bytes: bytes.to_vec(), steps };
                    self.peers[peer].send(Event::Message(message)).unwrap();
                }
                Payload::Recv(buffer) | Payload::RecvUpTo(buffer) => {
                    // SAFETY: the caller keeps the buffer borrowed for as long as the step is open.
                    let buffer = unsafe { mem::transmute::<&mut [u8], &'static mut [u8]>(buffer) };
                    step.recvs.push((peer, buffer));
                }
            }
        }
        if step.unreceived > 0 || !step.recvs.is_empty() {
            assert!(self.open.borrow_mut().insert(tag, step).is_none(), "two steps in one lane");
        }
        self.early.borrow_mut().retain(|message| self.deliver(message).is_none());
        Ok(())
    }

    fn is_complete(&self, tag: u32) -> bool {
        !self.open.borrow().contains_key(&tag)
    }

    fn withdraw(&self, tag: u32) {
        self.open.borrow_mut().remove(&tag);
    }

    fn progress(&self) {}

    fn wait(&self) -> Outcome {
        loop {
            let is_done = |_: &u32, step: &mut Step| step.unreceived == 0 && step.recvs.is_empty();
            if let Some((tag, _)) = self.open.borrow_mut().extract_if(.., is_done).next() {
                let steps =
                    *self.steps.borrow_mut().entry(tag).and_modify(|it| *it += 1).or_default();
                self.count(Measured { steps, ..Measured::default() });
                return Ok(());
            }
            match self.inbox.recv_timeout(Duration::from_secs(60)).expect("deadlock") {
                Event::Received(tag) => {
                    self.open.borrow_mut().get_mut(&tag).unwrap().unreceived -= 1
                }
                Event::Message(message) if self.deliver(&message).is_some() => {}
                Event::Message(message) => self.early.borrow_mut().push(message),
            }
        }
    }
}

impl Inboxes for Slots {
    fn of(&self, seat: usize) -> &[u8] {
        &self[seat].bytes
    }
}

impl Board for Seated<'_> {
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
        self.network.count(Measured { outbox: len, ..Measured::default() });
        Ok(&mut self.outbox[..len])
    }

    fn step(&mut self) -> Outcome {
        let (barrier, slots) = self.board;
        // Nothing may rely on what an outbox held before.
        let garbage = vec![0xee; self.outbox.len()];
        let bytes = Arc::new(mem::replace(&mut self.outbox, garbage));
        slots.lock().unwrap()[self.seat] = Slot { bytes, steps: self.network.measured.get().steps };
        barrier.wait();
        self.last_step = slots.lock().unwrap().clone();
        barrier.wait();
        let steps = self.last_step.iter().map(|slot| slot.steps + 1).max().unwrap();
        self.network.count(Measured { steps, ..Measured::default() });
        Ok(())
    }

    fn boxes(&mut self) -> (&mut [u8], &dyn Inboxes) {
        (&mut self.outbox, &self.last_step)
    }

    fn inbox(&self, seat: usize) -> &[u8] {
        self.last_step.of(seat)
    }

    /// The ranks are threads, so all their memory can be lent.
    fn lend(&mut self, loan: &Loan<'_>, work: &mut WorkOnLoans<'_>) -> Result<bool, Fault> {
        let Loan { input, output, .. } = loan;
        publish_words(self, [input.start, input.end, output.start, output.end].into_iter())?;
        let lent_by = |seat| {
            let [input, output] = [0, 2].map(|at| word(self, seat, at)..word(self, seat, at + 1));
            let first = output.start.next_multiple_of(PAGE).min(output.end);
            let end = (output.end / PAGE * PAGE).max(first);
            Lent { writable: first - output.start..end - output.start, input, output }
        };
        let lent: Vec<Lent> = (0..self.seats()).map(lent_by).collect();
        // SAFETY: each rank keeps its loan until all have taken the step below.
        let mut loans = unsafe { Loans::new(&lent, self.seat) };
        work(self, &mut loans)?;
        self.step().map(|()| true)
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
    body: impl Fn(&Simulated<'_>, Option<&mut dyn Board>) + Sync,
) -> Measured {
    let hosts = Hosts::new(leaders);
    let (peers, inboxes): (Vec<_>, Vec<_>) = leaders.iter().map(|_| channel()).unzip();
    let empty = |rank: usize| vec![Slot::default(); hosts.neighbours(rank).len()];
    let boards: Vec<_> = (0..leaders.len())
        .map(|rank| (Barrier::new(empty(rank).len()), Mutex::new(empty(rank))))
        .collect();
    thread::scope(|scope| {
        let start = |(rank, inbox)| {
            let (seat, last_step) = (hosts.seat_of(rank), empty(rank));
            let (board, peers, body) = (&boards[leaders[rank]], &peers, &body);
            scope.spawn(move || {
                let network = &Simulated {
                    rank,
                    peers,
                    inbox,
                    early: RefCell::default(),
                    open: RefCell::default(),
                    steps: RefCell::default(),
                    measured: Cell::default(),
                };
                let outbox = vec![0; cell * last_step.len()];
                let mut seated = Seated { network, seat, board, outbox, last_step };
                body(network, (seated.seats() > 1).then_some(&mut seated));
                assert!(
                    network.early.borrow().is_empty(),
                    "rank {rank} was sent a message that it never received"
                );
                network.measured.get()
            })
        };
        let ranks: Vec<_> = inboxes.into_iter().enumerate().map(start).collect();
        let worst = |a: Measured, b: Measured| Measured {
            steps: a.steps.max(b.steps),
            sent: a.sent.max(b.sent),
            received: a.received.max(b.received),
            outbox: a.outbox.max(b.outbox),
        };
        ranks.into_iter().map(|rank| rank.join().unwrap()).fold(Measured::default(), worst)
    })
}
