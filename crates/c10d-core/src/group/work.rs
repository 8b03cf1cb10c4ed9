//! The handle on a call that runs in the background.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, panic, thread};

use parking_lot::{Condvar, Mutex};

use super::claim::Claim;
use crate::backend::Ticket;
use crate::{Error, ProcessGroup};

/// The result of [`enqueue`](ProcessGroup::enqueue), [`isend`](ProcessGroup::isend) or
/// [`irecv`](ProcessGroup::irecv), once it is there.
///
/// Wait for it, poll it, or `.await` it on any executor. The work goes on by itself, and dropping
/// or forgetting the handle only detaches it. The handle keeps its group open.
///
/// The exceptions are an `irecv` that has been awaited, and any [`irecv_object`](ProcessGroup::irecv_object).
/// Dropping one, as a timeout does, withdraws it and loses nothing: a message that it has got, or
/// begun to get, goes back to the front of its queue. A `select!` may drop a branch that it has
/// never polled, so write `async { pg.irecv(..).await }` there, which posts nothing until then.
#[must_use = "dropping a `Work` detaches it, and discards its result"]
pub struct Work<T, E = Error> {
    // Declared first, so that it is dropped while the group is still open.
    claim: Claim,
    slot: Arc<Slot<T, E>>,
    group: ProcessGroup,
    kind: Kind<E>,
}

pub(crate) enum Kind<E> {
    /// A queued closure. The function converts the error of a wait that could never end.
    Queued(fn(Error) -> E),
    /// A posted transfer. The closure takes its buffer back in a forked child, where the transfer
    /// never ends.
    Posted(Ticket, Box<dyn Fn(Error) -> Option<E> + Send + Sync>),
    /// Refused before it started.
    Refused,
}

/// Where the result is left.
pub(crate) struct Slot<T, E> {
    state: Mutex<State<T, E>>,
    filled: Condvar,
}

enum State<T, E> {
    Pending(Option<Waker>),
    Done(thread::Result<Result<T, E>>),
    /// An object, which the thread that takes it will decode.
    Encoded(Box<dyn FnOnce() -> Result<T, E> + Send>),
    Taken,
}

impl<T, E> Slot<T, E> {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State::Pending(None)), filled: Condvar::new() })
    }

    pub(crate) fn fill(&self, outcome: thread::Result<Result<T, E>>) {
        self.set(State::Done(outcome));
    }

    pub(super) fn fill_encoded(&self, decode: impl FnOnce() -> Result<T, E> + Send + 'static) {
        self.set(State::Encoded(Box::new(decode)));
    }

    pub(super) fn wait_for(&self, limit: Duration) {
        self.filled.wait_while_for(&mut self.state.lock(), State::is_pending, limit);
    }

    /// Takes the result of a receive that has ended, as the bytes of its buffer if it has filled one.
    pub(super) fn withdraw(&self, bytes_of: fn(T) -> Option<Vec<u8>>) -> Poll<Option<Vec<u8>>> {
        let ended = match &mut *self.state.lock() {
            State::Pending(_) => return Poll::Pending,
            state => std::mem::replace(state, State::Taken),
        };
        Poll::Ready(match ended {
            State::Done(Ok(Ok(received))) => bytes_of(received),
            _ => None,
        })
    }

    fn set(&self, state: State<T, E>) {
        let before = std::mem::replace(&mut *self.state.lock(), state);
        self.filled.notify_all();
        if let State::Pending(Some(waker)) = before {
            waker.wake();
        }
    }
}

impl<T, E> State<T, E> {
    fn is_pending(&mut self) -> bool {
        matches!(self, Self::Pending(_))
    }
}

impl<T, E> Work<T, E> {
    pub(crate) fn new(slot: Arc<Slot<T, E>>, group: ProcessGroup, kind: Kind<E>) -> Self {
        Self { claim: Claim::default(), slot, group, kind }
    }

    pub(super) fn claiming(self, claim: Claim) -> Self {
        Self { claim, ..self }
    }

    /// Waits for the result.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let work = pg.enqueue(|pg| pg.all_gather_object(&pg.rank()));
    /// assert_eq!(work.wait()?, [0, 1, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// Whatever the work failed with; or [`Error::InvalidArgument`] if a queued closure waits for
    /// one that is queued behind it.
    ///
    /// # Panics
    ///
    /// If the queued closure panicked, with its payload.
    pub fn wait(mut self) -> Result<T, E> {
        self.claim.is_armed = false;
        if let Some(refusal) = self.refusal() {
            return Err(refusal);
        }
        self.drive(None);
        let mut state = self.slot.state.lock();
        self.slot.filled.wait_while(&mut state, State::is_pending);
        self.take(&mut state)
    }

    /// Waits for at most `timeout`, and tells whether the work has ended. Running out of time
    /// harms neither the work nor the group.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let work = pg.enqueue(|pg| pg.barrier());
    /// while !work.wait_timeout(std::time::Duration::from_secs(1)) {
    ///     eprintln!("still waiting");
    /// }
    /// assert!(work.is_completed());
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let until = Instant::now().checked_add(timeout);
        self.drive(until);
        let left =
            until.map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
        self.slot.wait_for(left);
        self.is_completed()
    }

    /// Whether the work has ended, well or badly, so that [`wait`](Self::wait) will not block.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let receiving = pg.irecv([0u8], (pg.rank() + 2) % 3, 0);
    /// assert!(!receiving.is_completed());
    /// pg.barrier()?;
    /// pg.send(&[1u8], (pg.rank() + 1) % 3, 0)?;
    /// assert_eq!(receiving.wait()?.0, [1]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn is_completed(&self) -> bool {
        !self.slot.state.lock().is_pending()
    }

    /// Withdraws a receive that no message has matched yet, and tells whether it did.
    ///
    /// The work then ends with [`Error::Cancelled`] and gives its buffer back. Sends and queued
    /// closures cannot be cancelled.
    ///
    /// ```
    /// # use c10d::Error;
    /// # c10d::run_on_threads(3, |pg| {
    /// let receiving = pg.irecv_any(vec![0u8; 1024], 0);
    /// assert!(receiving.cancel());
    /// let (error, buffer) = receiving.wait().unwrap_err().into_parts();
    /// assert!(matches!(error, Error::Cancelled { .. }) && buffer.len() == 1024);
    /// # pg.barrier()?;
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn cancel(&self) -> bool {
        let Kind::Posted(ticket, _) = self.kind else { return false };
        self.group.live_backend().is_some_and(|backend| backend.cancel(ticket))
    }

    fn take(&self, state: &mut State<T, E>) -> Result<T, E> {
        let outcome = match std::mem::replace(state, State::Taken) {
            State::Done(outcome) => outcome,
            State::Encoded(decode) => return decode(),
            _ => panic!("a `Work` was used after it had given its result"),
        };
        if !matches!(outcome, Ok(Ok(_))) {
            self.group.note_reported();
        }
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    fn drive(&self, until: Option<Instant>) {
        if let Kind::Posted(mut ticket, _) = self.kind
            && let Some(backend) = self.group.live_backend()
        {
            backend.drive(ticket, until);
            while let Some(latest) = self.claim.latest().filter(|&latest| latest != ticket) {
                ticket = latest;
                backend.drive(ticket, until);
            }
        }
    }

    /// The error for a wait that could never end.
    fn refusal(&self) -> Option<E> {
        match &self.kind {
            _ if self.is_completed() => None,
            Kind::Queued(convert) => {
                self.group.check_can_wait().err().filter(|_| !self.is_completed()).map(convert)
            }
            Kind::Posted(_, reclaim) => self.group.check_process().err().and_then(reclaim),
            Kind::Refused => None,
        }
    }
}

impl<T, E> Future for Work<T, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(refusal) = self.refusal() {
            return Poll::Ready(Err(refusal));
        }
        let work = self.get_mut();
        let mut state = work.slot.state.lock();
        work.claim.is_armed = state.is_pending();
        match &mut *state {
            State::Pending(waker) => {
                *waker = Some(context.waker().clone());
                Poll::Pending
            }
            state => Poll::Ready(work.take(state)),
        }
    }
}

impl<T, E> fmt::Debug for Work<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("completed", &self.is_completed()).finish_non_exhaustive()
    }
}
