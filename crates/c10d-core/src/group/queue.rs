//! Closures that run on the group's worker.

#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{convert, fmt, mem};

use parking_lot::{Condvar, Mutex};

use super::ProcessGroup;
use super::sequencer::{Task, Turn};
use super::work::{Kind, Slot};
use crate::backend::{Deadline, Handoff, Intent};
use crate::call::Op;
use crate::log::Context;
use crate::{Error, Result, Work};

/// Queues closures that may borrow. See [`ProcessGroup::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    group: ProcessGroup,
    shared: Arc<Shared>,
    // Both are invariant, for the reasons given at `std::thread::Scope`.
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

/// What a scope shares with the closures that it has queued.
#[derive(Default)]
struct Shared {
    state: Mutex<ScopeState>,
    changed: Condvar,
}

#[derive(Default)]
struct ScopeState {
    /// How many closures are queued or running.
    unfinished: usize,
    first_failure: Option<Error>,
}

impl ProcessGroup {
    /// Runs `work` on the group's worker thread, in order with every other collective call.
    ///
    /// The closure takes along the caller's [labels](crate::label) and `tracing` span. Inside it,
    /// calls on any handle of this group run at once. If it returns an error or panics, the group
    /// is poisoned on every rank, because the others would otherwise wait for calls that never
    /// come. On a poisoned group it does not run.
    ///
    /// It must make its collective calls on the thread that runs it. Another thread's call takes
    /// its place behind the closure, so a closure that waits for such a call never ends.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut grads = vec![1f32; 1024];
    /// let work = pg.enqueue(move |pg| {
    ///     pg.all_reduce(&mut grads, ReduceOp::Sum)?;
    ///     Ok(grads)
    /// });
    /// // ... compute meanwhile ...
    /// assert_eq!(work.wait()?[0], 3.0);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails with the closure's error, or with the group's failure.
    pub fn enqueue<T, F>(&self, work: F) -> Work<T>
    where
        T: Send + 'static,
        F: FnOnce(&ProcessGroup) -> Result<T> + Send + 'static,
    {
        self.try_enqueue(work)
    }

    /// [`enqueue`](Self::enqueue) for a closure with an error type of its own. The other ranks are
    /// told what that error displays.
    ///
    /// ```
    /// type Failure = Box<dyn std::error::Error + Send + Sync>;
    ///
    /// # c10d::run_on_threads(3, |pg| {
    /// let work = pg.try_enqueue(|pg| -> Result<u32, Failure> {
    ///     Ok(pg.all_reduce_value("14".parse()?, c10d::ReduceOp::Sum)?)
    /// });
    /// assert_eq!(work.wait().unwrap(), 42);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails with the closure's error, or with the group's failure.
    pub fn try_enqueue<T, E, F>(&self, work: F) -> Work<T, E>
    where
        T: Send + 'static,
        E: From<Error> + fmt::Display + Send + 'static,
        F: FnOnce(&ProcessGroup) -> Result<T, E> + Send + 'static,
    {
        let slot = Slot::new();
        if let Ok(task) = self.prepare(work, slot.clone()) {
            self.group().sequencer.submit(Box::new(move |turn| drop(task(turn))));
        }
        Work::new(slot, self.clone(), Kind::Queued(E::from))
    }

    /// Calls `body` with a scope whose queued closures may borrow, and waits for them all.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut grads = vec![1f32; 1024];
    /// pg.scope(|scope| {
    ///     for bucket in grads.chunks_mut(256) {
    ///         drop(scope.enqueue(|pg| pg.all_reduce(bucket, ReduceOp::Sum)));
    ///     }
    ///     Ok(())
    /// })?;
    /// assert_eq!(grads, [3.0; 1024]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The error of `body`, or else that of the first closure that failed or panicked.
    pub fn scope<'env, T>(
        &self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let scope = Scope {
            group: self.clone(),
            shared: Arc::default(),
            scope: PhantomData,
            env: PhantomData,
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)));
        // A forked child may return without waiting. It has no worker, so its closures never run
        // and never use what they borrow.
        self.group().check_process(Op::Enqueue)?;
        let mut state = scope.shared.state.lock();
        scope.shared.changed.wait_while(&mut state, |state| state.unfinished > 0);
        let failure = state.first_failure.take();
        if failure.is_some() {
            self.note_reported();
        }
        drop(state);
        let value = outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        match failure {
            Some(error) => Err(error),
            None => Ok(value),
        }
    }

    fn run_handed_off<T, E: From<Error>>(
        &self,
        handoff: Option<Box<dyn Handoff>>,
        work: impl FnOnce(&Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let group = self.group();
        // As a local, the handoff is dropped before a `work` that did not run.
        let mut handoff = handoff;
        let fail = |fault| group.fail(Op::Enqueue.into(), fault);
        // This comes before the check for a failure. A closure that does not run is still dropped,
        // and the buffers that it holds must be freed after the device's earlier work.
        if let Some(handoff) = &mut handoff {
            handoff.begin().map_err(fail)?;
        }
        if group.state.failure().is_some() {
            return Err(group.failure(&group.site(Op::Enqueue), None).into());
        }
        let value = work(self)?;
        if let Some(handoff) = &mut handoff {
            let mut deadline = Deadline::new(Op::Enqueue.into(), self.timeout);
            handoff.end(&mut deadline).map_err(fail)?;
        }
        Ok(value)
    }

    /// Wraps `work` for the worker; the wrapper returns the failure, if there was one. If the work
    /// cannot be queued, its slot is filled at once instead.
    fn prepare<T, E, F>(
        &self,
        work: F,
        slot: Arc<Slot<T, E>>,
    ) -> Result<impl FnOnce(Turn<'_>) -> Option<Error> + Send + use<T, E, F>>
    where
        T: Send,
        E: From<Error> + fmt::Display + Send + 'static,
        F: FnOnce(&ProcessGroup) -> Result<T, E> + Send,
    {
        let group = self.group();
        let ready = group.check_usable_unreported(Op::Enqueue).and_then(|()| {
            group.vet(Op::Enqueue, || Intent::Closure)?;
            let started = group.sequencer.start(group.stack_size);
            if let Err(error) = &started {
                // Otherwise the other ranks would wait for this closure's calls.
                group.abort(error);
            }
            started
        });
        if let Err(error) = ready {
            slot.fill(Ok(Err(error.clone().into())));
            return Err(error);
        }
        let pg = self.clone();
        let context = Context::capture();
        let handoff = group.backend.hand_off();
        Ok(move |turn: Turn<'_>| {
            let (outcome, failure) = context.run(|| {
                let group = pg.group();
                let reported = group.reported.load(Ordering::Relaxed);
                let outcome =
                    panic::catch_unwind(AssertUnwindSafe(|| pg.run_handed_off(handoff, work)));
                // An error that only the closure has seen does not count as reported, because the
                // caller may drop the `Work` unread.
                group.reported.store(reported, Ordering::Relaxed);
                match &outcome {
                    Ok(Ok(_)) => return (outcome, None),
                    Ok(Err(error)) => group.abort(format_args!("a queued closure failed: {error}")),
                    Err(payload) => group.abort(format_args!(
                        "a queued closure panicked: {}",
                        panic_message(&**payload)
                    )),
                }
                let own = outcome.as_ref().ok().and_then(|result| result.as_ref().err());
                let own = own.and_then(|own| <dyn Any>::downcast_ref::<Error>(own).cloned());
                (
                    outcome,
                    Some(own.unwrap_or_else(|| group.failure(&group.site(Op::Enqueue), None))),
                )
            });
            // Drop this handle before the result appears. The waiter's handle may be the only other
            // one, and dropping that one must then close the group.
            drop(pg);
            // If nobody waits for the result, `fill` drops it. A panic in that drop must not end
            // the worker.
            let _ = panic::catch_unwind(AssertUnwindSafe(move || slot.fill(outcome)));
            // Give up the turn last, so that later work finds this result in its slot.
            drop(turn);
            failure
        })
    }
}

fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

impl<'scope> Scope<'scope, '_> {
    /// [`ProcessGroup::enqueue`] for a closure that borrows from outside the scope.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let name = format!("rank {}", pg.rank());
    /// let names = pg.scope(|scope| scope.enqueue(|pg| pg.all_gather_object(&name)).wait())?;
    /// assert_eq!(names[pg.rank()], name);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails with the closure's error, or with the group's failure. The scope then fails
    /// too.
    pub fn enqueue<T, F>(&'scope self, work: F) -> Work<T>
    where
        T: Send + 'scope,
        F: FnOnce(&ProcessGroup) -> Result<T> + Send + 'scope,
    {
        let slot = Slot::new();
        let shared = self.shared.clone();
        let group = self.group.group();
        match self.group.prepare(work, slot.clone()) {
            Ok(task) => {
                shared.state.lock().unfinished += 1;
                // The task gets a box of its own, which calling it consumes. So none of its borrows
                // is live in `counted` when `unfinished` drops and the scope's caller moves on.
                let task: Box<dyn FnOnce(Turn<'_>) -> Option<Error> + Send + 'scope> =
                    Box::new(task);
                // SAFETY: only the lifetime changes. `ProcessGroup::scope` does not return before
                // `counted` has decremented `unfinished`, and by then the task has run and dropped
                // all that it captured.
                let task: Box<dyn FnOnce(Turn<'_>) -> Option<Error> + Send> =
                    unsafe { mem::transmute(task) };
                let counted: Task = Box::new(move |turn| {
                    let failure = task(turn);
                    let mut state = shared.state.lock();
                    state.unfinished -= 1;
                    if state.first_failure.is_none() {
                        state.first_failure = failure;
                    }
                    shared.changed.notify_all();
                });
                group.sequencer.submit(counted);
            }
            Err(error) => {
                shared.state.lock().first_failure.get_or_insert(error);
            }
        }
        Work::new(slot, self.group.clone(), Kind::Queued(convert::identity))
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("group", &self.group).finish_non_exhaustive()
    }
}
