//! Sends and receives that own their buffers and progress by themselves.

#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::work::{Slot, Source};
use super::{Group, ProcessGroup};
use crate::backend::{Deadline, Intent, Posted, Start};
use crate::buffer::Held;
use crate::call::{Message, Op, Payload};
use crate::failure::Fault;
use crate::log::Labels;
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
        // SAFETY: the view goes into a `Posted`, which lends it out only until the buffer is
        // released.
        let (held, view) = unsafe { Held::for_reading(buffer) };
        let message = Message::new(Some(dst), tag, Payload::Send(view));
        self.post(Op::Isend, None, held, message, |buffer, _| buffer)
    }

    /// Starts a [`recv`](Self::recv) that progresses by itself. The work gives the buffer back,
    /// after a failure too, and can be [cancelled](Work::cancel) until a message matches it.
    ///
    /// The deadline counts from now, so post a standing receive on a handle that has
    /// [none](Self::with_timeout).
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
        // SAFETY: the view goes into a `Posted`, which lends it out only until the buffer is
        // released.
        let (held, view) = unsafe { Held::for_writing(buffer) };
        let message = Message::new(src, tag, Payload::Recv(view));
        self.post(Op::Irecv, start, held, message, |buffer, status| (buffer, status))
    }

    /// `message` must point into `held`. `output` makes the result of a transfer that succeeded.
    fn post<B, T>(
        &self,
        op: Op,
        start: Option<Start>,
        held: Held<B>,
        message: Message<'static>,
        output: fn(B, Status) -> T,
    ) -> Work<T, TransferError<B>>
    where
        B: Send + 'static,
        T: Send + 'static,
    {
        let group = Arc::clone(&self.handle.0);
        let slot = Slot::new();
        let accepted = group
            .check_usable_unreported(op)
            .and_then(|()| group.check_message(op, &message))
            .and_then(|()| group.vet(op, || Intent::Post(&message)));
        if let Err(error) = accepted {
            slot.fill(Ok(Err(TransferError { error, buffer: held.release().0 })));
            return Work::new(slot, self.clone(), Source::Refused);
        }
        let deadline = Deadline::new(op.into(), self.timeout).posted().counted_from(start);
        let entry = group.record(op, &message);
        let labels = Labels::current();
        let result = slot.clone();
        let held = Arc::new(Mutex::new(Some(held)));
        let held_by_work = held.clone();
        let reclaim = move |error| {
            let (buffer, _) = held_by_work.try_lock()?.take()?.release();
            Some(TransferError { error, buffer })
        };
        let done = move |outcome: Result<Status, Fault>| {
            group.state.log.end(entry, outcome.is_ok());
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
        // SAFETY: `done` keeps the buffer that the message points into. Only `reclaim` could take
        // it away, and `reclaim` runs only in a forked child, where no backend runs.
        let posted = unsafe { Posted::new(message, Box::new(done)) };
        let ticket = self.group().backend.post(posted, deadline);
        Work::new(slot, self.clone(), Source::Posted(ticket, Box::new(reclaim)))
    }
}
