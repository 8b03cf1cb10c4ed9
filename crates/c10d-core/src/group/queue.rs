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
use super::work::{Slot, Source};
use crate::backend::{Deadline, Handoff, Intent};
use crate::call::Op;
use crate::log::Context;
use crate::{Error, Result, Work};

/// Queues closures that may borrow. See [`ProcessGroup::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    group: ProcessGroup,
    tally: Arc<Tally>,
    // Both are invariant, for the reasons given at `std::thread::Scope`.
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

/// Counts a scope's unfinished closures, and keeps the first failure among them.
#[derive(Default)]
struct Tally {
    state: Mutex<(usize, Option<Error>)>,
    changed: Condvar,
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
        let slot = Slot::new();
        if let Ok(task) = self.prepare(work, slot.clone()) {
            self.group().sequencer.submit(Box::new(move |turn| drop(task(turn))));
        }
        Work::new(slot, self.clone(), Source::Queued(convert::identity))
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
            tally: Arc::default(),
            scope: PhantomData,
            env: PhantomData,
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)));
        // The closures of a forked child have no worker, and so can touch nothing.
        self.group().check_process(Op::Enqueue)?;
        let mut state = scope.tally.state.lock();
        scope.tally.changed.wait_while(&mut state, |(running, _)| *running > 0);
        let failure = state.1.take().inspect(|_| self.note_reported());
        drop(state);
        let value = outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        failure.map_or(Ok(value), Err)
    }

    fn run_handed_off<T>(
        &self,
        handoff: Option<Box<dyn Handoff>>,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let (group, mut handoff) = (self.group(), handoff);
        let fail = |fault| group.fail(Op::Enqueue.into(), fault);
        // Even a closure that does not run must drop what it holds in the device's order.
        handoff.iter_mut().try_for_each(|handoff| handoff.begin()).map_err(fail)?;
        if group.state.failure().is_some() {
            return Err(group.failure(&group.site(Op::Enqueue)));
        }
        let (value, deadline) = (work(self)?, || Deadline::new(Op::Enqueue.into(), self.timeout));
        handoff.iter_mut().try_for_each(|handoff| handoff.end(&mut deadline())).map_err(fail)?;
        Ok(value)
    }

    /// Wraps `work` for the worker; the wrapper returns the failure, if there was one. If the work
    /// cannot be queued, its slot is filled at once instead.
    fn prepare<T, F>(
        &self,
        work: F,
        slot: Arc<Slot<T, Error>>,
    ) -> Result<impl FnOnce(Turn<'_>) -> Option<Error> + Send + use<T, F>>
    where
        T: Send,
        F: FnOnce(&ProcessGroup) -> Result<T> + Send,
    {
        let group = self.group();
        let ready = group.check_usable_later(Op::Enqueue).and_then(|()| {
            group.vet(Op::Enqueue, Intent::Closure)?;
            // The other ranks are about to wait for this closure's calls.
            group.sequencer.start(group.stack_size).inspect_err(|error| group.abort(error))
        });
        ready.inspect_err(|error| slot.fill(Ok(Err(error.clone()))))?;
        let (pg, context, handoff) = (self.clone(), Context::capture(), group.backend.hand_off());
        Ok(move |turn: Turn<'_>| {
            let (outcome, failure) = context.run(|| {
                let group = pg.group();
                let reported = group.reported.load(Ordering::Relaxed);
                let outcome =
                    panic::catch_unwind(AssertUnwindSafe(|| pg.run_handed_off(handoff, work)));
                // An error that only the closure has seen may yet be lost with a dropped `Work`.
                group.reported.store(reported, Ordering::Relaxed);
                match &outcome {
                    Ok(Ok(_)) => return (outcome, None),
                    Ok(Err(error)) => group.abort(format_args!("a queued closure failed: {error}")),
                    Err(payload) => group
                        .abort(format_args!("a queued closure panicked: {}", describe(&**payload))),
                }
                let own = outcome.as_ref().ok().and_then(|result| result.as_ref().err().cloned());
                (outcome, Some(own.unwrap_or_else(|| group.failure(&group.site(Op::Enqueue)))))
            });
            // Whoever waits must find the handle gone, so that its own drop closes the group, and
            // later work must find the result there. A result that nobody waits for is dropped
            // here, and a panic in that drop must not end the worker.
            drop(pg);
            let _ = panic::catch_unwind(AssertUnwindSafe(move || slot.fill(outcome)));
            drop(turn);
            failure
        })
    }
}

fn describe(payload: &(dyn Any + Send)) -> &str {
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
    /// The same, and the scope fails too.
    pub fn enqueue<T, F>(&'scope self, work: F) -> Work<T>
    where
        T: Send + 'scope,
        F: FnOnce(&ProcessGroup) -> Result<T> + Send + 'scope,
    {
        let (slot, tally, group) = (Slot::new(), self.tally.clone(), self.group.group());
        match self.group.prepare(work, slot.clone()) {
            Ok(task) => {
                tally.state.lock().0 += 1;
                // The closure's borrows lie behind a box of their own, so that none is live in
                // this frame when the count drops and the scope's caller moves on.
                let task: Box<dyn FnOnce(Turn<'_>) -> Option<Error> + Send + 'scope> =
                    Box::new(task);
                // SAFETY: only the lifetime changes. `scope` does not return before the count
                // drops, and by then the task has run and dropped all that it captured.
                let task: Box<dyn FnOnce(Turn<'_>) -> Option<Error> + Send> =
                    unsafe { mem::transmute(task) };
                let counted: Task = Box::new(move |turn| {
                    let failure = task(turn);
                    let mut state = tally.state.lock();
                    *state = (state.0 - 1, state.1.take().or(failure));
                    tally.changed.notify_all();
                });
                group.sequencer.submit(counted);
            }
            Err(error) => _ = tally.state.lock().1.get_or_insert(error),
        }
        Work::new(slot, self.group.clone(), Source::Queued(convert::identity))
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("group", &self.group).finish_non_exhaustive()
    }
}
