//! A call that runs in the background.

use std::time::{Duration, Instant};

use c10d::{Error, Result};
use c10d_core::backend::Start;
use parking_lot::RwLock;
use pyo3::prelude::*;

use crate::error::raise;
use crate::signals;
use crate::turn::{self, Position};

/// The error of a work, or the sender's rank if the work was a receive.
type Outcome = Result<Option<usize>>;

/// A `c10d::Work` of any type.
trait Ongoing: Send + Sync {
    fn wait_timeout(&self, timeout: Duration) -> bool;

    fn finish(self: Box<Self>) -> Outcome;
}

struct Typed<T, E> {
    work: c10d::Work<T, E>,
    /// Takes the sender's rank from the result of a receive.
    source: fn(T) -> Option<usize>,
}

impl<T: Send, E: Send + Into<Error>> Ongoing for Typed<T, E> {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        self.work.wait_timeout(timeout)
    }

    fn finish(self: Box<Self>) -> Outcome {
        self.work.wait().map(self.source).map_err(Into::into)
    }
}

struct State {
    /// `None` once `outcome` has been filled in.
    ongoing: Option<Box<dyn Ongoing>>,
    outcome: Outcome,
}

/// A queued call or a transfer. Several threads may wait for it, and each may ask for the outcome.
#[pyclass(frozen, module = "c10d_rs._native")]
pub(crate) struct Work {
    state: RwLock<State>,
    /// When a receive's timeout began. As on Gloo, a receive may stay posted for any time before
    /// somebody waits for it.
    start: Option<Start>,
    /// Transfers have none, since they end in any order.
    position: Option<Position>,
}

impl Work {
    pub(crate) fn new<T: Send + 'static, E: Send + Into<Error> + 'static>(
        work: c10d::Work<T, E>,
        source: fn(T) -> Option<usize>,
    ) -> Self {
        let state = State { ongoing: Some(Box::new(Typed { work, source })), outcome: Ok(None) };
        Self { state: RwLock::new(state), start: None, position: None }
    }

    pub(crate) fn counted_from(self, start: Start) -> Self {
        Self { start: Some(start), ..self }
    }

    pub(crate) fn at(self, position: Position) -> Self {
        Self { position: Some(position), ..self }
    }
}

#[pymethods]
impl Work {
    #[getter]
    fn is_ordered(&self) -> bool {
        self.position.is_some()
    }

    #[pyo3(signature = (seconds = None))]
    pub(crate) fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        if let Some(position) = self.position.filter(|_| timeout != Some(Duration::ZERO)) {
            turn::make_way_for(py, position)?;
        }
        signals::wait(py, timeout.unwrap_or(Duration::MAX), |limit| {
            self.state.read().ongoing.as_ref().is_none_or(|work| work.wait_timeout(limit))
        })
    }

    fn start_deadline(&self) {
        if let Some(start) = &self.start {
            start.get_or_init(Instant::now);
        }
    }

    pub(crate) fn outcome(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.start_deadline();
        self.wait(py, None)?;
        let outcome = py.detach(|| {
            let State { ongoing, outcome } = &mut *self.state.write();
            if let Some(work) = ongoing.take() {
                *outcome = work.finish();
            }
            outcome.clone()
        });
        outcome.map_err(raise)
    }
}
