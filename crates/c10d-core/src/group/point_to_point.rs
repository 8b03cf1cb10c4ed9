//! Tagged messages between two ranks.

#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Group, ProcessGroup};
use crate::backend::{Fault, Request};
use crate::call::{Message, Payload};
use crate::context::Labels;
use crate::recorder::Address;
use crate::signature::{Op, Signature};
use crate::view::{Held, Target, View};
use crate::watch::Watch;
use crate::work::{Slot, Source};
use crate::{Buffer, BufferMut, Error, Result, TransferError, Work};

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent the message.
    pub source: usize,
    /// The message's tag.
    pub tag: u32,
    /// The message's length in elements.
    pub len: usize,
}

impl Status {
    #[doc(hidden)]
    pub fn new(source: usize, tag: u32, len: usize) -> Self {
        Self { source, tag, len }
    }
}

/// One send or receive of a [`batch`](ProcessGroup::batch).
///
/// With a peer of `None`, as at the edge of a grid, it does nothing.
#[derive(Debug)]
pub struct Transfer<'a> {
    peer: Option<usize>,
    tag: u32,
    buffer: Borrowed<'a>,
}

#[derive(Debug)]
enum Borrowed<'a> {
    Send(View<'a>),
    Recv(Target<'a>),
}

impl<'a> Transfer<'a> {
    /// Sends `buffer` to `dst`.
    pub fn send<B: Buffer + ?Sized>(
        buffer: &'a B,
        dst: impl Into<Option<usize>>,
        tag: u32,
    ) -> Self {
        Self { peer: dst.into(), tag, buffer: Borrowed::Send(View::of(buffer)) }
    }

    /// Fills `buffer` with a message of exactly its length from `src`.
    pub fn recv<B: BufferMut + ?Sized>(
        buffer: &'a mut B,
        src: impl Into<Option<usize>>,
        tag: u32,
    ) -> Self {
        Self { peer: src.into(), tag, buffer: Borrowed::Recv(Target::of(buffer)) }
    }
}

impl ProcessGroup {
    /// Sends `buffer` to rank `dst`. Messages from one sender with one tag arrive in order.
    ///
    /// It returns once the buffer may be reused. That is before the matching receive if `dst` has
    /// room to hold the message, but a correct program does not count on it: for an exchange, use
    /// [`send_recv`](Self::send_recv).
    pub fn send<B: Buffer + ?Sized>(&self, buffer: &B, dst: usize, tag: u32) -> Result<()> {
        self.exchange(
            Op::Send,
            &mut [Message::new(Some(dst), tag, Payload::Send(View::of(buffer)))],
        )
    }

    /// Fills `buffer` with the next message from rank `src` that has this tag. A message of another
    /// length or element type is a mismatch.
    pub fn recv<B: BufferMut + ?Sized>(
        &self,
        buffer: &mut B,
        src: usize,
        tag: u32,
    ) -> Result<Status> {
        self.receive(Target::of(buffer), Some(src), tag, true)
    }

    /// [`recv`](Self::recv) from whichever rank sends first.
    pub fn recv_any<B: BufferMut + ?Sized>(&self, buffer: &mut B, tag: u32) -> Result<Status> {
        self.receive(Target::of(buffer), None, tag, true)
    }

    /// [`recv`](Self::recv) that accepts a shorter message, and leaves the rest of `buffer` alone.
    pub fn recv_up_to<B: BufferMut + ?Sized>(
        &self,
        buffer: &mut B,
        src: usize,
        tag: u32,
    ) -> Result<Status> {
        self.receive(Target::of(buffer), Some(src), tag, false)
    }

    /// Sends to `dst` and receives from `src` at once, which cannot deadlock in a ring.
    ///
    /// A peer of `None` is the edge of a grid: that half does nothing, and with no `src` there is
    /// no status.
    pub fn send_recv<I, O>(
        &self,
        input: &I,
        dst: impl Into<Option<usize>>,
        output: &mut O,
        src: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<Option<Status>>
    where
        I: Buffer + ?Sized,
        O: BufferMut + ?Sized,
    {
        let mut statuses = [None; 2];
        self.run_batch(
            Op::SendRecv,
            &mut [Transfer::send(input, dst, tag), Transfer::recv(output, src, tag)],
            &mut statuses,
        )?;
        Ok(statuses[1])
    }

    /// Runs several sends and receives at once, and returns when all are complete.
    ///
    /// The result has an entry for each transfer, which is a status if it received something.
    pub fn batch<'a>(
        &self,
        transfers: impl IntoIterator<Item = Transfer<'a>>,
    ) -> Result<Vec<Option<Status>>> {
        let mut transfers: Vec<_> = transfers.into_iter().collect();
        let mut statuses = vec![None; transfers.len()];
        self.run_batch(Op::Batch, &mut transfers, &mut statuses)?;
        Ok(statuses)
    }

    /// Starts a [`send`](Self::send) that progresses by itself. The work gives the buffer back,
    /// after a failure too.
    pub fn isend<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        dst: usize,
        tag: u32,
    ) -> Work<B, TransferError<B>> {
        // SAFETY: `post` releases the buffer only when the backend is done with the message.
        let (held, view) = unsafe { Held::for_reading(buffer) };
        self.post(
            Op::Isend,
            held,
            Message::new(Some(dst), tag, Payload::Send(view)),
            |buffer, _| buffer,
        )
    }

    /// Starts a [`recv`](Self::recv) that progresses by itself. The work gives the buffer back,
    /// after a failure too, and can be [cancelled](Work::cancel) until a message matches it.
    pub fn irecv<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        src: usize,
        tag: u32,
    ) -> Work<(B, Status), TransferError<B>> {
        self.post_receive(buffer, Some(src), tag)
    }

    /// [`irecv`](Self::irecv) from whichever rank sends first.
    pub fn irecv_any<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        tag: u32,
    ) -> Work<(B, Status), TransferError<B>> {
        self.post_receive(buffer, None, tag)
    }

    fn post_receive<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        src: Option<usize>,
        tag: u32,
    ) -> Work<(B, Status), TransferError<B>> {
        // SAFETY: as in `isend`.
        let (held, view) = unsafe { Held::for_writing(buffer) };
        let message = Message::new(src, tag, Payload::Recv(view));
        self.post(Op::Irecv, held, message, |buffer, status| (buffer, status))
    }

    fn receive(
        &self,
        mut target: Target<'_>,
        src: Option<usize>,
        tag: u32,
        exact: bool,
    ) -> Result<Status> {
        let payload =
            if exact { Payload::Recv(target.lend()) } else { Payload::RecvUpTo(target.lend()) };
        let mut messages = [Message::new(src, tag, payload)];
        self.exchange(Op::Recv, &mut messages)?;
        let status = messages[0].status.expect("a backend sets the status of a completed receive");
        if target.settle() {
            Ok(status)
        } else {
            Err(Group::invalid_data(&self.group().site(Op::Recv)))
        }
    }

    fn run_batch(
        &self,
        op: Op,
        transfers: &mut [Transfer<'_>],
        statuses: &mut [Option<Status>],
    ) -> Result<()> {
        let mut messages = SmallVec::<[Message<'_>; 8]>::new();
        let mut places = SmallVec::<[usize; 8]>::new();
        for (place, transfer) in
            transfers.iter_mut().enumerate().filter(|(_, transfer)| transfer.peer.is_some())
        {
            let payload = match &mut transfer.buffer {
                Borrowed::Send(view) => Payload::Send(*view),
                Borrowed::Recv(target) => Payload::Recv(target.lend()),
            };
            messages.push(Message::new(transfer.peer, transfer.tag, payload));
            places.push(place);
        }
        self.exchange(op, &mut messages)?;
        for (message, place) in messages.into_iter().zip(places) {
            statuses[place] = message.status;
        }
        let valid = transfers.iter_mut().all(|transfer| match &mut transfer.buffer {
            Borrowed::Send(_) => true,
            Borrowed::Recv(target) => target.settle(),
        });
        if valid { Ok(()) } else { Err(Group::invalid_data(&self.group().site(op))) }
    }

    /// Validates, records and runs blocking messages.
    pub(super) fn exchange(&self, op: Op, messages: &mut [Message<'_>]) -> Result<()> {
        let group = self.group();
        group.check_usable(op)?;
        messages.iter().try_for_each(|message| group.check_message(op, message))?;
        group.vet(op, Request::Transfer(messages))?;
        let mut watch = Watch::new(op.into(), self.timeout);
        let entries: SmallVec<[usize; 8]> =
            messages.iter().map(|message| group.record(op, message)).collect();
        let outcome = group.backend.transfer(messages, &mut watch);
        entries.into_iter().for_each(|entry| group.recorder.end(entry, outcome.is_ok()));
        outcome.map_err(|fault| group.fail(op.into(), fault))?;
        watch.end(&group.state);
        Ok(())
    }

    fn post<B, T>(
        &self,
        op: Op,
        held: Held<B>,
        message: Message<'static>,
        output: fn(B, Status) -> T,
    ) -> Work<T, TransferError<B>>
    where
        B: Send + 'static,
        T: Send + 'static,
    {
        let (group, slot) = (Arc::clone(&self.handle.0), Slot::new());
        if let Err(error) = group
            .check_usable_later(op)
            .and_then(|()| group.check_message(op, &message))
            .and_then(|()| group.vet(op, Request::Post(&message)))
        {
            slot.fill(Ok(Err(TransferError { error, buffer: held.release().0 })));
            return Work::new(slot, self.clone(), Source::Refused);
        }
        let watch = Watch::new(op.into(), self.timeout).posted();
        let (entry, labels, result) = (group.record(op, &message), Labels::current(), slot.clone());
        let held = Arc::new(Mutex::new(Some(held)));
        let copy = held.clone();
        let reclaim = move |error| {
            Some(TransferError { error, buffer: copy.try_lock()?.take()?.release().0 })
        };
        let done = move |outcome: Result<Status, Fault>| {
            group.recorder.end(entry, outcome.is_ok());
            let Some((buffer, valid)) = held.lock().take().map(Held::release) else { return };
            let site = || group.site_with(op.into(), &labels);
            let error = match outcome {
                Ok(status) if valid => return result.fill(Ok(Ok(output(buffer, status)))),
                Ok(_) => Group::invalid_data(&site()),
                Err(Fault::Cancelled) => {
                    Error::Cancelled { message: format!("{}: the receive was cancelled", site()) }
                }
                Err(_) => group.failure(&site()),
            };
            result.fill(Ok(Err(TransferError { error, buffer })));
        };
        let ticket = self.group().backend.post(message, watch, Box::new(done));
        Work::new(slot, self.clone(), Source::Posted(ticket, Box::new(reclaim)))
    }
}

impl Group {
    fn check_message(&self, op: Op, message: &Message<'_>) -> Result<()> {
        message.peer.map_or(Ok(()), |peer| self.check_rank(op, "peer", peer))?;
        self.check_location(op, message.view())
    }

    fn record(&self, op: Op, message: &Message<'_>) -> usize {
        let op = match (op, &message.payload) {
            (Op::SendRecv | Op::Batch, Payload::Send(_)) => Op::Send,
            (Op::SendRecv | Op::Batch, _) => Op::Recv,
            (op, _) => op,
        };
        let signature = Signature::message(op, message.view().dtype(), message.view().count());
        let address = Address::Message { peer: message.peer, tag: message.tag };
        self.recorder.begin(&self.state.identity, address, signature)
    }
}
