//! The `Backend` of one group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::Status;
use c10d_core::backend::{Backend, Capabilities, Completion, Deadline, GroupState, Ticket};
use c10d_core::call::{Buffers, Call, Channel, Message, Op, Payload, Stamp};
use c10d_core::failure::{Cause, Fault};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::collectives::{InOut, Runner, Sizes};
use crate::context::CallContext;
use crate::formation;
use crate::messaging::{Buffer, Endpoint, MatchKey, Transfer};
use crate::shm::Seat;

const ON_HOST: &str = "the group lets no device buffer through to this backend";

#[derive(Debug)]
pub(crate) struct CpuBackend {
    endpoint: Arc<Endpoint>,
    group: Arc<GroupState>,
    /// `None` before the members have met, and after the group is closed.
    formed: Mutex<Option<Formed>>,
}

#[derive(Debug)]
struct Formed {
    table: Option<Seat>,
    runner: Runner,
}

impl CpuBackend {
    pub(crate) fn boxed(endpoint: Arc<Endpoint>, group: Arc<GroupState>) -> Box<dyn Backend> {
        endpoint.open_group(&group);
        Box::new(Self { endpoint, group, formed: Mutex::new(None) })
    }

    fn transfer<'a>(&self, message: Message<'a>) -> Transfer<'a> {
        let (identity, dtype) = (&self.group.identity, message.view().dtype());
        let buffer = match message.payload {
            Payload::Send(view) => Buffer::Send(view.host().expect(ON_HOST)),
            Payload::Recv(view) => Buffer::Recv(view.host().expect(ON_HOST)),
            Payload::RecvUpTo(view) => Buffer::RecvUpTo(view.host().expect(ON_HOST)),
        };
        let (peer, key) = (
            message.peer.map(|rank| identity.members[rank]),
            MatchKey { group: identity.id, channel: message.channel, tag: message.tag },
        );
        Transfer { peer, key, stamp: Stamp::message(dtype), unit: dtype.size(), buffer }
    }
}

impl Backend for CpuBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "gloo", device_buffers: false, shrink: true, vets: false }
    }

    fn transport_to(&self, rank: usize) -> &'static str {
        let is_near =
            |formed: &Formed| formed.runner.hosts().neighbours(self.group.rank()).contains(&rank);
        if self.formed.lock().as_ref().is_some_and(is_near) { "shared memory" } else { "TCP" }
    }

    fn connect(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        let (endpoint, group, is_first) =
            (&self.endpoint, &self.group, deadline.call_id.op == Op::Init);
        let mut formed = self.formed.lock();
        let (hosts, table) = formation::form(&mut CallContext {
            endpoint,
            group,
            deadline,
            table: None,
            channel: Channel::Setup,
            stamp: Stamp::default(),
            unit: 1,
        })?;
        if is_first {
            endpoint.start_progress(table.as_ref().map(|table| table.share_lifelines(endpoint)))?;
        }
        let runner =
            Runner::new(hosts, endpoint.peers.choices.clone(), Sizes::for_group(group.size()));
        *formed = Some(Formed { table, runner });
        Ok(())
    }

    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        let mut formed = self.formed.lock();
        let Formed { table, runner } = formed.as_mut().ok_or(Fault::Poisoned)?;
        let unit = call.buffers.input().dtype().size();
        let data = match call.buffers {
            Buffers::InPlace(buffer) => InOut::InPlace(buffer.host().expect(ON_HOST)),
            Buffers::Apart(input, output) => {
                InOut::Apart(input.host().expect(ON_HOST), output.host().expect(ON_HOST))
            }
        };
        let (endpoint, group) = (&self.endpoint, &self.group);
        let mut context = CallContext {
            endpoint,
            group,
            deadline,
            table: table.as_mut(),
            channel: Channel::Collective,
            stamp: call.stamp,
            unit,
        };
        runner.run(&mut context, call.collective, data, unit)
    }

    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault> {
        if let [message] = messages {
            let (peer, unit) = (message.peer, message.view().dtype().size());
            let len = self.endpoint.express(&self.group, &mut self.transfer(message.reborrow()));
            if let Some((peer, len)) = peer.zip(len) {
                let status = Status::new(peer, message.tag, len.checked_div(unit).unwrap_or(0));
                message.status = (!matches!(message.payload, Payload::Send(_))).then_some(status);
                return Ok(());
            }
        }
        let mut received = SmallVec::<[(usize, usize); 8]>::new();
        let transfers = messages.iter_mut().map(|message| self.transfer(message.reborrow()));
        self.endpoint
            .run(&self.group, deadline, transfers, |source, len| received.push((source, len)))?;
        for (message, (source, len)) in messages
            .iter_mut()
            .zip(received)
            .filter(|(message, _)| !matches!(message.payload, Payload::Send(_)))
        {
            message.status = Some(Status::new(source, message.tag, len));
        }
        Ok(())
    }

    fn post(&self, message: Message<'static>, deadline: Deadline, done: Completion) -> Ticket {
        self.endpoint.post(&self.group, self.transfer(message), deadline, done)
    }

    fn drive(&self, ticket: Ticket, until: Option<Instant>) {
        self.endpoint.drive(ticket, until);
    }

    fn cancel(&self, ticket: Ticket) -> bool {
        self.endpoint.cancel(ticket)
    }

    fn subgroup(&self, state: Arc<GroupState>) -> Box<dyn Backend> {
        Self::boxed(self.endpoint.clone(), state)
    }

    /// A call on host memory is complete when it returns.
    fn synchronize(&self, _: &mut Deadline) -> Result<(), Fault> {
        Ok(())
    }

    fn flush(&self, limit: Duration) {
        self.endpoint.flush(self.group.identity.id, limit);
    }

    fn close(&self) {
        drop(self.formed.lock().take());
        self.endpoint.close_group(&self.group, self.group.failure() == Some(&Cause::Closed));
    }
}
