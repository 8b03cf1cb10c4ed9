//! The ring's protocol: who may touch which bytes, and when the other side must be woken.
//!
//! Reader and writer are alike. Each publishes how far it has come, and may go on until it is a
//! fixed lead ahead of the other: the capacity for the writer, nothing for the reader.
//!
//! The writer also echoes a short write in the cache line of its position. A reader that keeps up
//! takes the bytes from there, so only that one line crosses between the cores.

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};

/// Keeps a value off its neighbours' cache lines, also where lines are fetched in pairs.
#[derive(Debug, Default)]
#[repr(C, align(128))]
struct Padded<T>(T);

/// The longest write that is echoed.
pub(crate) const ECHO: usize = 48;

/// One cache line.
#[derive(Debug, Default)]
#[repr(C)]
struct Progress {
    position: AtomicU64,
    /// Says which bytes `echo` holds, as [`Cursor::label`] does. It is 0 while they change.
    label: AtomicU64,
    echo: [AtomicU64; ECHO / 8],
}

/// The part of one side's state that the other side can see. All zeros at first.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct SharedCursor {
    progress: Padded<Progress>,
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
            let limit =
                theirs.progress.0.position.load(Ordering::Acquire).wrapping_add(self.lead as u64);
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

    /// Names the last `len` bytes that this side has moved past.
    #[inline]
    fn label(&self, len: usize) -> u64 {
        self.position << 8 | len as u64
    }

    /// Echoes the last `len` bytes that were written, before they are published.
    #[inline]
    pub(crate) fn echo(&self, ours: &SharedCursor, len: usize, words: [u64; ECHO / 8]) {
        let Progress { label, echo, .. } = &ours.progress.0;
        label.store(0, Ordering::Relaxed);
        // Pairs with the fence in `recall`: whoever sees a new word sees that the label has changed.
        fence(Ordering::Release);
        for (word, value) in echo.iter().zip(words) {
            word.store(value, Ordering::Relaxed);
        }
        label.store(self.label(len), Ordering::Release);
    }

    /// The last `len` bytes that the reader has moved past, if the writer's echo holds just those.
    #[inline]
    pub(crate) fn recall(&self, theirs: &SharedCursor, len: usize) -> Option<[u64; ECHO / 8]> {
        let Progress { label, echo, .. } = &theirs.progress.0;
        if len > ECHO || label.load(Ordering::Acquire) != self.label(len) {
            return None;
        }
        let words = echo.each_ref().map(|word| word.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        (label.load(Ordering::Relaxed) == self.label(len)).then_some(words)
    }

    /// Hands over the bytes that `advance` passed, and tells whether the other side must be woken.
    #[inline]
    pub(crate) fn publish(&self, ours: &SharedCursor, theirs: &SharedCursor) -> bool {
        // Released to the load in `available`.
        ours.progress.0.position.store(self.position, Ordering::Release);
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
