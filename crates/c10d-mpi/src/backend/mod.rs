//! The `Backend` of one group.

mod inbox;
mod meeting;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::{
    Backend, Capabilities, Deadline, GroupState, Inbox, Intent, MAX_SLEEP, Posted, Refusal, Ticket,
};
use c10d_core::call::{Call, Collective, Counts, Message, Payload, Stamp, digest};
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Error, Result};
use c10d_kernels::Source;
use parking_lot::{Mutex, MutexGuard};

use self::meeting::{MAX_RIDING, Venue};
use crate::collectives::Runner;
use crate::messaging::wait::{Backoff, DepartureCheck, awaited};
use crate::messaging::{Engine, EngineState, ON_HOST, Transfer};
use crate::native::{Comm, Library, Threading};

pub(crate) const WRONG_THREAD: &str = "MPI was initialised for its main thread alone; call from there, or ask for MPI_THREAD_MULTIPLE";

/// How long a wait only polls, before it starts to check its deadline and its peers.
const FIRST_CHECK: Duration = Duration::from_micros(100);

/// Held for a whole collective if MPI takes only one thread at a time. Otherwise two ranks could
/// each be inside MPI for another group, and wait for each other with no way out.
static TURN: Mutex<()> = Mutex::new(());

/// What the groups of one `init` share.
#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) engine: Arc<Engine>,
    pub(crate) id: u64,
    pub(crate) reproducible: bool,
    pub(crate) stack_size: usize,
}

pub(crate) struct MpiBackend {
    job: Job,
    group: Arc<GroupState>,
    mailbox: u64,
    /// `None` before the members have met, and after the group is closed.
    links: Mutex<Option<(Venue, Comm)>>,
}

impl MpiBackend {
    pub(crate) fn boxed(job: Job, group: Arc<GroupState>) -> Box<dyn Backend> {
        let library = job.engine.comm.library.clone();
        let failed = Arc::downgrade(&group);
        group.on_failure(move || {
            if failed.upgrade().is_some_and(|group| group.failure() != Some(&Cause::Closed)) {
                library.poison();
            }
        });
        Box::new(Self {
            mailbox: digest([job.id, group.identity.id]),
            job,
            group,
            links: Mutex::new(None),
        })
    }

    fn threading(&self) -> Threading {
        self.job.engine.comm.library.threading
    }

    fn turn(&self, deadline: &mut Deadline) -> Result<Option<MutexGuard<'static, ()>>, Fault> {
        while self.threading() == Threading::Serialized {
            if let Some(turn) = TURN.try_lock_for(MAX_SLEEP) {
                return Ok(Some(turn));
            }
            deadline.check(&self.group, || vec![self.group.rank()])?;
        }
        Ok(None)
    }

    /// Steps the messages' transfers until all are done.
    fn complete(
        &self,
        transfers: &mut [Transfer],
        messages: &mut [Message<'_>],
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let call_id = deadline.call_id;
        self.wait(deadline, None, |state, waiting_on| {
            for (transfer, message) in transfers.iter_mut().zip(&mut *messages) {
                transfer.step(state, &self.group, call_id, message)?;
                match transfer.status() {
                    None => waiting_on.push(message.peer),
                    Some(_) if matches!(message.payload, Payload::Send(_)) => {}
                    status => message.status = status,
                }
            }
            Ok(waiting_on.is_empty().then_some(()))
        })
    }

    /// Polls until `step` has an outcome.
    ///
    /// While it has none, `step` lists the peers that it waits for, with `None` for any peer.
    /// Before `committed_until`, no deadline or failure ends the wait.
    fn wait<T>(
        &self,
        deadline: &mut Deadline,
        committed_until: Option<Instant>,
        mut step: impl FnMut(&mut EngineState, &mut Vec<Option<usize>>) -> Result<Option<T>, Fault>,
    ) -> Result<T, Fault> {
        let group = &self.group;
        let mut departures = DepartureCheck::default();
        let mut waiting_on = Vec::new();
        let started = Instant::now();
        let mut backoff = Backoff::new();
        loop {
            let mut state = self.job.engine.state.lock();
            state.poll()?;
            waiting_on.clear();
            if let Some(outcome) = step(&mut state, &mut waiting_on)? {
                return Ok(outcome);
            }
            let progress = state.progress;
            // Most waits are over before anything could be due.
            if started.elapsed() >= FIRST_CHECK
                && committed_until.is_none_or(|until| until < Instant::now())
            {
                deadline.check(group, || {
                    let ranks = waiting_on.iter().flat_map(|&peer| awaited(group, peer)).collect();
                    departures.note(group, ranks, waiting_on.contains(&None))
                })?;
                departures.check(group, state.mailbox(self.mailbox))?;
            }
            drop(state);
            backoff.pause(progress, MAX_SLEEP);
        }
    }
}

impl Backend for MpiBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "mpi",
            device_buffers: false,
            shrink: false,
            vets: self.threading() != Threading::Multiple,
            publishes_first: false,
        }
    }

    fn vet(&self, request: Intent<'_>) -> Result<(), Refusal> {
        match request {
            Intent::Post(_) | Intent::Closure => {
                let reason = "work in the background needs MPI_THREAD_MULTIPLE; \
                              initialise MPI with that, or leave it to c10d";
                Err(Refusal::Unsupported(reason.into()))
            }
            _ if Library::allows_this_thread() => Ok(()),
            _ => Err(Refusal::Unsupported(WRONG_THREAD.into())),
        }
    }

    fn transport_to(&self, _: usize) -> &'static str {
        "MPI"
    }

    fn connect(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        let _turn = self.turn(deadline)?;
        let mut links = self.links.lock();
        let mut venue = Venue::new()?;
        let subset = || self.job.engine.comm.subset(&self.group.identity.members, self.mailbox);
        let comm = self.run_after_meeting(&mut venue, Stamp::default(), deadline, subset)?;
        *links = Some((venue, comm));
        Ok(())
    }

    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        let unit = call.unit();
        let Call { collective, input, output, stamp } = call;
        let _turn = self.turn(deadline)?;
        let mut links = self.links.lock();
        let (venue, comm) = links.as_mut().ok_or(Fault::Poisoned)?;
        let input = input.map(|input| input.host().expect(ON_HOST));
        let output = output.host().expect(ON_HOST);
        match collective {
            Collective::Barrier => return self.meet(venue, stamp, &[], deadline, None).map(drop),
            Collective::AllReduce { reducer } if output.len() <= MAX_RIDING / self.group.size() => {
                let blocks = self.meet(venue, stamp, input.unwrap_or(output), deadline, None)?;
                reducer.fold(output, blocks.in_rank_order().map(Source::Bytes));
                return Ok(());
            }
            Collective::AllGather { counts: Counts::Equal(count) }
                if (1..=MAX_RIDING).contains(&output.len()) =>
            {
                let len = count * unit;
                let own = input.unwrap_or(&output[self.group.rank() * len..][..len]);
                let blocks = self.meet(venue, stamp, own, deadline, None)?;
                for (place, block) in output.chunks_mut(len).zip(blocks.in_rank_order()) {
                    place.copy_from_slice(block);
                }
                return Ok(());
            }
            _ => {}
        }
        let call_id = deadline.call_id;
        let runner = Runner { comm, reproducible: self.job.reproducible };
        let outcome = self.run_after_meeting(venue, stamp, deadline, || {
            if let Collective::AllToAll { send: Counts::Each(send), recv: Counts::Each(recv) } =
                collective
                && let Some([sender, receiver]) = runner.find_count_mismatch(send, recv)?
            {
                return Ok(Err(Cause::length(call_id, sender, receiver).into()));
            }
            runner.run(collective, input, output, unit).map(Ok)
        });
        outcome.flatten()
    }

    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault> {
        let start = |message| {
            Transfer::start(&mut self.job.engine.state.lock(), self.mailbox, &self.group, message)
        };
        let mut transfers = messages.iter().map(start).collect::<Result<Vec<_>, Error>>()?;
        self.complete(&mut transfers, messages, deadline)
    }

    fn post(&self, transfer: Posted, deadline: Deadline) -> Ticket {
        self.job.engine.post(self.mailbox, &self.group, transfer, deadline, self.job.stack_size)
    }

    fn drive(&self, ticket: Ticket, until: Option<Instant>) {
        self.job.engine.drive(ticket, until);
    }

    fn cancel(&self, ticket: Ticket) -> bool {
        self.job.engine.cancel(ticket)
    }

    fn inbox(&self) -> &dyn Inbox {
        self
    }

    fn subgroup(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        Self::boxed(self.job.clone(), state)
    }

    /// A call on host memory is complete when it returns.
    fn synchronize(&self, _: &mut Deadline) -> Result<(), Fault> {
        Ok(())
    }

    fn flush(&self, limit: Duration) {
        self.job.engine.flush(&self.group, limit);
    }

    fn close(&self) {
        self.job.engine.flush(&self.group, Duration::MAX);
        self.job.engine.state.lock().close(self.mailbox);
        // A communicator that cannot be freed now is left to `MPI_Finalize`.
        if Library::allows_this_thread() {
            let links = self.links.try_lock_for(MAX_SLEEP).and_then(|mut links| links.take());
            if let Some((_, comm)) = links {
                comm.free();
            }
        }
    }
}

impl fmt::Debug for MpiBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MpiBackend").field("group", &self.group).finish_non_exhaustive()
    }
}
