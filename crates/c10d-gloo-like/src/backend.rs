//! The `Backend` of one group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::Status;
use c10d_core::backend::{Backend, Capabilities, Completion, GroupState, Ticket, Watch};
use c10d_core::call::{Buffers, Call, Channel, Message, Op, Payload, Stamp};
use c10d_core::failure::{Cause, Fault};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::collectives::{InOut, Islands, Runner, Sizes};
use crate::context::Mesh;
use crate::formation;
use crate::messaging::{Address, Buffer, Endpoint, Lane, Order};
use crate::shm::Table;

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
    islands: Islands,
    table: Option<Table>,
    runner: Runner,
}

impl CpuBackend {
    pub(crate) fn boxed(endpoint: Arc<Endpoint>, group: Arc<GroupState>) -> Box<dyn Backend> {
        endpoint.open_group(&group);
        Box::new(Self { endpoint, group, formed: Mutex::new(None) })
    }

    fn order<'a>(&self, message: Message<'a>) -> Order<'a> {
        let (identity, dtype) = (&self.group.identity, message.view().dtype());
        let lane = match message.channel {
            Channel::User => Lane::User,
            Channel::Object => Lane::Object,
        };
        let buffer = match message.payload {
            Payload::Send(view) => Buffer::Send(view.host().expect(ON_HOST)),
            Payload::Recv(view) => Buffer::Recv(view.host().expect(ON_HOST)),
            Payload::RecvUpTo(view) => Buffer::RecvUpTo(view.host().expect(ON_HOST)),
        };
        let (peer, address) = (
            message.peer.map(|rank| identity.members[rank]),
            Address { group: identity.id, lane, tag: message.tag },
        );
        Order { peer, address, stamp: Stamp::message(dtype), unit: dtype.size(), buffer }
    }
}

impl Backend for CpuBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "gloo", device_buffers: false, shrink: true, vets: false }
    }

    fn transport_to(&self, rank: usize) -> &'static str {
        let is_near =
            |formed: &Formed| formed.islands.neighbours(self.group.rank()).contains(&rank);
        if self.formed.lock().as_ref().is_some_and(is_near) { "shared memory" } else { "TCP" }
    }

    fn connect(&self, watch: &mut Watch) -> Result<(), Fault> {
        let (endpoint, group, is_first) =
            (&self.endpoint, &self.group, watch.subject.op == Op::Init);
        let mut formed = self.formed.lock();
        let (islands, table) = formation::form(&mut Mesh {
            endpoint,
            group,
            watch,
            table: None,
            lane: Lane::Setup,
            stamp: Stamp::default(),
            unit: 1,
        })?;
        if is_first {
            endpoint.start_progress(table.as_ref().map(|table| table.share_lifelines(endpoint)))?;
        }
        let runner =
            Runner::new(endpoint.directory.choices.clone(), Sizes::for_group(group.size()));
        *formed = Some(Formed { islands, table, runner });
        Ok(())
    }

    fn execute(&self, call: Call<'_>, watch: &mut Watch) -> Result<(), Fault> {
        let mut formed = self.formed.lock();
        let Formed { islands, table, runner } = formed.as_mut().ok_or(Fault::Poisoned)?;
        let unit = call.buffers.input().dtype().size();
        let data = match call.buffers {
            Buffers::InPlace(buffer) => InOut::InPlace(buffer.host().expect(ON_HOST)),
            Buffers::Apart(input, output) => {
                InOut::Apart(input.host().expect(ON_HOST), output.host().expect(ON_HOST))
            }
        };
        let (endpoint, group) = (&self.endpoint, &self.group);
        let mut mesh = Mesh {
            endpoint,
            group,
            watch,
            table: table.as_mut(),
            lane: Lane::Collective,
            stamp: call.stamp,
            unit,
        };
        runner.run(&mut mesh, islands, call.collective, data, unit)
    }

    fn transfer(&self, messages: &mut [Message<'_>], watch: &mut Watch) -> Result<(), Fault> {
        if let [message] = messages {
            let (peer, unit) = (message.peer, message.view().dtype().size());
            let len = self.endpoint.express(&self.group, &mut self.order(message.reborrow()));
            if let Some((peer, len)) = peer.zip(len) {
                let status = Status::new(peer, message.tag, len.checked_div(unit).unwrap_or(0));
                message.status = (!matches!(message.payload, Payload::Send(_))).then_some(status);
                return Ok(());
            }
        }
        let mut received = SmallVec::<[(usize, usize); 8]>::new();
        let orders = messages.iter_mut().map(|message| self.order(message.reborrow()));
        self.endpoint
            .run(&self.group, watch, orders, |source, len| received.push((source, len)))?;
        for (message, (source, len)) in messages
            .iter_mut()
            .zip(received)
            .filter(|(message, _)| !matches!(message.payload, Payload::Send(_)))
        {
            message.status = Some(Status::new(source, message.tag, len));
        }
        Ok(())
    }

    fn post(&self, message: Message<'static>, watch: Watch, done: Completion) -> Ticket {
        self.endpoint.post(&self.group, self.order(message), watch, done)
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
    fn synchronize(&self, _: &mut Watch) -> Result<(), Fault> {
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
