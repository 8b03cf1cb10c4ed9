//! One segment on which a fixed set of processes exchange data in steps.

#![allow(unsafe_code)]

mod lockstep;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{io, ptr, slice};

use self::lockstep::{Alarm, Bell, Flag, Flags, Lockstep, SlotId};
pub use self::lockstep::{Arrival, Note};
use crate::lifeline::Lifeline;
use crate::prefetch;
use crate::segment::Segment;

const LINE: usize = 128;
/// Where in a seat's line its lifeline lies, after the word that says it has left.
const LIFELINE: usize = 64;
/// Where in the first line the alarm lies, after the bell.
const ALARM: usize = 64;

/// A line for the bell and the alarm, a line for each seat, then two slots for each seat.
#[derive(Clone, Debug)]
struct Layout {
    segment: Arc<Segment>,
    seats: usize,
    capacity: usize,
    /// The address of the segment, which has room for all of this layout.
    start: usize,
}

impl Layout {
    fn new(segment: Segment, seats: usize, capacity: usize) -> Self {
        assert!(capacity.is_multiple_of(LINE));
        let start = segment.at(0, Board::segment_len(seats, capacity)).expose_provenance();
        Self { segment: Arc::new(segment), seats, capacity, start }
    }

    /// The odd line in each slot's stride spreads the flags over the cache's sets.
    #[inline]
    fn slot_at(seats: usize, capacity: usize, seat: usize, slot: usize) -> usize {
        (1 + seats) * LINE + (2 * seat + slot) * (capacity + LINE)
    }

    #[inline]
    fn slot(&self, (seat, slot): SlotId) -> usize {
        assert!(seat < self.seats);
        Self::slot_at(self.seats, self.capacity, seat, slot % 2)
    }

    /// The start of a slot's `capacity` bytes.
    #[inline]
    fn bytes(&self, slot_id: SlotId) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + self.slot(slot_id) + size_of::<Flag>())
    }

    fn line(&self, seat: usize) -> usize {
        assert!(seat < self.seats);
        (1 + seat) * LINE
    }

    fn alarm(&self) -> &Alarm {
        // SAFETY: the alarm is an atomic, and has these bytes to itself.
        unsafe { self.segment.shared(ALARM) }
    }

    fn left(&self, seat: usize) -> &AtomicU32 {
        // SAFETY: the start of a seat's line is this atomic and nothing else.
        unsafe { self.segment.shared(self.line(seat)) }
    }
}

impl Flags for Layout {
    #[inline]
    fn flag(&self, slot_id: SlotId) -> &Flag {
        // SAFETY: every slot lies in the segment and starts on a line. A flag is atomics, and the
        // slot's bytes start after it.
        unsafe { &*ptr::with_exposed_provenance(self.start + self.slot(slot_id)) }
    }

    #[inline]
    fn bell(&self) -> &Bell {
        // SAFETY: the bell is an atomic, at the start of the first line.
        unsafe { &*ptr::with_exposed_provenance(self.start) }
    }
}

/// One process's seat at the board. In each step every process fills its outbox and publishes, and once all
/// have, each can read all their inboxes.
///
/// The processes must follow the protocol for the bytes to hold still while they are borrowed. One that
/// does not can garble them, but cannot cause an access out of bounds.
#[derive(Debug)]
pub struct Board {
    layout: Layout,
    seat: usize,
    lockstep: Lockstep,
    /// How much of our slots has pages.
    reserved: usize,
}

impl Board {
    /// The length of the segment for slots of `capacity` bytes, a multiple of 128.
    pub fn segment_len(seats: usize, capacity: usize) -> usize {
        assert!(seats <= 1 << 20 && capacity <= 1 << 40);
        Layout::slot_at(seats, capacity, seats, 0)
    }

    /// Takes `seat` on a fresh segment.
    pub fn new(segment: Segment, seat: usize, seats: usize, capacity: usize) -> io::Result<Self> {
        let layout = Layout::new(segment, seats, capacity);
        layout.segment.reserve(0..(1 + seats) * LINE)?;
        let mut board = Self { layout, seat, lockstep: Lockstep::new(seat, seats), reserved: 0 };
        board.reserve(LINE)?;
        Ok(board)
    }

    /// Our seat.
    #[inline]
    pub fn seat(&self) -> usize {
        self.seat
    }

    /// The number of seats.
    #[inline]
    pub fn seats(&self) -> usize {
        self.layout.seats
    }

    /// The bytes in an outbox.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.layout.capacity
    }

    /// Allocates the first `len` bytes of our slots. Their owner touches them first, so they lie
    /// on its memory node, and a board that only sees small messages stays small.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> io::Result<()> {
        if len > self.reserved && self.reserved < self.capacity() { self.grow(len) } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self, len: usize) -> io::Result<()> {
        let len = len.next_power_of_two().min(self.capacity());
        // A pair trades its slots.
        let owners = if self.seats() == 2 { 0..2 } else { self.seat..self.seat + 1 };
        for slot_id in owners.flat_map(|owner| [(owner, 0), (owner, 1)]) {
            let start = self.layout.slot(slot_id);
            self.layout.segment.reserve(start..start + size_of::<Flag>() + len)?;
        }
        self.reserved = len;
        Ok(())
    }

    /// Our outbox for the next step, and the board itself for the [inboxes](Self::inbox) of the last.
    ///
    /// # Panics
    ///
    /// If the last step is not complete.
    #[inline]
    pub fn boxes(&mut self) -> (&mut [u8], &Self) {
        let next = self.lockstep.outbox();
        let len = self.capacity();
        // SAFETY: everyone has published the last step, so nobody still reads this slot, and
        // nobody will before our next `publish`.
        let outbox = unsafe { slice::from_raw_parts_mut(self.layout.bytes(next), len) };
        (outbox, self)
    }

    /// What a seat published in the last step: all of its slot, which it may have filled only in part.
    ///
    /// # Panics
    ///
    /// If the last step is not complete.
    #[inline]
    pub fn inbox(&self, seat: usize) -> &[u8] {
        assert!(self.lockstep.is_complete());
        let len = self.capacity();
        // SAFETY: this slot is rewritten only after our next `publish`, which needs `&mut self`.
        // Our outbox is the other slot.
        unsafe { slice::from_raw_parts(self.layout.bytes(self.lockstep.inbox(seat)), len) }
    }

    /// Publishes the outbox. Then [`poll`](Self::poll) until the step is complete.
    #[inline]
    pub fn publish(&mut self, note: Note, is_offer: bool) {
        self.lockstep.publish(&self.layout, note, is_offer);
    }

    /// How many of the other seats published the last step as an offer of their own memory.
    #[inline]
    pub fn offers(&self) -> usize {
        self.lockstep.offers()
    }

    /// The seat that has [taken its memory back](Ringer::set_alarm). If there is none, all that this
    /// thread has read of the others' memory was as they offered it.
    pub fn check_alarm(&self) -> Option<usize> {
        self.layout.alarm().check()
    }

    /// Looks at how far the current step has come.
    #[inline(always)]
    pub fn poll(&mut self) -> Arrival {
        let arrival = self.lockstep.poll(&self.layout);
        if matches!(arrival, Arrival::Complete) && self.seats() > 2 {
            // The others still have our next flag's line in their caches. Taking it back now, while
            // the caller does other things, leaves one transfer on the next step's path, not two.
            // A pair gets the same from trading its slots.
            prefetch::for_writing(self.layout.flag(self.lockstep.outbox()));
        }
        arrival
    }

    /// Whether the process at `seat` has published the current step.
    pub fn has_published(&self, seat: usize) -> bool {
        self.lockstep.has_published(&self.layout, seat)
    }

    /// Whether the process at `seat` has left without publishing the current step.
    pub fn has_deserted(&self, seat: usize) -> bool {
        // Acquires the store in `drop`, and so sees the member's last flag.
        self.layout.left(seat).load(Ordering::Acquire) != 0 && !self.has_published(seat)
    }

    /// Sleeps until the step completes, the bell rings or `timeout` passes; not at all if `seat`
    /// has published or left, or `interrupted` holds. Whoever makes that hold must then ring.
    pub fn sleep(&self, seat: usize, timeout: Duration, interrupted: impl FnOnce() -> bool) {
        self.layout.bell().sleep(timeout, || {
            self.has_published(seat) || self.has_deserted(seat) || interrupted()
        });
    }

    /// A handle for interrupting [`sleep`](Self::sleep).
    pub fn ringer(&self) -> Ringer {
        Ringer(self.layout.clone())
    }

    /// The lifeline that the process at `seat` may hold, and the others watch.
    pub fn lifeline(&self, seat: usize) -> Lifeline {
        Lifeline::new(self.layout.segment.clone(), self.layout.line(seat) + LIFELINE)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // Released to the load in `has_deserted`.
        self.layout.left(self.seat).store(1, Ordering::Release);
        self.layout.bell().ring();
    }
}

/// Signals to all at a board, without borrowing a seat.
#[derive(Debug)]
pub struct Ringer(Layout);

impl Ringer {
    /// Wakes every process that sleeps.
    pub fn ring(&self) {
        self.0.bell().ring();
    }

    /// Says, for good, that the memory which `seat` has offered may change from now on.
    pub fn set_alarm(&self, seat: usize) {
        self.0.alarm().set(seat);
    }
}
