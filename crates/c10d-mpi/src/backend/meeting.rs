//! Making sure, under the deadline, that all ranks are in the same call before MPI is given it.

use std::time::{Duration, Instant};

use c10d_core::Result;
use c10d_core::backend::Deadline;
use c10d_core::call::Stamp;
use c10d_core::failure::{Fault, Suspicion};
use c10d_core::ranks::distances;

use super::MpiBackend;
use crate::messaging::{Header, Kind};
use crate::stall::BlockingCall;

/// How long a rank that has seen all arrive stays in the meeting, whatever happens.
const COMMIT_PERIOD: Duration = Duration::from_millis(250);

impl MpiBackend {
    /// A dissemination barrier. A rank that sees another stamp stops, so nobody gets through.
    pub(super) fn meet(
        &self,
        stamp: Stamp,
        deadline: &mut Deadline,
        committed_until: Option<Instant>,
    ) -> Result<(), Fault> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let members = &self.group.identity.members;
        for distance in distances(size) {
            let to = (rank + distance) % size;
            let from = (rank + size - distance) % size;
            let header = Header::new(self.mailbox, Kind::Token, stamp);
            let token = self.job.engine.state.lock().send(members[to], header, &[])?;
            let mut theirs = None;
            self.wait(deadline, committed_until, |state, waiting_on| {
                theirs = theirs.or_else(|| state.mailbox(self.mailbox).token_from(members[from]));
                match theirs {
                    Some(theirs) if theirs != stamp => {
                        return Err(Suspicion::Disagrees { rank: from, stamp: theirs }.into());
                    }
                    Some(_) if state.is_sent(token)? => return Ok(Some(())),
                    Some(_) => waiting_on.push(Some(to)),
                    None => waiting_on.push(Some(from)),
                }
                Ok(None)
            })?;
        }
        Ok(())
    }

    /// Makes blocking `calls` once all ranks are certain to.
    ///
    /// One meeting is not enough: a rank may have sent its tokens and then given up, long before
    /// the last rank arrives. Such a rank sends no tokens for the second meeting. So the second
    /// ends on all ranks or on none, unless a rank stalls in the middle of it.
    pub(super) fn run_after_meeting<T>(
        &self,
        stamp: Stamp,
        deadline: &mut Deadline,
        calls: impl FnOnce() -> Result<T>,
    ) -> Result<T, Fault> {
        self.meet(stamp, deadline, None)?;
        if self.group.failure().is_some() {
            return Err(Fault::Poisoned);
        }
        self.meet(stamp, deadline, Some(Instant::now() + COMMIT_PERIOD))?;
        let blocking = BlockingCall {
            call_id: deadline.call_id,
            timeout: deadline.timeout(),
            group: Some(self.group.clone()),
        };
        Ok(blocking.run(deadline.remaining(), calls)?)
    }
}
