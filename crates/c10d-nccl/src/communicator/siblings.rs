//! What a communicator must know of the others that this process has on its device.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use c10d_core::backend::{Deadline, MAX_SLEEP};
use c10d_core::call::Op;
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Error, Result};
use c10d_sys::wait::pause;
use c10d_sys::wait_notice;
use parking_lot::Mutex;

use super::Communicator;
use crate::order::Position;
use crate::resources::StreamRef;

/// Each communicator, with its device's context.
static ALL: Mutex<Vec<(usize, Weak<Communicator>)>> = Mutex::new(Vec::new());

pub(super) fn register(communicator: &Arc<Communicator>) {
    let mut all = ALL.lock();
    all.retain(|(_, known)| known.strong_count() > 0);
    all.push((communicator.gpu.context(), Arc::downgrade(communicator)));
}

impl Communicator {
    fn siblings(&self) -> Vec<Arc<Self>> {
        let own = self.gpu.context();
        let all = ALL.lock();
        let siblings = all
            .iter()
            .filter(|(context, other)| *context == own && !std::ptr::eq(other.as_ptr(), self));
        siblings.filter_map(|(_, other)| other.upgrade()).collect()
    }

    /// Puts the stream's next work behind all that other groups were given before `position`.
    pub(crate) fn follow_siblings(
        &self,
        position: Position,
        stream: StreamRef<'_>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        for sibling in self.siblings() {
            self.await_closures(&sibling, position, deadline)?;
            // NCCL keeps a communicator's own calls in order, so the newest stands for all.
            let running = &sibling.state.lock().running;
            if let Some(newest) = running.iter().rfind(|call| position.follows(call.position)) {
                newest.end.block(stream)?;
            }
        }
        Ok(())
    }

    fn await_closures(
        &self,
        sibling: &Self,
        position: Position,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let is_behind = || sibling.closures.lock().iter().any(|&other| position.follows(other));
        if !is_behind() {
            return Ok(());
        }
        let started = Instant::now();
        while is_behind() {
            self.check_not_failed()?;
            if deadline.remaining().is_zero() {
                let reason = format!(
                    "a closure that it had queued on group {} had not ended after {:?}; \
                     on NCCL, a thread's calls on other groups wait for that",
                    sibling.group.identity.name,
                    deadline.timeout()
                );
                return Err(Cause::Aborted { rank: self.group.rank(), reason }.into());
            }
            pause(started, MAX_SLEEP);
        }
        deadline.restart();
        Ok(())
    }

    /// If this was the device's last open group, waits until NCCL has freed all that were closed.
    /// Until then it may still be sending, and the process must not exit.
    pub(crate) fn linger(self: &Arc<Self>, limit: Duration) -> Result<()> {
        let siblings = self.siblings();
        if !self.is_closed() {
            return Ok(());
        }
        if siblings.iter().any(|sibling| sibling.group.failure().is_none()) {
            return self.state.lock().error.take().map_or(Ok(()), Err);
        }
        let mut deadline = Deadline::new(Op::Close.into(), limit);
        let closed = siblings.iter().chain([self]).filter(|sibling| sibling.is_closed());
        closed.map(|sibling| sibling.await_release(&mut deadline)).fold(Ok(()), Result::and)
    }

    fn await_release(&self, deadline: &mut Deadline) -> Result<()> {
        let name = &self.group.identity.name;
        let mut notice = wait_notice::WaitNotice::start();
        let mut state = self.state.lock();
        while state.is_alive && !state.is_overdue {
            if deadline.remaining().is_zero() {
                state.is_overdue = true;
                let message = format!(
                    "close timed out after {:?}: NCCL has not freed group {name}; it waits until \
                     the host's other ranks close it, and other hosts receive what was sent",
                    deadline.timeout()
                );
                return Err(Error::timeout(self.group.others().collect(), message));
            }
            notice.tick(|| format!("the other ranks to close group {name}"));
            self.ended.wait_for(&mut state, MAX_SLEEP);
        }
        state.error.take().map_or(Ok(()), Err)
    }
}
