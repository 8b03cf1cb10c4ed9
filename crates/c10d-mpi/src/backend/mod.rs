//! The `Backend` of one group.

mod meeting;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::{
    Backend, Capabilities, Completion, GroupState, NAP, Refusal, Request, Ticket, Watch,
};
use c10d_core::call::{Buffers, Call, Collective, Counts, Message, Payload, Stamp, digest};
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Error, Result};
use parking_lot::{Mutex, MutexGuard};

use crate::collectives::Runner;
use crate::native::{Comm, Library, Threading};
use crate::post::{Counter, Office, Transfer};
use crate::wait::{Absences, Pace, awaited};

pub(crate) const ON_HOST: &str = "the group lets no device buffer through to this backend";
pub(crate) const WRONG_THREAD: &str = "MPI was initialised for its main thread alone; call from there, or ask for MPI_THREAD_MULTIPLE";

const GLANCE: Duration = Duration::from_micros(100);

/// Held for a whole collective if MPI takes only one thread at a time. Otherwise two ranks could
/// each be inside MPI for another group, and wait for each other with no way out.
static TURN: Mutex<()> = Mutex::new(());

/// What the groups of one `init` share.
#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) office: Arc<Office>,
    pub(crate) id: u64,
    pub(crate) reproducible: bool,
    pub(crate) stack_size: usize,
}

pub(crate) struct MpiBackend {
    job: Job,
    group: Arc<GroupState>,
    mailbox: u64,
    /// `None` before the members have met, and after the group is closed.
    comm: Mutex<Option<Comm>>,
}

impl MpiBackend {
    pub(crate) fn boxed(job: Job, group: Arc<GroupState>) -> Box<dyn Backend> {
        let (library, failed) = (job.office.comm.library.clone(), Arc::downgrade(&group));
        group.on_failure(move || {
            if failed.upgrade().is_some_and(|group| group.failure() != Some(&Cause::Closed)) {
                library.poison();
            }
        });
        Box::new(Self {
            mailbox: digest([job.id, group.identity.id]),
            job,
            group,
            comm: Mutex::new(None),
        })
    }

    fn threading(&self) -> Threading {
        self.job.office.comm.library.threading
    }

    fn turn(&self, watch: &mut Watch) -> Result<Option<MutexGuard<'static, ()>>, Fault> {
        while self.threading() == Threading::Serialized {
            if let Some(turn) = TURN.try_lock_for(NAP) {
                return Ok(Some(turn));
            }
            watch.check(&self.group, || vec![self.group.rank()])?;
        }
        Ok(None)
    }

    /// Polls until `step` has an outcome. Until then it leaves the peers that it lacks in its list.
    /// Until the time that it is `committed` to, no deadline or failure ends the wait.
    fn wait<T>(
        &self,
        watch: &mut Watch,
        committed: Option<Instant>,
        mut step: impl FnMut(&mut Counter, &mut Vec<Option<usize>>) -> Result<Option<T>, Fault>,
    ) -> Result<T, Fault> {
        let (group, mut absences, mut lacking) = (&self.group, Absences::default(), Vec::new());
        let (started, mut pace) = (Instant::now(), Pace::new());
        loop {
            let mut counter = self.job.office.counter.lock();
            counter.poll()?;
            lacking.clear();
            if let Some(outcome) = step(&mut counter, &mut lacking)? {
                return Ok(outcome);
            }
            let progress = counter.progress;
            // Most waits are over before anything could be due.
            if started.elapsed() >= GLANCE && committed.is_none_or(|until| until < Instant::now()) {
                let ranks = || lacking.iter().flat_map(|&peer| awaited(group, peer)).collect();
                watch.check(group, || absences.note(group, ranks(), lacking.contains(&None)))?;
                absences.check(group, counter.mailbox(self.mailbox))?;
            }
            drop(counter);
            pace.pause(progress, NAP);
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
        }
    }

    fn vet(&self, request: Request<'_>) -> Result<(), Refusal> {
        match request {
            Request::Post(_) | Request::Closure => Err(Refusal::Unsupported(
                "work in the background needs MPI_THREAD_MULTIPLE; initialise MPI with that, or leave it to c10d".into(),
            )),
            _ if Library::allows_this_thread() => Ok(()),
            _ => Err(Refusal::Unsupported(WRONG_THREAD.into())),
        }
    }

    fn transport_to(&self, _: usize) -> &'static str {
        "MPI"
    }

    fn connect(&self, watch: &mut Watch) -> Result<(), Fault> {
        let (_turn, mut comm) = (self.turn(watch)?, self.comm.lock());
        let subset = || self.job.office.comm.subset(&self.group.identity.members, self.mailbox);
        *comm = Some(self.together(Stamp::default(), watch, subset)?);
        Ok(())
    }

    fn execute(
        &self,
        Call { collective, buffers, stamp }: Call<'_>,
        watch: &mut Watch,
    ) -> Result<(), Fault> {
        let _turn = self.turn(watch)?;
        if let Collective::Barrier = collective {
            return self.meet(stamp, watch, None);
        }
        let (comm, unit, subject) =
            (self.comm.lock(), buffers.input().dtype().size(), watch.subject);
        let runner = Runner {
            comm: comm.as_ref().ok_or(Fault::Poisoned)?,
            reproducible: self.job.reproducible,
        };
        let (input, output) = match buffers {
            Buffers::InPlace(buffer) => (None, buffer.host().expect(ON_HOST)),
            Buffers::Apart(input, output) => {
                (Some(input.host().expect(ON_HOST)), output.host().expect(ON_HOST))
            }
        };
        let outcome = self.together(stamp, watch, || {
            if let Collective::AllToAll { send: Counts::Each(send), recv: Counts::Each(recv) } =
                collective
                && let Some([sender, receiver]) = runner.find_odd_pair(send, recv)?
            {
                return Ok(Err(Cause::length(subject, sender, receiver).into()));
            }
            runner.run(collective, input, output, unit).map(Ok)
        });
        outcome.flatten()
    }

    fn transfer(&self, messages: &mut [Message<'_>], watch: &mut Watch) -> Result<(), Fault> {
        let subject = watch.subject;
        let start = |message| {
            Transfer::start(&mut self.job.office.counter.lock(), self.mailbox, &self.group, message)
        };
        let mut transfers = messages.iter().map(start).collect::<Result<Vec<_>, Error>>()?;
        self.wait(watch, None, |counter, lacking| {
            for (transfer, message) in transfers.iter_mut().zip(&mut *messages) {
                transfer.step(counter, &self.group, subject, message)?;
                match transfer.status() {
                    None => lacking.push(message.peer),
                    Some(_) if matches!(message.payload, Payload::Send(_)) => {}
                    status => message.status = status,
                }
            }
            Ok(lacking.is_empty().then_some(()))
        })
    }

    fn post(&self, message: Message<'static>, watch: Watch, done: Completion) -> Ticket {
        self.job.office.post(self.mailbox, &self.group, message, watch, done, self.job.stack_size)
    }

    fn drive(&self, ticket: Ticket, until: Option<Instant>) {
        self.job.office.drive(ticket, until);
    }

    fn cancel(&self, ticket: Ticket) -> bool {
        self.job.office.cancel(ticket)
    }

    fn subgroup(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        Self::boxed(self.job.clone(), state)
    }

    /// A call on host memory is complete when it returns.
    fn synchronize(&self, _: &mut Watch) -> Result<(), Fault> {
        Ok(())
    }

    fn flush(&self, limit: Duration) {
        self.job.office.flush(&self.group, limit);
    }

    fn close(&self) {
        self.job.office.flush(&self.group, Duration::MAX);
        self.job.office.counter.lock().close(self.mailbox);
        // A communicator that cannot be freed now is left to `MPI_Finalize`.
        if Library::allows_this_thread() {
            self.comm
                .try_lock_for(NAP)
                .and_then(|mut comm| comm.take())
                .into_iter()
                .for_each(Comm::free);
        }
    }
}

impl fmt::Debug for MpiBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MpiBackend").field("group", &self.group).finish_non_exhaustive()
    }
}
