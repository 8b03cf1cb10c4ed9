//! Sends and receives that own their buffers and progress by themselves.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::pickup::Pickup;
use super::work::{Kind, Slot};
use super::{Group, ProcessGroup};
use crate::backend::{Arrival, Deadline, Intent, Pattern, Posted, Start, Ticket};
use crate::buffer::{Held, Input};
use crate::call::{Channel, Message, Op, Payload};
use crate::failure::Fault;
use crate::log::{Ending, Labels};
use crate::{Buffer, BufferMut, Error, Result, Status, TransferError, Work};

impl ProcessGroup {
    /// Starts a [`send`](Self::send) that progresses by itself. The work gives the buffer back,
    /// after a failure too.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let sending = pg.isend(vec![7u8; 1024], (pg.rank() + 1) % 3, 0);
    /// pg.recv(&mut [0u8; 1024], (pg.rank() + 2) % 3, 0)?;
    /// assert_eq!(sending.wait()?.len(), 1024);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails as [`send`](Self::send) does.
    pub fn isend<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        dst: usize,
        tag: u32,
    ) -> Work<B, TransferError<B>> {
        let slot = Slot::new();
        let result = slot.clone();
        let done = move |buffer, outcome: Result<Arrival>| {
            result.fill(Ok(match outcome {
                Ok(_) => Ok(buffer),
                Err(error) => Err(TransferError { error, buffer }),
            }));
        };
        let posting = Posting::send(buffer, dst, tag);
        let reclaim = posting.reclaim();
        let ticket = posting.post(&self.handle.0, self.terms(Op::Isend, None), done);
        Work::new(slot, self.clone(), ticket.map_or(Kind::Refused, |it| Kind::Posted(it, reclaim)))
    }

    /// Starts a [`recv`](Self::recv) that progresses by itself. The work gives the buffer back,
    /// after a failure too, and can be [cancelled](Work::cancel) until a message matches it.
    ///
    /// The deadline counts from now, so post a standing receive on a handle that has
    /// [none](Self::with_timeout). It is safe to await under a timeout; for `select!`, see [`Work`].
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let receiving = pg.irecv(vec![0u8; 2], (pg.rank() + 2) % 3, 0);
    /// pg.send(b"hi", (pg.rank() + 1) % 3, 0)?;
    /// let (greeting, _status) = receiving.wait()?;
    /// assert_eq!(greeting, b"hi");
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails as [`recv`](Self::recv) does, or with `Cancelled`.
    pub fn irecv<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        src: usize,
        tag: u32,
    ) -> Work<(B, Status), TransferError<B>> {
        self.post_receive(buffer, Some(src), tag, None)
    }

    /// [`irecv`](Self::irecv) from whichever rank sends first.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let receiving = pg.irecv_any([0u8; 2], 0);
    /// pg.send(b"hi", (pg.rank() + 1) % 3, 0)?;
    /// assert_eq!(receiving.wait()?.1.source, (pg.rank() + 2) % 3);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails as [`recv_any`](Self::recv_any) does, or with `Cancelled`.
    pub fn irecv_any<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        tag: u32,
    ) -> Work<(B, Status), TransferError<B>> {
        self.post_receive(buffer, None, tag, None)
    }

    /// Posts a receive from `src`, or from any rank. With a `start`, the deadline counts from that
    /// moment: PyTorch counts it from the wait.
    #[doc(hidden)]
    pub fn post_receive<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        src: Option<usize>,
        tag: u32,
        start: Option<Start>,
    ) -> Work<(B, Status), TransferError<B>> {
        let bytes_of =
            |(buffer, _): (B, Status)| Input::of(&buffer).view().host().map(<[u8]>::to_vec);
        let pickup = Pickup::new(&self.handle.0, bytes_of);
        let own = pickup.clone();
        let done = move |buffer, outcome: Result<Arrival>| {
            own.received.lock().buffer = outcome.as_ref().ok().copied();
            own.slot.fill(Ok(match outcome {
                Ok(arrival) => Ok((buffer, arrival.status())),
                Err(error) => Err(TransferError { error, buffer }),
            }));
            own.settle();
        };
        let posting = Posting::receive(buffer, src, tag);
        let reclaim = posting.reclaim();
        let ticket = posting.post(&self.handle.0, self.terms(Op::Irecv, start), done);
        ticket.inspect(|&ticket| pickup.note_posted(ticket));
        let kind = ticket.map_or(Kind::Refused, |ticket| Kind::Posted(ticket, reclaim));
        Work::new(pickup.slot.clone(), self.clone(), kind).claiming(pickup.claim(false))
    }

    pub(super) fn terms(&self, op: Op, start: Option<Start>) -> Terms {
        Terms { op, timeout: self.timeout, start, labels: Labels::current() }
    }
}

/// What a transfer takes from the call that posts it.
#[derive(Clone)]
pub(super) struct Terms {
    op: Op,
    timeout: Duration,
    start: Option<Start>,
    labels: Labels,
}

impl Terms {
    pub(super) fn site(&self, group: &Group) -> String {
        group.site_with(self.op.into(), &self.labels)
    }
}

/// A transfer that is about to be posted, with the buffer that its message points into.
pub(super) struct Posting<B> {
    message: Message<'static>,
    held: Arc<Mutex<Option<Held<B>>>>,
}

impl<B: Send + 'static> Posting<B> {
    pub(super) fn send(buffer: B, dst: usize, tag: u32) -> Self
    where
        B: Buffer,
    {
        // SAFETY: the view goes into a `Posted`, which lends it out only until the buffer is
        // released.
        let (held, view) = unsafe { Held::for_reading(buffer) };
        Self {
            message: Message::new(Some(dst), tag, Payload::Send(view)),
            held: Arc::new(Some(held).into()),
        }
    }

    pub(super) fn receive(buffer: B, src: Option<usize>, tag: u32) -> Self
    where
        B: BufferMut,
    {
        // SAFETY: as for a send.
        let (held, view) = unsafe { Held::for_writing(buffer) };
        Self {
            message: Message::new(src, tag, Payload::Recv(view)),
            held: Arc::new(Some(held).into()),
        }
    }

    /// Makes this the transfer of an object's header.
    pub(super) fn header(mut self) -> Self {
        self.message.payload = match self.message.payload {
            Payload::Send(view) => Payload::Send(view.into_object()),
            Payload::Recv(view) | Payload::RecvUpTo(view) => Payload::Recv(view.into_object()),
        };
        self
    }

    /// Makes this the transfer of an object's bytes.
    pub(super) fn body(mut self) -> Self {
        self.message.channel = Channel::Object;
        self
    }

    /// What takes the buffer back in a forked child.
    fn reclaim(&self) -> Box<dyn Fn(Error) -> Option<TransferError<B>> + Send + Sync> {
        let held = self.held.clone();
        Box::new(move |error| {
            let (buffer, _) = held.try_lock()?.take()?.release();
            Some(TransferError { error, buffer })
        })
    }

    /// Hands the transfer to the backend. If it is refused, `done` is called at once and there is no ticket.
    pub(super) fn post(
        self,
        group: &Arc<Group>,
        terms: Terms,
        done: impl FnOnce(B, Result<Arrival>) + Send + 'static,
    ) -> Option<Ticket> {
        let (Self { message, held }, op) = (self, terms.op);
        let accepted = group
            .check_usable_unreported(op)
            .and_then(|()| group.check_message(op, &message))
            .and_then(|()| group.vet(op, || Intent::Post(&message)));
        let release = move || held.lock().take().map(Held::release);
        if let Err(error) = accepted {
            done(release()?.0, Err(error));
            return None;
        }
        let mut deadline =
            Deadline::new(op.into(), terms.timeout).posted().counted_from(terms.start.clone());
        if !message.payload.is_send() {
            deadline.receive_from(message.peer);
        }
        let span = group.span_of(op, std::slice::from_ref(&message));
        let entry = group.record(op, &message);
        let (channel, dtype, pattern) =
            (message.channel, message.view().dtype(), Pattern::of(&message));
        let (own, unit) = (group.clone(), message.view().unit());
        let complete = move |outcome: Result<Status, Fault>, time| {
            let bytes = outcome.as_ref().ok().map(|status| status.len * unit);
            own.state.log.end(entry, Ending { bytes, has_blocked: false });
            drop(span);
            let Some((buffer, is_valid)) = release() else { return };
            let site = || terms.site(&own);
            let outcome = match outcome {
                Ok(Status { source, tag, len }) if is_valid => {
                    Ok(Arrival { source, channel, tag, dtype, count: len, time })
                }
                Ok(_) => Err(Group::invalid_data(&site())),
                Err(Fault::Cancelled) => Err(Error::Cancelled {
                    message: format!("{}: the receive was cancelled", site()),
                }),
                Err(_) => Err(own.failure(&site(), pattern)),
            };
            done(buffer, outcome);
        };
        // SAFETY: `complete` keeps the buffer that the message points into. Only `reclaim` could take
        // it away, and `reclaim` runs only in a forked child, where no backend runs.
        let posted = unsafe { Posted::new(message, Box::new(complete)) };
        Some(group.backend.post(posted, deadline))
    }
}
