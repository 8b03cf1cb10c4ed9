//! Tagged messages between two ranks.

use std::slice;

use smallvec::SmallVec;

use super::spans::CallSpan;
use super::{Group, ProcessGroup};
use crate::backend::{Deadline, Intent, Pattern};
use crate::buffer::{Input, Target};
use crate::call::{Message, Op, Payload, Signature};
use crate::failure::Fault;
use crate::log::{Ending, EntryId, Summary};
use crate::{Buffer, BufferMut, Error, Result, Status};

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
    Send(Input<'a>),
    Recv(Target<'a>),
}

impl<'a> Transfer<'a> {
    /// Sends `buffer` to `dst`.
    pub fn send<B: Buffer + ?Sized>(
        buffer: &'a B,
        dst: impl Into<Option<usize>>,
        tag: u32,
    ) -> Self {
        Self { peer: dst.into(), tag, buffer: Borrowed::Send(Input::of(buffer)) }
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
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// match pg.rank() {
    ///     0 => pg.send(&[1.5f32, 2.5], 1, 7)?,
    ///     1 => assert_eq!(pg.recv(&mut [0f32; 2], 0, 7)?.len, 2),
    ///     _ => {}
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `dst` is not a rank; and [those of any call](Self#errors).
    pub fn send<B: Buffer + ?Sized>(&self, buffer: &B, dst: usize, tag: u32) -> Result<()> {
        let input = Input::of(buffer);
        self.transfer(Op::Send, &mut Message::new(Some(dst), tag, Payload::Send(input.view())))
    }

    /// Fills `buffer` with the next message from rank `src` that has this tag. A message of another
    /// length or element type is a mismatch.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut sum = [0u32];
    /// if pg.rank() > 0 {
    ///     pg.recv(&mut sum, pg.rank() - 1, 0)?;
    /// }
    /// match pg.rank() {
    ///     2 => assert_eq!(sum, [20]),
    ///     rank => pg.send(&[sum[0] + 10], rank + 1, 0)?,
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `src` is not a rank; and [those of any call](Self#errors).
    pub fn recv<B: BufferMut + ?Sized>(
        &self,
        buffer: &mut B,
        src: usize,
        tag: u32,
    ) -> Result<Status> {
        self.receive(Target::of(buffer), Some(src), tag, true)
    }

    /// [`recv`](Self::recv) from whichever rank sends first.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut result = [10 * pg.rank()];
    /// if pg.rank() == 0 {
    ///     for _ in 1..pg.world_size() {
    ///         let status = pg.recv_any(&mut result, 0)?;
    ///         assert_eq!(result, [10 * status.source]);
    ///     }
    /// } else {
    ///     pg.send(&result, 0, 0)?;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// Only [those of any call](Self#errors).
    pub fn recv_any<B: BufferMut + ?Sized>(&self, buffer: &mut B, tag: u32) -> Result<Status> {
        self.receive(Target::of(buffer), None, tag, true)
    }

    /// [`recv`](Self::recv) that accepts a shorter message, and leaves the rest of `buffer` alone.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() == 0 {
    ///     pg.send(b"hello", 1, 0)?;
    /// } else if pg.rank() == 1 {
    ///     let mut room = [0u8; 100];
    ///     let status = pg.recv_up_to(&mut room, 0, 0)?;
    ///     assert_eq!(&room[..status.len], b"hello");
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `src` is not a rank; and [those of any call](Self#errors).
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
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let next = (pg.rank() + 1) % 3;
    /// let previous = (pg.rank() + 2) % 3;
    /// let mut got = [0];
    /// pg.send_recv(&[pg.rank()], next, &mut got, previous, 0)?;
    /// assert_eq!(got, [previous]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if a peer is not a rank; and [those of any call](Self#errors).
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
    ///
    /// ```
    /// # use c10d::Transfer;
    /// # c10d::run_on_threads(3, |pg| {
    /// let (left, right) = (pg.rank().checked_sub(1), Some(pg.rank() + 1).filter(|&it| it < 3));
    /// let own = [pg.rank()];
    /// let mut from_left = [9];
    /// let mut from_right = [9];
    /// pg.batch([
    ///     Transfer::send(&own, left, 0),
    ///     Transfer::send(&own, right, 0),
    ///     Transfer::recv(&mut from_left, left, 0),
    ///     Transfer::recv(&mut from_right, right, 0),
    /// ])?;
    /// assert_eq!((from_left, from_right), ([left.unwrap_or(9)], [right.unwrap_or(9)]));
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if a peer is not a rank; and [those of any call](Self#errors).
    pub fn batch<'a>(
        &self,
        transfers: impl IntoIterator<Item = Transfer<'a>>,
    ) -> Result<Vec<Option<Status>>> {
        let mut transfers: Vec<_> = transfers.into_iter().collect();
        let mut statuses = vec![None; transfers.len()];
        self.run_batch(Op::Batch, &mut transfers, &mut statuses)?;
        Ok(statuses)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn receive(
        &self,
        target: Target<'_>,
        src: Option<usize>,
        tag: u32,
        exact: bool,
    ) -> Result<Status> {
        let (status, is_valid) = target.lend_to(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |view| {
                let payload = if exact { Payload::Recv(view) } else { Payload::RecvUpTo(view) };
                let mut message = Message::new(src, tag, payload);
                self.transfer(Op::Recv, &mut message).map(|()| message.status)
            },
        )?;
        let status = status.expect("a backend sets the status of a completed receive");
        if is_valid { Ok(status) } else { Err(Group::invalid_data(&self.group().site(Op::Recv))) }
    }

    fn run_batch(
        &self,
        op: Op,
        transfers: &mut [Transfer<'_>],
        statuses: &mut [Option<Status>],
    ) -> Result<()> {
        let mut messages = SmallVec::<[Message<'_>; 8]>::new();
        let mut indices = SmallVec::<[usize; 8]>::new();
        for (index, transfer) in transfers.iter_mut().enumerate() {
            if transfer.peer.is_none() {
                continue;
            }
            let payload = match &mut transfer.buffer {
                Borrowed::Send(input) => Payload::Send(input.view()),
                Borrowed::Recv(target) => Payload::Recv(target.lend()),
            };
            messages.push(Message::new(transfer.peer, transfer.tag, payload));
            indices.push(index);
        }
        self.exchange(op, &mut messages)?;
        for (message, index) in messages.into_iter().zip(indices) {
            statuses[index] = message.status;
        }
        let valid = transfers.iter_mut().all(|transfer| match &mut transfer.buffer {
            Borrowed::Send(_) => true,
            Borrowed::Recv(target) => target.validate(),
        });
        if valid { Ok(()) } else { Err(Group::invalid_data(&self.group().site(op))) }
    }

    /// Validates, records and runs one blocking message.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn transfer(&self, op: Op, message: &mut Message<'_>) -> Result<()> {
        let group = self.group();
        group.check_usable(op)?;
        group.check_message(op, message)?;
        group.vet(op, || Intent::Transfer(slice::from_ref(message)))?;
        let _span = CallSpan::enter(|| group.span_of(op, slice::from_ref(message)));
        let mut deadline = Deadline::of_call(op.into(), self.timeout, summarise(op, message));
        if !message.payload.is_send() {
            deadline.receive_from(message.peer);
        }
        if !group.capabilities.publishes_first {
            deadline.start(&group.state);
        }
        let outcome = group.backend.transfer(slice::from_mut(message), &mut deadline);
        deadline.end_message(&group.state, outcome.is_ok().then(|| message.bytes_moved()));
        outcome.map_err(|fault| group.fail_transfer(op, fault, slice::from_ref(message)))
    }

    /// Validates, records and runs blocking messages, all at once.
    pub(super) fn exchange(&self, op: Op, messages: &mut [Message<'_>]) -> Result<()> {
        let group = self.group();
        group.check_usable(op)?;
        for message in messages.iter() {
            group.check_message(op, message)?;
        }
        group.vet(op, || Intent::Transfer(messages))?;
        let _span = CallSpan::enter(|| group.span_of(op, messages));
        let mut deadline = Deadline::new(op.into(), self.timeout);
        if messages.iter().all(|message| !message.payload.is_send()) {
            deadline.receive_from(messages.first().and_then(|message| message.peer));
        }
        let entries: SmallVec<[EntryId; 8]> =
            messages.iter().map(|message| group.record(op, message)).collect();
        let outcome = group.backend.transfer(messages, &mut deadline);
        for (index, (entry, message)) in entries.into_iter().zip(&*messages).enumerate() {
            let bytes = outcome.is_ok().then(|| message.bytes_moved());
            group.state.log.end(entry, Ending { bytes, has_blocked: index == 0 });
        }
        deadline.end(&group.state, outcome.is_ok());
        outcome.map_err(|fault| group.fail_transfer(op, fault, messages))
    }
}

impl Group {
    #[inline]
    pub(super) fn check_message(&self, op: Op, message: &Message<'_>) -> Result<()> {
        if let Some(peer) = message.peer {
            self.check_rank(op, "peer", peer)?;
        }
        self.check_location(op, message.view())
    }

    #[cold]
    fn fail_transfer(&self, op: Op, fault: Fault, messages: &[Message<'_>]) -> Error {
        // Of several receives, it is not known here which one is late.
        match Vec::from_iter(messages.iter().filter_map(Pattern::of))[..] {
            [pattern] => self.fail_awaiting(op.into(), fault, Some(pattern)),
            _ => self.fail(op.into(), fault),
        }
    }

    pub(super) fn record(&self, op: Op, message: &Message<'_>) -> EntryId {
        self.state.log.begin(None, &summarise(op, message))
    }
}

/// A message that has been checked, as the log has it.
#[inline]
fn summarise(op: Op, message: &Message<'_>) -> Summary {
    let op = match (op, &message.payload) {
        (Op::SendRecv | Op::Batch, Payload::Send(_)) => Op::Send,
        (Op::SendRecv | Op::Batch, _) => Op::Recv,
        (op, _) => op,
    };
    let signature = Signature::message(op, message.view().dtype(), message.view().count());
    Summary::message(&signature, message.peer, message.tag)
}
