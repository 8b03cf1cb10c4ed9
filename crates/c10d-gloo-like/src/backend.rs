//! The `Backend` of one group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::{
    Arrival, Backend, Capabilities, Deadline, GroupState, Inbox, Patience, Pattern, Posted, Ticket,
};
use c10d_core::call::{Call, Channel, Message, Op, Stamp};
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Status, View, ViewMut};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::board::Seat;
#[cfg(feature = "shm")]
use crate::board::{Caller, Waiting};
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

    // These two are not inlined, so that a small call does not pay for their stack frames.

    #[inline(never)]
    fn run_algorithm(
        &self,
        formed: &mut Formed,
        call: Call<'_>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let Formed { seat, runner } = formed;
        let Self { endpoint, group, .. } = self;
        let unit = call.unit();
        let context =
            CallContext::new(endpoint, group, deadline, Channel::Collective, call.stamp, unit);
        context.at_board(seat.as_mut(), |board| {
            runner.run(&context, board, call.collective, on_host(call.input, call.output), unit)
        })
    }

    #[inline(never)]
    fn run_messages(
        &self,
        messages: &mut [Message<'_>],
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        deadline.begin(&self.group);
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
}

#[inline(always)]
fn on_host<'a>(input: Option<View<'a>>, output: ViewMut<'a>) -> InOut<'a> {
    let output = output.host().expect(ON_HOST);
    match input {
        Some(input) => InOut::Apart(input.host().expect(ON_HOST), output),
        None => InOut::InPlace(output),
    }
}

#[inline]
fn set_status(message: &mut Message<'_>, source: usize, len: usize) {
    if !message.payload.is_send() {
        message.status = Some(Status::new(source, message.tag, len));
    }
}

impl Backend for CpuBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "gloo",
            device_buffers: false,
            shrink: true,
            vets: false,
            publishes_first: true,
        }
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
        if deadline.call_id.op == Op::Shrink {
            endpoint.test_sockets(group, deadline)?;
        }
        let (hosts, seat) = formation::form(&CallContext::new(
            endpoint,
            group,
            deadline,
            Channel::Setup,
            Stamp::default(),
            1,
        ))?;
        // The world is the first group to form, unless it has lost a rank on the way.
        let world_seat = seat.as_ref().filter(|_| is_world);
        endpoint.start_progress(world_seat.map(|seat| seat.share_lifelines(&endpoint.rank)))?;
        let sizes = match endpoint.rank.peers.are_on_one_host(&group.identity.members) {
            true => Sizes::on_one_host(group.size()),
            false => Sizes::across_hosts(group.size()),
        };
        let runner =
            Runner::new(hosts, endpoint.rank.choices.clone(), sizes, endpoint.rank.crew.clone());
        *formed = Some(Formed { seat, runner });
        Ok(())
    }

    fn execute(&self, call: Call<'_>, deadline: &mut Deadline) -> Result<(), Fault> {
        let mut formed = self.formed.lock();
        let formed = formed.as_mut().ok_or(Fault::Poisoned)?;
        #[cfg(feature = "shm")]
        if let Some(seat) = &mut formed.seat
            && let Some(brief) = formed.runner.brief(&call)
        {
            let (collective, stamp) = (&call.collective, &call.stamp);
            let caller =
                Caller { stamp, context: &self.endpoint.rank, group: &self.group, deadline };
            return brief.run(
                &mut Waiting { seat, caller },
                collective,
                on_host(call.input, call.output),
            );
        }
        self.run_algorithm(formed, call, deadline)
    }

    fn transfer(&self, messages: &mut [Message<'_>], deadline: &mut Deadline) -> Result<(), Fault> {
        if let [message] = messages
            && let Some(peer) = message.peer
        {
            // A receive keeps the books while its message is on the way, and a send afterwards.
            if !message.payload.is_send() {
                deadline.begin(&self.group);
            }
            let mut transfer = Transfer::of(&self.group, message.reborrow());
            if let Some(bytes) = self.endpoint.express(&self.group, &mut transfer) {
                let len = bytes / message.view().unit();
                set_status(message, peer, len);
                return Ok(());
            }
        }
        self.run_messages(messages, deadline)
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

    fn inbox(&self) -> &dyn Inbox {
        self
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

impl Inbox for CpuBackend {
    fn peek(&self, pattern: Pattern, patience: Patience<'_>) -> Result<Option<Arrival>, Fault> {
        self.endpoint.peek(&self.group, pattern, patience)
    }

    fn take(
        &self,
        time: u64,
        receive: &mut Message<'_>,
        deadline: &mut Deadline,
    ) -> Result<bool, Fault> {
        self.endpoint.take(
            &self.group,
            time,
            Transfer::of(&self.group, receive.reborrow()),
            deadline,
        )
    }

    fn abandon(&self, ticket: Ticket) {
        self.endpoint.abandon(ticket);
    }

    fn put_back(&self, arrival: Arrival, bytes: Vec<u8>) {
        self.endpoint.put_back(&self.group, arrival, bytes);
    }

    fn tags(&self, source: Option<usize>) -> Vec<u32> {
        self.endpoint.tags(&self.group, source)
    }
}
