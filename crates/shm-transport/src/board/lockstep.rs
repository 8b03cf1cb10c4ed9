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
//!
//! A seat may raise its flag as an offer, to say that its slot tells where its own memory is. The
//! others then use that memory until they raise a later flag. A seat that will not wait for that
//! sets the [`Alarm`].

use std::time::Duration;

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, futex_wait, futex_wake};

/// Words that go with each step and must be equal for all seats.
pub type Note = [u64; 3];

/// The first 32 bytes of a slot; a small payload shares its cache line. All zeros at first.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Flag {
    step: AtomicU32,
    is_offer: AtomicU32,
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

/// Tells those who use a seat's own memory that the seat has taken it back. It holds 1 more than that
/// seat's number, and is never cleared.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Alarm(AtomicU32);

impl Alarm {
    /// A seat calls this before it changes memory that the others may still be reading.
    pub(crate) fn set(&self, seat: usize) {
        self.0.store(seat as u32 + 1, Ordering::Relaxed);
        // Pairs with the fence in `check`: whoever reads a later change sees the alarm.
        fence(Ordering::SeqCst);
    }

    /// The seat that has set the alarm. If there is none, all that this thread has read of the
    /// others' memory was as they offered it.
    pub(crate) fn check(&self) -> Option<usize> {
        fence(Ordering::Acquire);
        (self.0.load(Ordering::Relaxed) as usize).checked_sub(1)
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
    /// 1 if the seats trade their slots, and else 0.
    trades: usize,
    step: u32,
    note: Note,
    /// The seats below this number are known to have published the current step.
    seen: usize,
    /// How many of the other seats among those have made an offer.
    offers: usize,
}

impl Lockstep {
    pub(crate) fn new(seat: usize, seats: usize) -> Self {
        let trades = usize::from(seats == 2);
        Self { seats, seat, trades, step: 0, note: Note::default(), seen: seats, offers: 0 }
    }

    /// The slot in which a seat publishes a step.
    #[inline]
    fn slot_id(&self, seat: usize, step: u32) -> SlotId {
        (seat ^ (step as usize >> 1 & self.trades), step as usize % 2)
    }

    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        self.seen == self.seats
    }

    /// How many of the other seats made an offer in the last step.
    #[inline]
    pub(crate) fn offers(&self) -> usize {
        self.offers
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
    pub(crate) fn publish(&mut self, flags: &impl Flags, note: Note, is_offer: bool) {
        let flag = flags.flag(self.outbox());
        self.step = self.step.wrapping_add(1);
        self.note = note;
        self.seen = 0;
        self.offers = 0;
        flag.is_offer.store(is_offer.into(), Ordering::Relaxed);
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

    #[inline(always)]
    pub(crate) fn poll(&mut self, flags: &impl Flags) -> Arrival {
        // Skip our own flag, since the other seats are reading its cache line.
        let own = self.seat;
        for seat in (self.seen..self.seats).filter(|&seat| seat != own) {
            self.seen = seat;
            let flag = flags.flag(self.inbox(seat));
            if flag.step.load(Ordering::Acquire) != self.step {
                return Arrival::Awaiting(seat);
            }
            let [a, b, c] = flag.note.each_ref().map(|word| word.load(Ordering::Relaxed));
            // Comparing arrays would go through memory, and so wait for our flag's store to land.
            if (a ^ self.note[0]) | (b ^ self.note[1]) | (c ^ self.note[2]) != 0 {
                return Arrival::Differs(seat, [a, b, c]);
            }
            self.offers += usize::from(flag.is_offer.load(Ordering::Relaxed) != 0);
        }
        self.seen = self.seats;
        // Only a complete step is worth waking for, and the last to publish always gets here.
        flags.bell().ring();
        Arrival::Complete
    }
}
