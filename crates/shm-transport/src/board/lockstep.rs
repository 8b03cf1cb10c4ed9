//! The board's protocol: all members take the same steps, and none gets two steps ahead.
//!
//! Each member has two slots and uses them in turn. For step `n` it fills slot `n % 2`, raises
//! that slot's flag, waits for everyone's flag, and reads their slots. It writes that slot again
//! for step `n + 2`, after seeing everyone's flag for `n + 1`, which nobody raises while still
//! reading step `n`. So one flag per step both publishes data and frees the other slot.
//!
//! Two members also trade slots after every second step, so that each writes the lines that it has
//! last read. Between cores that share no cache, that is up to three times as fast as taking them
//! back from the reader.

use std::time::Duration;

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, futex_wait, futex_wake};

/// Words that go with each step and must be equal for all members.
pub type Note = [u64; 3];

/// The first 32 bytes of a slot; a small payload shares its cache line. All zeros at first.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Flag {
    step: AtomicU32,
    note: [AtomicU64; 3],
}

/// What all members sleep on. The low bit says that someone does; the rest counts the rings.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleepers, if any, so that they see what this thread wrote or saw before.
    #[inline]
    pub(crate) fn ring(&self) {
        // With the fence in `sleep`: either we see its bit, or it sees what we did.
        fence(Ordering::SeqCst);
        let state = self.0.load(Ordering::Relaxed);
        // Released to the `fetch_or` in `sleep`. Whoever wins the exchange does the waking.
        if state & 1 != 0
            && self
                .0
                .compare_exchange(
                    state,
                    state.wrapping_add(1),
                    Ordering::Release,
                    Ordering::Relaxed,
                )
                .is_ok()
        {
            futex_wake(&self.0);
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

/// A slot: whose it is at first, and which of the two.
pub(crate) type SlotId = (usize, usize);

/// Where the shared words are.
pub(crate) trait Flags {
    fn flag(&self, place: SlotId) -> &Flag;
    fn bell(&self) -> &Bell;
}

/// How far a step has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// Everyone has published, with equal notes.
    Complete,
    /// This member has not published yet.
    Awaiting(usize),
    /// This member published another note.
    Differs(usize, Note),
}

/// One member's place in the protocol.
#[derive(Debug)]
pub(crate) struct Lockstep {
    seats: usize,
    seat: usize,
    step: u32,
    note: Note,
    /// Members below this have been seen in the current step.
    seen: usize,
}

impl Lockstep {
    pub(crate) fn new(seat: usize, seats: usize) -> Self {
        Self { seats, seat, step: 0, note: Note::default(), seen: seats }
    }

    /// Where a member publishes in a step.
    #[inline]
    fn place(&self, seat: usize, step: u32) -> SlotId {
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
        self.place(self.seat, self.step.wrapping_add(1))
    }

    /// The slot in which a member publishes the current step, or has published the last.
    #[inline]
    pub(crate) fn inbox(&self, seat: usize) -> SlotId {
        self.place(seat, self.step)
    }

    /// Begins the next step. The previous one must be complete.
    #[inline]
    pub(crate) fn publish(&mut self, flags: &impl Flags, note: Note) {
        let flag = flags.flag(self.outbox());
        (self.step, self.note, self.seen) = (self.step.wrapping_add(1), note, 0);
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
            // Our own line is left alone: the others are reading it.
            if self.seen != self.seat {
                if !self.has_published(flags, self.seen) {
                    return Arrival::Awaiting(self.seen);
                }
                let note = flags
                    .flag(self.inbox(self.seen))
                    .note
                    .each_ref()
                    .map(|word| word.load(Ordering::Relaxed));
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
