//! The `Backend` of one group.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use c10d_core::backend::{
    Backend, Capabilities, Deadline, GroupState, Handoff, Inbox, Intent, Posted, Refusal, Ticket,
};
use c10d_core::call::{Call, Collective, Message, Op, Payload, Stamp};
use c10d_core::failure::Fault;
use c10d_core::{Status, ViewMut};

use crate::communicator::{Communicator, Peers};
use crate::gpu::{Region, Step, UniqueId};
use crate::job::Job;
use crate::order::{self, Position};
use crate::placement::Placement;
use crate::plan::{self, Access, Shape};
use crate::queue::StreamHandoff;
use crate::resources::{OwnedStream, RecordedEvent, Staged, StreamRef};
use crate::vetting::has_device_buffer;

/// Where a group's communicator comes from.
#[derive(Debug)]
pub(crate) enum Origin {
    /// The job's first group, whose id is in the roster.
    Id(UniqueId),
    /// The group's first rank makes an id, and sends it to the others.
    NewId,
    Split(Weak<Communicator>),
}

#[derive(Debug)]
pub(crate) struct NcclBackend {
    job: Job,
    origin: Origin,
    communicator: Arc<Communicator>,
    stream: OnceLock<OwnedStream>,
    /// The same group on the CPU.
    host: Box<dyn Backend>,
}

impl NcclBackend {
    pub(crate) fn boxed(
        job: Job,
        origin: Origin,
        group: Arc<GroupState>,
        host: Box<dyn Backend>,
    ) -> Box<dyn Backend> {
        Box::new(Self {
            communicator: Communicator::new(job.gpu.clone(), group),
            job,
            origin,
            stream: OnceLock::new(),
            host,
        })
    }

    fn fail_on_error(
        &self,
        deadline: &mut Deadline,
        call: impl FnOnce(&mut Deadline) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        call(deadline).map_err(|fault| self.communicator.fail(deadline.call_id, fault))
    }

    /// Earlier calls have their own deadlines, so this one's counts from their end.
    fn await_earlier(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.communicator.drain(Duration::MAX)?;
        deadline.restart();
        Ok(())
    }

    fn stream(&self) -> Result<&OwnedStream, Fault> {
        self.stream.get().ok_or(Fault::Poisoned)
    }

    fn share_id(&self, deadline: &mut Deadline) -> Result<UniqueId, Fault> {
        let mut id =
            if self.communicator.group.rank() == 0 { self.job.gpu.unique_id()? } else { [0; _] };
        let call = Call {
            collective: Collective::Broadcast { root: 0 },
            input: None,
            output: ViewMut::plain(&mut id),
            stamp: Stamp::default(),
        };
        self.host.execute(call, deadline)?;
        Ok(id)
    }

    /// Runs steps after all earlier work on their buffers' streams, and before any later.
    ///
    /// The steps go onto the first buffer's stream if they can. If a buffer is staged, or the call
    /// comes from a queued closure, they go onto the group's own stream, and are waited for.
    fn launch(
        &self,
        steps: &[Step],
        placement: &Placement<'_>,
        peers: Peers,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        if steps.is_empty() {
            return Ok(());
        }
        let own_stream = self.stream()?;
        let is_awaited = !placement.staged.is_empty() || order::is_in_closure();
        // A non-blocking communicator launches from a thread of its own, to which the per-thread
        // stream would mean another one.
        let buffer_stream =
            placement.streams.iter().copied().find(|&stream| stream != StreamRef::PER_THREAD);
        let launch_stream = match buffer_stream {
            Some(stream) if !is_awaited => stream,
            _ => own_stream.borrow(),
        };
        let other_streams =
            || placement.streams.iter().copied().filter(|&stream| stream != launch_stream);
        let position = Position::now();
        // A collective needs no introduction, as all ranks group its messages alike.
        let listed = if let Peers::Listed(ranks) = &peers { &ranks[..] } else { &[] };
        let strangers: BTreeSet<_> =
            listed.iter().copied().filter(|&peer| self.communicator.is_stranger(peer)).collect();
        let greeting = (!strangers.is_empty()).then(|| Staged::new(own_stream, 2)).transpose()?;
        let launched = self.fail_on_error(deadline, |deadline| {
            if is_awaited {
                self.await_earlier(deadline)?;
            }
            if let Some(greeting) = &greeting {
                let stream = own_stream.borrow();
                self.communicator.follow_siblings(position, stream, deadline)?;
                // SAFETY: the greeting is freed in the order of this stream, and after any abort.
                unsafe {
                    self.communicator.introduce(&strangers, greeting.region, stream, deadline)
                }?;
            }
            self.communicator.follow_siblings(position, launch_stream, deadline)?;
            for stream in other_streams() {
                RecordedEvent::new(&self.job.gpu, stream)?.block(launch_stream)?;
            }
            // SAFETY: the regions outlive the steps in one of two ways. Either the steps are over,
            // or aborted, before the buffers' borrow ends. Or the caller frees a buffer in the
            // order of its stream, which is the launch stream or is made to wait for it below.
            let end = unsafe { self.communicator.submit(steps, launch_stream, &peers, deadline) }?;
            if is_awaited {
                return self.communicator.wait_for(&end, &peers, deadline);
            }
            for stream in other_streams() {
                end.block(stream)?;
            }
            self.communicator.track(end, position, peers, deadline);
            Ok(())
        });
        // The abort may outlast the wait for it, so the buffers' streams must still wait.
        if launched.is_err()
            && let Ok(end) = RecordedEvent::new(&self.job.gpu, launch_stream)
        {
            for stream in other_streams() {
                let _ = end.block(stream);
            }
        }
        launched
    }

    fn run(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        let group = &self.communicator.group;
        let stream = self.stream()?;
        let shape = Shape { rank: group.rank(), size: group.size(), unit: call.unit() };
        let Call { collective, input, output, .. } = call;
        let Access { reads_input, writes_output } = plan::access(collective, shape.rank);
        let mut placement = Placement::default();
        let source = match input {
            Some(input) if reads_input => Some(placement.place(input, true, stream)?),
            Some(_) => Some(Region::default()),
            None => None,
        };
        let target = match input {
            Some(_) if writes_output => placement.place(output.view(), false, stream)?,
            Some(_) => Region::default(),
            None => placement.place(output.view(), reads_input, stream)?,
        };
        let steps = plan::steps(collective, shape, source, target);
        let peers =
            if steps.iter().any(plan::needs_every_rank) { Peers::AllTogether } else { Peers::All };
        self.launch(&steps, &placement, peers, deadline)?;
        if writes_output
            && let Some(staged) = placement.staged.iter().find(|staged| staged.region == target)
            && let Some(bytes) = output.host()
        {
            staged.download(bytes)?;
        }
        Ok(())
    }
}

impl Backend for NcclBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "nccl",
            device_buffers: true,
            shrink: true,
            vets: true,
            publishes_first: false,
        }
    }

    fn vet(&self, request: Intent<'_>) -> Result<(), Refusal> {
        self.job.vet(request)
    }

    fn hand_off(&self) -> Option<Box<dyn Handoff>> {
        Some(Box::new(StreamHandoff::new(self.communicator.clone())))
    }

    fn transport_to(&self, _: usize) -> &'static str {
        "NCCL"
    }

    fn connect(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        let _ = self.stream.set(OwnedStream::new(&self.job.gpu)?);
        let stack_size = self.job.stack_size;
        if let Origin::Split(parent) = &self.origin {
            // This comes first, since the ranks of other parts wait for it too.
            let parent = parent.upgrade().ok_or(Fault::Poisoned)?;
            self.communicator.open_from(&parent, stack_size, deadline)?;
            return self.host.connect(deadline);
        }
        // The CPU backend connects first, because it can name a missing rank and NCCL cannot.
        self.host.connect(deadline)?;
        let id = if let Origin::Id(id) = self.origin { id } else { self.share_id(deadline)? };
        self.communicator.open(&id, stack_size, deadline)
    }

    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        match call.collective {
            Collective::Barrier => {
                self.synchronize(deadline)?;
                self.host.execute(call, deadline)
            }
            collective if plan::unsupported_reduction(collective).is_some() => {
                self.host.execute(call, deadline)
            }
            _ => self.run(call, deadline),
        }
    }

    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault> {
        if !has_device_buffer(messages) {
            return self.host.transfer(messages, deadline);
        }
        let mut placement = Placement::default();
        let (mut steps, mut peers) = (Vec::new(), Vec::new());
        for message in messages.iter_mut() {
            let view = message.view();
            let peer = message.peer.expect("it was vetted");
            let buffer = placement.place(view, false, self.stream()?)?;
            if matches!(message.payload, Payload::Send(_)) {
                message.status = None;
                steps.push(Step::Send { buffer, peer });
            } else {
                message.status = Some(Status::new(peer, message.tag, view.count()));
                steps.push(Step::Recv { buffer, peer });
            }
            if buffer.len > 0 {
                peers.push(peer);
            }
        }
        steps.retain(|step| !plan::is_empty(step));
        self.launch(&steps, &placement, Peers::Listed(peers), deadline)
    }

    fn post(&self, transfer: Posted, deadline: Deadline) -> Ticket {
        self.host.post(transfer, deadline)
    }

    fn drive(&self, ticket: Ticket, until: Option<Instant>) {
        self.host.drive(ticket, until);
    }

    fn cancel(&self, ticket: Ticket) -> bool {
        self.host.cancel(ticket)
    }

    fn inbox(&self) -> &dyn Inbox {
        self.host.inbox()
    }

    fn subgroup(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        Self::boxed(self.job.clone(), Origin::NewId, state.clone(), self.host.subgroup(state))
    }

    fn split(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        if !self.job.can_split {
            return self.subgroup(state);
        }
        let origin = Origin::Split(Arc::downgrade(&self.communicator));
        Self::boxed(self.job.clone(), origin, state.clone(), self.host.split(state))
    }

    fn skip_split(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        if !self.job.can_split {
            return Ok(());
        }
        self.fail_on_error(deadline, |deadline| self.communicator.split(None, deadline).map(drop))
    }

    fn synchronize(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.fail_on_error(deadline, |deadline| self.await_earlier(deadline))
    }

    fn flush(&self, limit: Duration) {
        let started = Instant::now();
        if let Err(fault) = self.communicator.drain(limit) {
            self.communicator.diagnose(Op::Close.into(), &fault);
        }
        self.host.flush(limit.saturating_sub(started.elapsed()));
    }

    fn deliver(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.host.deliver(deadline)
    }

    fn close(&self) {
        self.host.close();
        self.communicator.await_end();
    }

    fn linger(&self, limit: Duration) -> c10d_core::Result<()> {
        self.communicator.linger(limit)
    }
}
