//! The `Backend` of one group.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use c10d_core::backend::{
    Backend, Capabilities, Deadline, GroupState, Handoff, Intent, Posted, Refusal, Ticket,
};
use c10d_core::buffer::{View, ViewMut};
use c10d_core::call::{Call, Collective, Message, Op, Payload, Stamp};
use c10d_core::failure::Fault;
use c10d_core::{Location, Status};

use crate::buffer::FOREIGN;
use crate::communicator::{Communicator, Peers};
use crate::gpu::{Gpu, Region, Step, UniqueId};
use crate::plan::{self, Shape};
use crate::queue::{self, StreamHandoff};
use crate::resources::{Mark, OwnStream, Staged, StreamRef};

/// What the groups of one `init` share.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub(crate) gpu: Arc<dyn Gpu>,
    pub(crate) ordinal: usize,
    pub(crate) stack_size: usize,
}

#[derive(Debug)]
pub(crate) struct NcclBackend {
    job: Job,
    /// Known beforehand only for the job's first group.
    id: Option<UniqueId>,
    communicator: Arc<Communicator>,
    stream: OnceLock<OwnStream>,
    /// The same group on the CPU.
    host: Box<dyn Backend>,
}

/// A call's buffers as NCCL gets them.
#[derive(Default)]
struct Placement<'a> {
    /// The streams of those that are on the device.
    streams: Vec<StreamRef<'a>>,
    staged: Vec<Staged<'a>>,
}

impl<'a> Placement<'a> {
    /// A host buffer gets a stand-in, which is a copy if the call `reads` it.
    fn place(
        &mut self,
        view: View<'_>,
        reads: bool,
        stream: &'a OwnStream,
    ) -> Result<Region, Fault> {
        match (StreamRef::of(view), view.host()) {
            _ if view.size() == 0 => Ok(Region::default()),
            (Some((region, stream)), _) => {
                self.streams.extend(Some(stream).filter(|stream| !self.streams.contains(stream)));
                Ok(region)
            }
            (None, bytes) => {
                let staged = Staged::new(stream, view.size())?;
                bytes.filter(|_| reads).map_or(Ok(()), |bytes| staged.upload(bytes))?;
                let region = staged.region;
                self.staged.push(staged);
                Ok(region)
            }
        }
    }
}

fn is_on_device(view: View<'_>) -> bool {
    view.location() != Location::Host
}

impl NcclBackend {
    pub(crate) fn boxed(
        job: Job,
        id: Option<UniqueId>,
        group: Arc<GroupState>,
        host: Box<dyn Backend>,
    ) -> Box<dyn Backend> {
        Box::new(Self {
            communicator: Communicator::new(job.gpu.clone(), group),
            job,
            id,
            stream: OnceLock::new(),
            host,
        })
    }

    fn guarded(
        &self,
        deadline: &mut Deadline,
        call: impl FnOnce(&mut Deadline) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        call(deadline).map_err(|fault| self.communicator.fail(deadline.call_id, fault))
    }

    /// Earlier calls have their own deadlines, so this one's counts from their end.
    fn await_earlier(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.communicator.drain(Duration::MAX).inspect(|()| deadline.restart())
    }

    fn stream(&self) -> Result<&OwnStream, Fault> {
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
    /// They go onto the first buffer's stream if they can. If a buffer is staged, or this is a
    /// queued closure, they go onto the group's, and are waited for.
    fn launch(
        &self,
        steps: &[Step],
        placement: &Placement<'_>,
        peers: Peers,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let Some(own) = (!steps.is_empty()).then(|| self.stream()).transpose()? else {
            return Ok(());
        };
        let is_awaited = !placement.staged.is_empty() || queue::is_in_closure();
        // A non-blocking communicator launches from a thread of its own, to which the per-thread
        // stream would mean another one.
        let theirs =
            placement.streams.iter().copied().find(|&stream| stream != StreamRef::PER_THREAD);
        let lead = theirs.filter(|_| !is_awaited).unwrap_or(own.borrow());
        let others = || placement.streams.iter().copied().filter(|&stream| stream != lead);
        let launched = self.guarded(deadline, |deadline| {
            if is_awaited {
                self.await_earlier(deadline)?;
            }
            others().try_for_each(|stream| Mark::new(&self.job.gpu, stream)?.hold_back(lead))?;
            // SAFETY: a caller frees a buffer in the order of its stream, which is this one or is
            // held back for it. Or the steps are over, or aborted, before the borrow ends.
            let end = unsafe { self.communicator.submit(steps, lead, &peers, deadline) }?;
            if is_awaited {
                return self.communicator.wait_for(&end, &peers, deadline);
            }
            others().try_for_each(|stream| end.hold_back(stream))?;
            self.communicator.entrust(end, peers, deadline);
            Ok(())
        });
        // In case the abort takes longer than the caller has waited for it.
        if launched.is_err()
            && let Ok(end) = Mark::new(&self.job.gpu, lead)
        {
            others().for_each(|stream| _ = end.hold_back(stream));
        }
        launched
    }

    fn run(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        let group = &self.communicator.group;
        let stream = self.stream()?;
        let shape = Shape { rank: group.rank(), size: group.size(), unit: call.unit() };
        let Call { collective, input, output, .. } = call;
        let (reads, writes) = plan::uses(collective, shape.rank);
        let mut placement = Placement::default();
        let source = match input {
            Some(input) if reads => Some(placement.place(input, true, stream)?),
            Some(_) => Some(Region::default()),
            None => None,
        };
        let target = match input {
            Some(_) if writes => placement.place(output.view(), false, stream)?,
            Some(_) => Region::default(),
            None => placement.place(output.view(), reads, stream)?,
        };
        self.launch(&plan::steps(collective, shape, source, target), &placement, None, deadline)?;
        if writes
            && let Some(staged) = placement.staged.iter().find(|staged| staged.region == target)
            && let Some(bytes) = output.host()
        {
            staged.download(bytes)?;
        }
        Ok(())
    }

    fn vet_device(&self, view: View<'_>) -> Result<(), Refusal> {
        match view.location() {
            Location::Device { ordinal: FOREIGN, .. } => Err(Refusal::Invalid("the buffer is not in its device's primary context; make it with `CudaContext::new`".into())),
            Location::Device { ordinal, .. } if ordinal != self.job.ordinal => {
                Err(Refusal::Invalid(format!(
                    "the buffer is on device {ordinal}, and the group on device {}; see the builder's `device`",
                    self.job.ordinal
                )))
            }
            _ => Ok(()),
        }
    }
}

/// Why NCCL cannot carry a message that goes with others between devices.
fn obstacle(message: &Message<'_>) -> Option<&'static str> {
    match message {
        _ if !is_on_device(message.view()) => {
            Some("NCCL cannot send host and device buffers together; make two calls")
        }
        Message { tag: 1.., .. } => {
            Some("NCCL has no tags; messages between devices need tag 0, and match in order")
        }
        Message { peer: None, .. } => {
            Some("NCCL cannot receive from any rank; announce the sender in a host message")
        }
        Message { payload: Payload::RecvUpTo(_), .. } => {
            Some("NCCL cannot receive a shorter message; announce the length in a host message")
        }
        _ => None,
    }
}

impl Backend for NcclBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "nccl", device_buffers: true, shrink: true, vets: true }
    }

    fn vet(&self, request: Intent<'_>) -> Result<(), Refusal> {
        let obstacle = match request {
            Intent::Collective { collective, input, output } => {
                let views = || input.into_iter().chain([output]);
                views().try_for_each(|view| self.vet_device(view))?;
                let lacking = plan::lacking(collective).filter(|_| views().any(is_on_device));
                lacking.map(|reducer| format!("NCCL has no {} of {}; use another type, or host buffers", reducer.op(), reducer.dtype()))
            }
            Intent::Transfer(messages) if messages.iter().any(|message| is_on_device(message.view())) => {
                messages.iter().try_for_each(|message| self.vet_device(message.view()))?;
                messages.iter().find_map(obstacle).map(str::to_owned)
            }
            Intent::Post(message) if is_on_device(message.view()) => {
                Some("NCCL's sends and receives block each other unless they are issued together; use `batch`, which does not wait for the device".into())
            }
            _ => None,
        };
        obstacle.map_or(Ok(()), |obstacle| Err(Refusal::Unsupported(obstacle)))
    }

    fn hand_off(&self) -> Option<Box<dyn Handoff>> {
        Some(Box::new(StreamHandoff::new(self.communicator.clone())))
    }

    fn transport_to(&self, _: usize) -> &'static str {
        "NCCL"
    }

    fn connect(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        // This names a rank that is missing, as NCCL could not.
        self.host.connect(deadline)?;
        let id = self.id.map_or_else(|| self.share_id(deadline), Ok)?;
        let _ = self.stream.set(OwnStream::new(&self.job.gpu)?);
        self.communicator.open(&id, self.job.stack_size, deadline)
    }

    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        match call.collective {
            Collective::Barrier => {
                self.synchronize(deadline).and_then(|()| self.host.execute(call, deadline))
            }
            collective if plan::lacking(collective).is_some() => self.host.execute(call, deadline),
            _ => self.run(call, deadline),
        }
    }

    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault> {
        if !messages.iter().any(|message| is_on_device(message.view())) {
            return self.host.transfer(messages, deadline);
        }
        let (mut placement, mut steps) = (Placement::default(), Vec::new());
        for message in messages.iter_mut() {
            let (view, peer) = (message.view(), message.peer.expect("it was vetted"));
            let buffer = placement.place(view, false, self.stream()?)?;
            let is_send = matches!(message.payload, Payload::Send(_));
            message.status = (!is_send).then(|| Status::new(peer, message.tag, view.count()));
            steps.push(if is_send {
                Step::Send { buffer, peer }
            } else {
                Step::Recv { buffer, peer }
            });
        }
        steps.retain(|step| !plan::is_empty(step));
        let peers = messages.iter().filter_map(|message| message.peer).collect();
        self.launch(&steps, &placement, Some(peers), deadline)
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

    fn subgroup(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        Self::boxed(self.job.clone(), None, state.clone(), self.host.subgroup(state))
    }

    fn synchronize(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.guarded(deadline, |deadline| self.await_earlier(deadline))
    }

    fn flush(&self, limit: Duration) {
        let started = Instant::now();
        if let Err(fault) = self.communicator.drain(limit) {
            self.communicator.diagnose(Op::Close.into(), &fault);
        }
        self.host.flush(limit.saturating_sub(started.elapsed()));
    }

    fn close(&self) {
        self.host.close();
        self.communicator.await_end();
    }
}
