//! The ring's protocol: who may touch which bytes, and when the other side must be woken.
//!
//! Reader and writer are alike. Each publishes how far it has come, and may go on until it is a
//! fixed lead ahead of the other: the capacity for the writer, nothing for the reader.

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};

/// Keeps a value off its neighbours' cache lines, also where lines are fetched in pairs.
#[derive(Debug, Default)]
#[repr(C, align(128))]
struct Padded<T>(T);

/// The part of one side's state that the other side can see. All zeros at first.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct SharedCursor {
    position: Padded<AtomicU64>,
    asleep: Padded<AtomicU32>,
}

/// The other side's position is impossible: it would make more than the capacity available.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Corrupt;

/// One side's private state, out of the peer's reach.
#[derive(Debug)]
pub(crate) struct Cursor {
    position: u64,
    /// Bytes known to be available, which saves reading the other side's cache line.
    known: usize,
    /// How far this side may run ahead of the other side's position.
    lead: usize,
    capacity: usize,
}

impl Cursor {
    pub(crate) fn writer(capacity: usize) -> Self {
        Self { lead: capacity, ..Self::reader(capacity) }
    }

    pub(crate) fn reader(capacity: usize) -> Self {
        assert!(capacity.is_power_of_two());
        Self { position: 0, known: 0, lead: 0, capacity }
    }

    /// Where in the ring the next byte is.
    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.position as usize & (self.capacity - 1)
    }

    /// How many of `wanted` bytes this side may use now.
    #[inline]
    pub(crate) fn available(
        &mut self,
        theirs: &SharedCursor,
        wanted: usize,
    ) -> Result<usize, Corrupt> {
        if self.known < wanted {
            // Acquires the store in `publish`: the other side is done with those bytes.
            let limit = theirs.position.0.load(Ordering::Acquire).wrapping_add(self.lead as u64);
            let available = limit.wrapping_sub(self.position);
            if available > self.capacity as u64 {
                return Err(Corrupt);
            }
            self.known = available as usize;
        }
        Ok(self.known.min(wanted))
    }

    /// Moves past bytes that `available` granted.
    #[inline]
    pub(crate) fn advance(&mut self, len: usize) {
        self.known -= len;
        self.position = self.position.wrapping_add(len as u64);
    }

    /// Hands over the bytes that `advance` passed, and tells whether the other side must be woken.
    #[inline]
    pub(crate) fn publish(&self, ours: &SharedCursor, theirs: &SharedCursor) -> bool {
        // Released to the load in `available`.
        ours.position.0.store(self.position, Ordering::Release);
        // Pairs with the fence in `arm_wakeup`: either we see that the other side is asleep, or
        // it sees our position.
        fence(Ordering::SeqCst);
        theirs.asleep.0.load(Ordering::Relaxed) != 0
            && theirs.asleep.0.swap(0, Ordering::Relaxed) != 0
    }

    /// Asks to be woken, and tells whether it is safe to sleep until then.
    pub(crate) fn arm_wakeup(&mut self, ours: &SharedCursor, theirs: &SharedCursor) -> bool {
        ours.asleep.0.swap(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.available(theirs, 1) == Ok(0)
    }

    /// Withdraws the request to be woken, to save the other side a system call.
    pub(crate) fn disarm_wakeup(&self, ours: &SharedCursor) {
        ours.asleep.0.swap(0, Ordering::Relaxed);
    }
}
