//! The order of a group's collectives, as the threads of a Python program draw from it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use c10d::{ProcessGroup, Result};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::call::Call;
use crate::signals;
use crate::turn::{self, Position, Turn};
use crate::work::Work;

#[derive(Default)]
pub(crate) struct Queue {
    /// Each queued closure holds a clone until it has run. Its address stands for the group.
    token: Arc<()>,
    tail: Mutex<Tail>,
    issued: AtomicU64,
}

#[derive(Default)]
struct Tail {
    count: u64,
    last: Option<Py<Work>>,
}

/// A callback's place in its group's order. Inside `with`, this thread's calls run there.
#[pyclass(frozen, module = "c10d_rs._native")]
pub(crate) struct Place {
    turn: Arc<Turn>,
    earlier: Option<Py<Work>>,
}

impl Queue {
    fn id(&self) -> usize {
        Arc::as_ptr(&self.token).addr()
    }

    fn tail(&self, py: Python<'_>) -> MutexGuard<'_, Tail> {
        self.tail.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues the closure that `prepare` makes, and returns its work and the one before it.
    fn push<F: FnOnce(&ProcessGroup, &Arc<()>) -> Result<()> + Send + 'static>(
        &self,
        py: Python<'_>,
        pg: &ProcessGroup,
        prepare: impl FnOnce(Position) -> F,
    ) -> PyResult<(Py<Work>, Option<Py<Work>>)> {
        let mut tail = self.tail(py);
        tail.count += 1;
        let position = Position { group: self.id(), index: tail.count };
        let (run, token) = (prepare(position), self.token.clone());
        let work = Work::new(py.detach(|| pg.enqueue(move |pg| run(pg, &token))), |()| None);
        let work = Py::new(py, work.at(position))?;
        Ok((work.clone_ref(py), tail.last.replace(work)))
    }

    /// Runs or starts calls that have passed their checks. There is no work if they have ended.
    pub(crate) fn run(
        &self,
        py: Python<'_>,
        pg: &ProcessGroup,
        calls: Vec<Call>,
        is_async: bool,
    ) -> PyResult<Option<Py<Work>>> {
        self.issued.fetch_add(1, Ordering::Relaxed);
        if let Some(turn) = turn::held(self.id()) {
            return turn.run(py, pg, calls).map(|()| None);
        }
        // Only a single call with nothing queued runs on this thread. Several calls are queued so
        // that they stay together. A call behind queued ones is queued too, since its wait for them
        // would see no signal.
        let is_empty = Arc::strong_count(&self.token) == 1;
        if !is_async
            && is_empty
            && let [call] = &calls[..]
        {
            return signals::block(py, Some(pg), || call.run(pg)).map(|()| None);
        }
        let run = move |pg: &ProcessGroup, _: &Arc<()>| calls.iter().try_for_each(|it| it.run(pg));
        let (work, _) = self.push(py, pg, |_| run)?;
        if is_async {
            return Ok(Some(work));
        }
        work.get().wait(py, None).inspect_err(|raised| signals::abort(py, pg, raised))?;
        work.get().outcome(py).map(|_| None)
    }

    /// How many collectives the program has asked for, however many have ended.
    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(Ordering::Relaxed)
    }

    /// Waits for all that would run before this thread's next call.
    pub(crate) fn settle(&self, py: Python<'_>) -> PyResult<()> {
        let last = self.tail(py).last.as_ref().map(|work| work.clone_ref(py));
        match last {
            Some(work) if !self.is_in_place() => work.get().wait(py, None).map(drop),
            _ => Ok(()),
        }
    }

    pub(crate) fn reserve(
        &self,
        py: Python<'_>,
        pg: &ProcessGroup,
        on_making_way: Py<PyAny>,
    ) -> PyResult<Place> {
        let mut reserved = None;
        let (_, earlier) = self.push(py, pg, |position| {
            let (turn, requests) = Turn::new(position, on_making_way);
            reserved = Some(turn);
            // The queue has one token, and this closure another.
            move |pg: &ProcessGroup, token: &Arc<()>| {
                requests.serve(pg, || Arc::strong_count(token) > 2)
            }
        })?;
        Ok(Place { turn: reserved.expect("the closure has been made"), earlier })
    }

    pub(crate) fn is_in_place(&self) -> bool {
        turn::held(self.id()).is_some()
    }

    /// Gives up this thread's place, if it has one, for a call that cannot run there.
    pub(crate) fn leave_place(&self, py: Python<'_>) -> PyResult<()> {
        turn::make_way_for(py, Position { group: self.id(), index: u64::MAX })
    }

    /// Lets go of the last work, which has a handle on the group.
    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        let last = self.tail(py).last.take();
        drop(last);
        self.leave_place(py)
    }
}

#[pymethods]
impl Place {
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        self.earlier.as_ref().map_or(Ok(true), |work| work.get().wait(py, Some(seconds)))
    }

    fn give_up(&self) {
        self.turn.end();
    }

    fn __enter__(&self) {
        self.turn.enter();
    }

    fn __exit__(&self, _kind: Py<PyAny>, _error: Py<PyAny>, _traceback: Py<PyAny>) {
        self.turn.leave();
    }
}
