//! Keeping device work in order when a caller hands a closure to the group's worker thread.

use std::sync::Arc;
use std::time::Instant;

use c10d_core::Result;
use c10d_core::backend::{Deadline, Handoff, MAX_SLEEP};
use c10d_core::failure::Fault;
use c10d_sys::wait::pause;

use crate::communicator::{Communicator, END_LIMIT, Peers};
use crate::order::{self, Position};
use crate::resources::{RecordedEvent, StreamRef};

/// Orders a queued closure's device work after that of the thread that queued it.
///
/// Inside the closure, the per-thread stream is the worker's and no longer the caller's. So the
/// worker's stream is made to wait for the caller's before the closure touches any buffer.
pub(crate) struct StreamHandoff {
    communicator: Arc<Communicator>,
    submitted: Result<RecordedEvent>,
    position: Position,
    /// Once the closure has begun: the closure that its thread was in before, if any.
    outer: Option<Option<Position>>,
}

impl StreamHandoff {
    pub(crate) fn new(communicator: Arc<Communicator>) -> Self {
        let position = Position::now();
        communicator.closures.lock().push(position);
        Self {
            submitted: RecordedEvent::new(&communicator.gpu, StreamRef::PER_THREAD),
            communicator,
            position,
            outer: None,
        }
    }
}

impl Handoff for StreamHandoff {
    fn begin(&mut self) -> Result<(), Fault> {
        self.outer = Some(order::set_closure(Some(self.position)));
        // cudarc frees a slice on whatever device its thread is on, and fails if that is none.
        self.communicator.gpu.adopt_thread()?;
        let submitted = self.submitted.as_ref().map_err(Clone::clone)?;
        Ok(submitted.block(StreamRef::PER_THREAD)?)
    }

    fn end(&mut self, deadline: &mut Deadline) -> Result<(), Fault> {
        let Self { communicator, .. } = self;
        let end = RecordedEvent::new(&communicator.gpu, StreamRef::PER_THREAD)?;
        communicator.wait_for(&end, &Peers::Listed(vec![communicator.group.rank()]), deadline)
    }
}

impl Drop for StreamHandoff {
    fn drop(&mut self) {
        if let Some(outer) = self.outer {
            order::set_closure(outer);
            // A closure that failed may have left kernels running on what it borrowed.
            let end = RecordedEvent::new(&self.communicator.gpu, StreamRef::PER_THREAD);
            let started = Instant::now();
            while end.as_ref().is_ok_and(|end| matches!(end.is_complete(), Ok(false)))
                && started.elapsed() < END_LIMIT
            {
                pause(started, MAX_SLEEP);
            }
        }
        let mut closures = self.communicator.closures.lock();
        if let Some(index) = closures.iter().position(|&position| position == self.position) {
            closures.remove(index);
        }
    }
}
