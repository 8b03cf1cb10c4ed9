//! The board's protocol: all seats take the same steps, and none gets two steps ahead.
//!
//! Each seat has two slots and uses them in turn. For step `n` a seat fills slot `n % 2`, raises
//! that slot's flag, waits for everyone's flag, and reads their slots. It writes that slot again
//! for step `n + 2`, after seeing everyone's flag for `n + 1`, which nobody raises while still
//! reading step `n`. So one flag per step both publishes data and frees the other slot.
//!
//! On a board of two, the seats also trade slots after every second step, so that each writes the
//! cache lines that it has last read. Between cores that share no cache, that is up to three times
//! as fast as taking the lines back from the reader.

use std::time::Duration;

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, futex_wait, futex_wake};

/// Words that go with each step and must be equal for all seats.
pub type Note = [u64; 3];

/// The first 32 bytes of a slot; a small payload shares its cache line. All zeros at first.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Flag {
    step: AtomicU32,
    note: [AtomicU64; 3],
}

/// The futex that all seats sleep on. The low bit is set while a seat sleeps, and the other bits
/// count the rings.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleepers, if any, so that they see what this thread wrote or saw before.
    #[inline]
    pub(crate) fn ring(&self) {
        // Pairs with the fence in `sleep`: either we see the sleeper's bit, or the sleeper sees
        // what we wrote or saw.
        fence(Ordering::SeqCst);
        let state = self.0.load(Ordering::Relaxed);
        if state & 1 != 0 {
            let rung = state.wrapping_add(1);
            // Released to the `fetch_or` in `sleep`. Whoever wins the exchange does the waking.
            if self.0.compare_exchange(state, rung, Ordering::Release, Ordering::Relaxed).is_ok() {
                futex_wake(&self.0);
            }
        }
    }

    /// Sleeps until the next ring, unless `ready`.
    pub(crate) fn sleep(&self, timeout: Duration, ready: impl FnOnce() -> bool) {
        let state = self.0.fetch_or(1, Ordering::Acquire) | 1;
        fence(Ordering::SeqCst);
        if !ready() {
            futex_wait(&self.0, state, timeout);
        }
    }
}

/// Identifies a slot: the seat that owns it at first, and which of that seat's two slots it is.
pub(crate) type SlotId = (usize, usize);

/// Access to a board's flags and bell, which lie in a segment or in a loom model.
pub(crate) trait Flags {
    fn flag(&self, slot: SlotId) -> &Flag;
    fn bell(&self) -> &Bell;
}

/// How far a step has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// Everyone has published, with equal notes.
    Complete,
    /// This seat has not published yet.
    Awaiting(usize),
    /// This seat published a note that differs from ours.
    Differs(usize, Note),
}

/// One seat's progress through the protocol.
#[derive(Debug)]
pub(crate) struct Lockstep {
    seats: usize,
    seat: usize,
    step: u32,
    note: Note,
    /// The seats below this number are known to have published the current step.
    seen: usize,
}

impl Lockstep {
    pub(crate) fn new(seat: usize, seats: usize) -> Self {
        Self { seats, seat, step: 0, note: Note::default(), seen: seats }
    }

    /// The slot in which a seat publishes a step.
    #[inline]
    fn slot_id(&self, seat: usize, step: u32) -> SlotId {
        let is_traded = self.seats == 2 && step & 2 != 0;
        (seat ^ usize::from(is_traded), step as usize % 2)
    }

    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        self.seen == self.seats
    }

    /// The slot that we fill next. The last step must be complete.
    #[inline]
    pub(crate) fn outbox(&self) -> SlotId {
        assert!(self.is_complete());
        self.slot_id(self.seat, self.step.wrapping_add(1))
    }

    /// The slot in which a seat publishes the current step, or has published the last.
    #[inline]
    pub(crate) fn inbox(&self, seat: usize) -> SlotId {
        self.slot_id(seat, self.step)
    }

    /// Begins the next step. The previous one must be complete.
    #[inline]
    pub(crate) fn publish(&mut self, flags: &impl Flags, note: Note) {
        let flag = flags.flag(self.outbox());
        self.step = self.step.wrapping_add(1);
        self.note = note;
        self.seen = 0;
        for (word, value) in flag.note.iter().zip(note) {
            word.store(value, Ordering::Relaxed);
        }
        // Released to the load in `has_published`, with the note and the slot's bytes.
        flag.step.store(self.step, Ordering::Release);
    }

    #[inline]
    pub(crate) fn has_published(&self, flags: &impl Flags, seat: usize) -> bool {
        flags.flag(self.inbox(seat)).step.load(Ordering::Acquire) == self.step
    }

    #[inline]
    pub(crate) fn poll(&mut self, flags: &impl Flags) -> Arrival {
        while self.seen < self.seats {
            // Skip our own flag, since the other seats are reading its cache line.
            if self.seen != self.seat {
                if !self.has_published(flags, self.seen) {
                    return Arrival::Awaiting(self.seen);
                }
                let flag = flags.flag(self.inbox(self.seen));
                let note = flag.note.each_ref().map(|word| word.load(Ordering::Relaxed));
                if note != self.note {
                    return Arrival::Differs(self.seen, note);
                }
            }
            self.seen += 1;
        }
        // Only a complete step is worth waking for, and the last to publish always gets here.
        flags.bell().ring();
        Arrival::Complete
    }
}
