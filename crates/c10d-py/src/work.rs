//! A call that runs in the background.

use std::time::{Duration, Instant};

use c10d::{Error, Result};
use c10d_core::backend::Start;
use parking_lot::RwLock;
use pyo3::prelude::*;

use crate::error::raise;
use crate::signals;

/// The sender, if it was a receive.
type Outcome = Result<Option<usize>>;

/// A `c10d::Work` of any type.
trait Ongoing: Send + Sync {
    fn wait_timeout(&self, timeout: Duration) -> bool;

    fn finish(self: Box<Self>) -> Outcome;
}

impl<T: Send, E: Send + Into<Error>> Ongoing for (c10d::Work<T, E>, fn(T) -> Option<usize>) {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        self.0.wait_timeout(timeout)
    }

    fn finish(self: Box<Self>) -> Outcome {
        self.0.wait().map(self.1).map_err(Into::into)
    }
}

/// Several threads may wait for it, and each may ask for the outcome.
#[pyclass(frozen, module = "c10d_rs._native")]
pub(crate) struct Work {
    state: RwLock<(Option<Box<dyn Ongoing>>, Outcome)>,
    /// As on Gloo, a receive may stand for any time before somebody waits for it.
    start: Option<Start>,
}

impl Work {
    pub(crate) fn new<T: Send + 'static, E: Send + Into<Error> + 'static>(
        work: c10d::Work<T, E>,
        source: fn(T) -> Option<usize>,
    ) -> Self {
        Self { state: RwLock::new((Some(Box::new((work, source))), Ok(None))), start: None }
    }

    pub(crate) fn counted_from(self, start: Start) -> Self {
        Self { start: Some(start), ..self }
    }
}

#[pymethods]
impl Work {
    #[pyo3(signature = (seconds = None))]
    pub(crate) fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        signals::wait(py, timeout.unwrap_or(Duration::MAX), |nap| {
            self.state.read().0.as_ref().is_none_or(|work| work.wait_timeout(nap))
        })
    }

    fn start_deadline(&self) {
        self.start.as_ref().map(|start| start.get_or_init(Instant::now));
    }

    pub(crate) fn outcome(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.start_deadline();
        self.wait(py, None)?;
        let outcome = py.detach(|| {
            let (ongoing, outcome) = &mut *self.state.write();
            if let Some(work) = ongoing.take() {
                *outcome = work.finish();
            }
            outcome.clone()
        });
        outcome.map_err(raise)
    }
}
