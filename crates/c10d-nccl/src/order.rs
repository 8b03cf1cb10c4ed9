//! Where a call stands among the calls of its thread.
//!
//! A device may run only one of NCCL's kernels at a time, so ranks that start two groups' kernels in
//! different orders can deadlock. Making the calls in one order does not prevent that: each stream
//! moves at its own pace, and so does each group's worker. So a call waits for the calls and the
//! closures that its thread has given to other groups before it.
//!
//! Different threads are left alone. Their order differs from rank to rank, and to enforce it would
//! turn a possible deadlock into a certain one.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

thread_local! {
    /// The position of the queued closure that this thread is running.
    static CLOSURE: Cell<Option<Position>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) thread: ThreadId,
    number: u64,
}

impl Position {
    /// The position of a call or a closure that is issued now. All that a closure issues shares the
    /// closure's own, and so never waits for it.
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        CLOSURE.get().unwrap_or_else(|| Self {
            thread: thread::current().id(),
            number: NEXT.fetch_add(1, Ordering::Relaxed),
        })
    }

    pub(crate) fn follows(self, other: Self) -> bool {
        self.thread == other.thread && self.number > other.number
    }
}

/// Notes which closure this thread runs from now on, and returns the one that it ran before.
pub(crate) fn set_closure(position: Option<Position>) -> Option<Position> {
    CLOSURE.replace(position)
}

pub(crate) fn is_in_closure() -> bool {
    CLOSURE.get().is_some()
}
