//! The `Backend` of one group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::Status;
use c10d_core::backend::{Backend, Capabilities, Deadline, GroupState, Posted, Ticket};
use c10d_core::call::{Call, Channel, Message, Op, Stamp};
use c10d_core::failure::{Cause, Fault};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::board::Seat;
use crate::collectives::{InOut, Runner, Sizes};
use crate::context::CallContext;
use crate::formation;
use crate::messaging::{Endpoint, ON_HOST, Transfer};

#[derive(Debug)]
pub(crate) struct CpuBackend {
    endpoint: Arc<Endpoint>,
    group: Arc<GroupState>,
    /// `None` before the members have connected, and after the group is closed.
    formed: Mutex<Option<Formed>>,
}

#[derive(Debug)]
struct Formed {
    seat: Option<Seat>,
    runner: Runner,
}

impl CpuBackend {
    pub(crate) fn boxed(endpoint: Arc<Endpoint>, group: Arc<GroupState>) -> Box<dyn Backend> {
        endpoint.open_group(&group);
        Box::new(Self { endpoint, group, formed: Mutex::new(None) })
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
        let endpoint = &self.endpoint;
        let group = &self.group;
        let is_world = deadline.call_id.op == Op::Init;
        let mut formed = self.formed.lock();
        let (hosts, seat) = formation::form(&CallContext::new(
            endpoint,
            group,
            deadline,
            Channel::Setup,
            Stamp::default(),
            1,
        ))?;
        if is_world {
            let lifeline = seat.as_ref().map(|seat| seat.share_lifelines(&endpoint.rank));
            endpoint.start_progress(lifeline)?;
        }
        let sizes = match endpoint.rank.peers.are_on_one_host(&group.identity.members) {
            true => Sizes::on_one_host(group.size()),
            false => Sizes::across_hosts(group.size()),
        };
        let runner = Runner::new(hosts, endpoint.rank.choices.clone(), sizes);
        *formed = Some(Formed { seat, runner });
        Ok(())
    }

    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        let mut formed = self.formed.lock();
        let Formed { seat, runner } = formed.as_mut().ok_or(Fault::Poisoned)?;
        let unit = call.unit();
        let output = call.output.host().expect(ON_HOST);
        let data = match call.input {
            Some(input) => InOut::Apart(input.host().expect(ON_HOST), output),
            None => InOut::InPlace(output),
        };
        let Self { endpoint, group, .. } = self;
        let context =
            CallContext::new(endpoint, group, deadline, Channel::Collective, call.stamp, unit);
        context.at_board(seat.as_mut(), |board| {
            runner.run(&context, board, call.collective, data, unit)
        })
    }

    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault> {
        let set_status = |message: &mut Message<'_>, source, len| {
            if !message.payload.is_send() {
                message.status = Some(Status::new(source, message.tag, len));
            }
        };
        if let [message] = messages
            && let Some(peer) = message.peer
        {
            let mut transfer = Transfer::of(&self.group, message.reborrow());
            if let Some(bytes) = self.endpoint.express(&self.group, &mut transfer) {
                let len = bytes.checked_div(message.view().dtype().size()).unwrap_or(0);
                set_status(message, peer, len);
                return Ok(());
            }
        }
        let mut received = SmallVec::<[(usize, usize); 8]>::new();
        let transfers =
            messages.iter_mut().map(|message| Transfer::of(&self.group, message.reborrow()));
        let report = |source, len| received.push((source, len));
        self.endpoint.run(&self.group, deadline, transfers, report)?;
        for (message, (source, len)) in messages.iter_mut().zip(received) {
            set_status(message, source, len);
        }
        Ok(())
    }

    fn post(&self, transfer: Posted, deadline: Deadline) -> Ticket {
        self.endpoint.post(&self.group, transfer, deadline)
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

    fn deliver(&self, deadline: &mut Deadline) -> Result<(), Fault> {
        self.endpoint.deliver(&self.group, deadline)
    }

    fn close(&self) {
        drop(self.formed.lock().take());
        let is_clean = self.group.failure() == Some(&Cause::Closed);
        self.endpoint.close_group(&self.group, is_clean);
    }
}
