//! The ring and flag protocols under loom, which tries every interleaving and weak-memory outcome.
//!
//! The protocol files are compiled here as they are, over loom's primitives. The bytes they guard
//! are loom cells, so an unordered access fails the model, and a lost wake-up deadlocks it.

#![cfg(feature = "shm")]
#![allow(unsafe_code, unreachable_pub)]

#[path = "../src/ring/cursor.rs"]
mod cursor;
#[path = "../src/board/lockstep.rs"]
mod lockstep;

use std::sync::Arc;
use std::time::Duration;

use cursor::{Cursor, SharedCursor};
use lockstep::{Alarm, Arrival, Bell, Flag, Flags, Lockstep, SlotId};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, Ordering};
use loom::sync::{Condvar, Mutex};
use loom::thread;

mod sync {
    use std::time::Duration;

    pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, Mutex};

    loom::lazy_static! {
        static ref KERNEL: (Mutex<()>, Condvar) = Default::default();
    }

    /// Never times out, so that the model cannot paper over a missing wake-up.
    pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, _: Duration) {
        let guard = KERNEL.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(KERNEL.1.wait(guard).unwrap());
        }
    }

    pub(crate) fn futex_wake(_: &AtomicU32) {
        let _guard = KERNEL.0.lock().unwrap();
        KERNEL.1.notify_all();
    }
}

#[derive(Default)]
struct Cell(UnsafeCell<usize>);

// SAFETY: loom checks every access for races, and runs one thread at a time.
unsafe impl Sync for Cell {}

impl Cell {
    fn get(&self) -> usize {
        // SAFETY: the pointer is valid inside `with`, and loom fails the model if a write races.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, to: usize) {
        // SAFETY: the pointer is valid inside `with_mut`, and loom fails the model on any race.
        self.0.with_mut(|value| unsafe { *value = to });
    }
}

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(body);
}

/// Stands for the socket: a wake-up stays pending until it is consumed.
#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

#[derive(Default)]
struct Ring {
    cursors: [SharedCursor; 2],
    doorbells: [Doorbell; 2],
    bytes: [Cell; 2],
}

impl Ring {
    /// Moves five bytes one at a time, and sleeps whenever it cannot.
    fn run(&self, side: usize, mut cursor: Cursor, access: impl Fn(&Cell, usize)) {
        let (ours, theirs) = (&self.cursors[side], &self.cursors[1 - side]);
        for value in 1..=5 {
            while cursor.available(theirs, 1).unwrap() == 0 {
                if cursor.arm_wakeup(ours, theirs) {
                    let Doorbell(pending, rung) = &self.doorbells[side];
                    let mut pending = pending.lock().unwrap();
                    while !std::mem::take(&mut *pending) {
                        pending = rung.wait(pending).unwrap();
                    }
                }
                cursor.disarm_wakeup(ours);
            }
            access(&self.bytes[cursor.offset()], value);
            cursor.advance(1);
            if cursor.publish(ours, theirs) {
                let Doorbell(pending, rung) = &self.doorbells[1 - side];
                *pending.lock().unwrap() = true;
                rung.notify_one();
            }
        }
    }
}

#[test]
fn ring_delivers_in_order_and_loses_no_wake_up() {
    model(2, || {
        let ring = Arc::new(Ring::default());
        let writer = thread::spawn({
            let ring = ring.clone();
            move || ring.run(0, Cursor::writer(2), Cell::set)
        });
        ring.run(1, Cursor::reader(2), |cell, value| assert_eq!(cell.get(), value));
        writer.join().unwrap();
    });
}

#[test]
fn an_echo_is_never_torn_or_of_another_write() {
    static WAS_RECALLED: std::sync::Once = std::sync::Once::new();
    model(3, || {
        let cursors = Arc::new(<[SharedCursor; 2]>::default());
        let writer = thread::spawn({
            let cursors = cursors.clone();
            move || {
                let mut cursor = Cursor::writer(4);
                for value in 1..=2 {
                    cursor.available(&cursors[1], 1).unwrap();
                    cursor.advance(1);
                    cursor.echo(&cursors[0], 1, [value; 6]);
                    cursor.publish(&cursors[0], &cursors[1]);
                }
            }
        });
        let mut cursor = Cursor::reader(4);
        if cursor.available(&cursors[0], 1) == Ok(1) {
            cursor.advance(1);
            if let Some(words) = cursor.recall(&cursors[0], 1) {
                assert_eq!(words, [1; 6]);
                WAS_RECALLED.call_once(|| {});
            }
        }
        writer.join().unwrap();
    });
    assert!(WAS_RECALLED.is_completed());
}

#[derive(Default)]
struct Board {
    slots: [[(Flag, Cell); 2]; 3],
    bell: Bell,
}

impl Flags for Board {
    fn flag(&self, (seat, slot): SlotId) -> &Flag {
        &self.slots[seat][slot].0
    }

    fn bell(&self) -> &Bell {
        &self.bell
    }
}

impl Board {
    fn run(&self, seat: usize, seats: usize, steps: usize) {
        let mut lockstep = Lockstep::new(seat, seats);
        for step in 1..=steps {
            let (owner, slot) = lockstep.outbox();
            self.slots[owner][slot].1.set(10 * step + seat);
            lockstep.publish(self, [step as u64; 3], seat == 0 && step == 1);
            loop {
                match lockstep.poll(self) {
                    Arrival::Complete => break,
                    Arrival::Awaiting(late) => {
                        self.bell.sleep(Duration::MAX, || lockstep.has_published(self, late))
                    }
                    Arrival::Differs(other, note) => {
                        panic!("seat {other} shows {note:?} in step {step}")
                    }
                }
            }
            assert_eq!(lockstep.offers(), usize::from(seat != 0 && step == 1));
            for other in 0..seats {
                let (owner, slot) = lockstep.inbox(other);
                assert_eq!(self.slots[owner][slot].1.get(), 10 * step + other);
            }
        }
    }
}

fn lockstep_model(preemptions: usize, seats: usize, steps: usize) {
    model(preemptions, move || {
        let board = Arc::new(Board::default());
        let start = |seat| {
            let board = board.clone();
            thread::spawn(move || board.run(seat, seats, steps))
        };
        let others: Vec<_> = (1..seats).map(start).collect();
        board.run(0, seats, steps);
        for other in others {
            other.join().unwrap();
        }
    });
}

#[test]
fn two_seats_reuse_their_slots_safely() {
    lockstep_model(2, 2, 4);
}

#[test]
fn three_seats_lose_no_wake_up() {
    lockstep_model(2, 3, 1);
}

/// Two seats that have lent each other a word. The words are atomics only because a seat that has
/// given up may race with a late reader.
#[derive(Default)]
struct Lending {
    board: Board,
    alarm: Alarm,
    inputs: [AtomicU32; 2],
}

impl Lending {
    /// Takes a step, and gives up at once if the other seat is not there.
    fn try_step(&self, lockstep: &mut Lockstep, is_offer: bool) -> Option<()> {
        lockstep.publish(&self.board, [0; 3], is_offer);
        (lockstep.poll(&self.board) == Arrival::Complete).then_some(())
    }

    /// A call that reads the other seat's word. Whatever its outcome, its caller then reuses its own.
    fn call(&self, seat: usize) -> Option<u32> {
        self.inputs[seat].store(1, Ordering::Relaxed);
        let mut lockstep = Lockstep::new(seat, 2);
        let mut attempt = || {
            self.try_step(&mut lockstep, true).or_else(|| self.poll_again(&mut lockstep))?;
            let read = self.inputs[1 - seat].load(Ordering::Relaxed);
            self.alarm.check().is_none().then_some(())?;
            self.try_step(&mut lockstep, false).or_else(|| self.poll_again(&mut lockstep))?;
            Some(read)
        };
        let outcome = attempt();
        if outcome.is_none() {
            self.alarm.set(seat);
        }
        self.inputs[seat].store(2, Ordering::Relaxed);
        outcome
    }

    fn poll_again(&self, lockstep: &mut Lockstep) -> Option<()> {
        thread::yield_now();
        (lockstep.poll(&self.board) == Arrival::Complete).then_some(())
    }
}

#[test]
fn no_call_succeeds_on_a_loan_that_was_taken_back() {
    static OUTCOMES: std::sync::Mutex<[bool; 3]> = std::sync::Mutex::new([false; 3]);
    model(4, || {
        let lending = Arc::new(Lending::default());
        let other = thread::spawn({
            let lending = lending.clone();
            move || lending.call(1)
        });
        let reads: Vec<u32> =
            [lending.call(0), other.join().unwrap()].into_iter().flatten().collect();
        assert!(reads.iter().all(|&read| read == 1));
        OUTCOMES.lock().unwrap()[reads.len()] = true;
    });
    // The model has seen both calls fail, one, and neither.
    assert_eq!(*OUTCOMES.lock().unwrap(), [true; 3]);
}
