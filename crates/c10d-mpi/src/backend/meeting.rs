//! Making sure, under the deadline, that all ranks are in the same call before MPI is given it.

use std::time::{Duration, Instant};

use c10d_core::Result;
use c10d_core::backend::Deadline;
use c10d_core::call::Stamp;
use c10d_core::failure::{Fault, Suspicion};
use c10d_core::ranks::distances;

use super::MpiBackend;
use crate::messaging::{Header, Kind};
use crate::stall::Blocking;

/// How long a rank that has seen all arrive stays in the meeting, whatever happens.
const COMMITMENT: Duration = Duration::from_millis(250);

impl MpiBackend {
    /// A dissemination barrier. A rank that sees another stamp stops, so nobody gets through.
    pub(super) fn meet(
        &self,
        stamp: Stamp,
        deadline: &mut Deadline,
        committed: Option<Instant>,
    ) -> Result<(), Fault> {
        let (rank, size, members) =
            (self.group.rank(), self.group.size(), &self.group.identity.members);
        for distance in distances(size) {
            let (to, from, mut theirs) =
                ((rank + distance) % size, (rank + size - distance) % size, None);
            let token = self.job.engine.state.lock().send(
                members[to],
                Header::new(self.mailbox, Kind::Token, stamp),
                &[],
            )?;
            self.wait(deadline, committed, |state, lacking| {
                theirs = theirs.or_else(|| state.mailbox(self.mailbox).token_from(members[from]));
                match theirs {
                    Some(theirs) if theirs != stamp => {
                        return Err(Suspicion::Disagrees { rank: from, stamp: theirs }.into());
                    }
                    Some(_) if state.has_left(token)? => return Ok(Some(())),
                    Some(_) => lacking.push(Some(to)),
                    None => lacking.push(Some(from)),
                }
                Ok(None)
            })?;
        }
        Ok(())
    }

    /// Makes blocking `calls` once all ranks are certain to.
    ///
    /// One meeting is not enough: a rank may have sent its tokens and then given up, long before the
    /// last one comes. It sends none for the second, which so ends on all ranks or on none, unless
    /// one stalls in the middle of it.
    pub(super) fn together<T>(
        &self,
        stamp: Stamp,
        deadline: &mut Deadline,
        calls: impl FnOnce() -> Result<T>,
    ) -> Result<T, Fault> {
        self.meet(stamp, deadline, None)?;
        if self.group.failure().is_some() {
            return Err(Fault::Poisoned);
        }
        self.meet(stamp, deadline, Some(Instant::now() + COMMITMENT))?;
        let blocking = Blocking {
            call_id: deadline.call_id,
            timeout: deadline.timeout(),
            group: Some(self.group.clone()),
        };
        Ok(blocking.run(deadline.remaining(), calls)?)
    }
}
