//! A send or receive that a backend owns until it ends.

#![allow(unsafe_code)]

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use crate::call::{Message, Status};
use crate::failure::Fault;

type Completion = Box<dyn FnOnce(Result<Status, Fault>, u64) + Send>;

/// A message together with the buffer that it points into.
///
/// The buffer can be reached only by borrowing the `Posted`, and goes back to its owner only when
/// the `Posted` is consumed. So a backend can use the buffer and then complete the transfer:
///
/// ```
/// # use c10d_core::{backend::Posted, failure::Fault};
/// fn finish(mut posted: Posted) {
///     let bytes = posted.message().payload.host();
///     drop(bytes);
///     posted.complete(Err(Fault::Cancelled));
/// }
/// ```
///
/// But a backend cannot keep the buffer past the completion:
///
/// ```compile_fail,E0505
/// # use c10d_core::{backend::Posted, failure::Fault};
/// fn finish(mut posted: Posted) {
///     let bytes = posted.message().payload.host();
///     posted.complete(Err(Fault::Cancelled));
///     drop(bytes);
/// }
/// ```
pub struct Posted {
    /// Not really `'static`: the buffer is valid only as long as `done` exists.
    message: Message<'static>,
    done: Completion,
    /// A backend sets this to the [time](super::Arrival::time) of the message that it has received.
    pub arrival: u64,
}

impl Posted {
    /// # Safety
    ///
    /// The message's buffer must stay valid, and be used by nothing else, until `done` is called or
    /// dropped.
    pub(crate) unsafe fn new(message: Message<'static>, done: Completion) -> Self {
        Self { message, done, arrival: 0 }
    }

    pub fn message(&mut self) -> Message<'_> {
        self.message.reborrow()
    }

    pub fn is_send(&self) -> bool {
        self.message.payload.is_send()
    }

    /// Gives the buffer back to the caller. This runs the caller's code, so no lock may be held.
    ///
    /// The only faults to pass are `Poisoned` and `Cancelled`. A backend reports any other to the
    /// control plane, and waits for the group to fail.
    pub fn complete(self, outcome: Result<Status, Fault>) {
        let Self { done, arrival, .. } = self;
        // `done` drops the caller's buffers and wakes its tasks. A panic there must not end the
        // backend's thread.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| done(outcome, arrival)));
    }
}

impl fmt::Debug for Posted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Posted").field("message", &self.message).finish_non_exhaustive()
    }
}
