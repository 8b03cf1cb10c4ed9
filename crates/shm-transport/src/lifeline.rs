//! Noticing a death before the dying process has freed its memory.
//!
//! A killed process closes its sockets last, after unmapping everything, which takes about a tenth
//! of a second per gigabyte. The kernel marks its robust mutexes first.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::segment::Segment;

/// A robust mutex in shared memory, held by its owner for as long as it lives.
///
/// The C library keeps list pointers inside the mutex, so share one only with trusted peers.
#[derive(Clone, Debug)]
pub struct Lifeline {
    segment: Arc<Segment>,
    offset: usize,
}

/// The offset in the mutex of its futex word, whose bits the kernel defines.
const FUTEX_WORD: usize = if cfg!(target_env = "musl") { 4 } else { 0 };
/// The offset of the word that the first holder sets: the last of a lifeline's 64 bytes.
const CLAIM_WORD: usize = 60;
const OWNER_DIED: u32 = 0x4000_0000;
/// The holder's thread id, which the kernel clears when it sets `OWNER_DIED`.
const OWNER: u32 = OWNER_DIED - 1;

impl Lifeline {
    pub(crate) fn new(segment: Arc<Segment>, offset: usize) -> Self {
        const { assert!(size_of::<libc::pthread_mutex_t>() <= CLAIM_WORD) };
        Self { segment, offset }
    }

    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.segment.at(self.offset, size_of::<libc::pthread_mutex_t>()).cast()
    }

    /// Runs `body` with the lifeline tied to the calling thread. If the lifeline has been held
    /// before, or the system has no robust mutexes, `body` runs without holding it.
    pub fn hold_during(&self, body: impl FnOnce()) {
        let _guard = self.hold();
        body();
    }

    fn hold(&self) -> Option<Guard<'_>> {
        // SAFETY: the claim word lies past the mutex, and is used only as this atomic.
        let claimed: &AtomicU32 = unsafe { self.segment.shared(self.offset + CLAIM_WORD) };
        if claimed.swap(1, Ordering::Relaxed) != 0 {
            return None;
        }
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised before use and hold no resources on Linux. The
        // mutex is ours alone, and the guard keeps it mapped until it is unlocked.
        let held = unsafe {
            libc::pthread_mutexattr_init(attributes) == 0
                && libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED) == 0
                && libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST) == 0
                && libc::pthread_mutex_init(self.mutex(), attributes) == 0
                && libc::pthread_mutex_lock(self.mutex()) == 0
        };
        held.then(|| Guard(self))
    }

    /// Whether the holder ended without releasing the lifeline.
    pub fn is_broken(&self) -> bool {
        self.futex_word() & OWNER_DIED != 0
    }

    /// Whether a living thread holds the lifeline. That thread may be stopped.
    pub fn is_held(&self) -> bool {
        self.futex_word() & OWNER != 0
    }

    fn futex_word(&self) -> u32 {
        // SAFETY: the C library and the kernel access the futex word only atomically.
        let word: &AtomicU32 = unsafe { self.segment.shared(self.offset + FUTEX_WORD) };
        word.load(Ordering::Relaxed)
    }
}

struct Guard<'a>(&'a Lifeline);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread locked the mutex, and it is still mapped.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex()) };
    }
}
