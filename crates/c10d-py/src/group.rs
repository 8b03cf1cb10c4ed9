//! The group that the Python class wraps.

use std::sync::{Arc, Once, mpsc};
use std::time::Duration;

use c10d::{Error, ProcessGroup};
use c10d_bootstrap::launch;
use c10d_core::backend::Start;
use c10d_sys::process::DEFAULT_STACK_SIZE;
use c10d_sys::tls::Files;
use c10d_sys::{process, wait_notice};
use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::{backend_error, raise};
use crate::queue::{Place, Queue};
use crate::request::{Path, Request};
use crate::signals;
use crate::store::TorchStore;
use crate::tensor::{Owned, Tensor, with_type};
use crate::work::Work;

#[pyclass(frozen, module = "c10d_rs._native")]
pub(crate) struct Group {
    /// `None` once closed.
    group: Mutex<Option<ProcessGroup>>,
    queue: Queue,
}

/// The work of a call unless it has ended, and the tensors that hold its result.
type Started<'py> = (Option<Py<Work>>, Vec<Bound<'py, PyAny>>);

/// The files of our TLS variables, or else of Gloo's if it is told to use TLS.
fn tls_files() -> c10d::Result<Option<Files>> {
    const GLOO: [&str; 3] = [
        "GLOO_DEVICE_TRANSPORT_TCP_TLS_CA_FILE",
        "GLOO_DEVICE_TRANSPORT_TCP_TLS_CERT",
        "GLOO_DEVICE_TRANSPORT_TCP_TLS_PKEY",
    ];
    let ours = launch::tls_files(launch::TLS_VARIABLES)?;
    let transport = launch::text("GLOO_DEVICE_TRANSPORT")?;
    if ours.is_some() || !transport.is_some_and(|name| name.eq_ignore_ascii_case("TCP_TLS")) {
        return Ok(ours);
    }
    let unset = || {
        Error::config(format!("GLOO_DEVICE_TRANSPORT is TCP_TLS, which needs {}", GLOO.join(", ")))
    };
    launch::tls_files(GLOO)?.ok_or_else(unset).map(Some)
}

impl Group {
    fn of(group: ProcessGroup) -> Self {
        Self { group: Mutex::new(Some(group)), queue: Queue::default() }
    }

    fn open(&self) -> PyResult<ProcessGroup> {
        if signals::has_interrupted_call() {
            return Err(PyRuntimeError::new_err(
                "a signal handler cannot communicate while the call that it interrupted is waiting",
            ));
        }
        self.group.lock().clone().ok_or_else(|| backend_error("the group has been destroyed"))
    }

    fn begin<'py>(
        &self,
        method: &str,
        given: &Bound<'py, PyTuple>,
        options: Option<Bound<'py, PyAny>>,
        path: Path,
    ) -> PyResult<Option<Started<'py>>> {
        let py = given.py();
        let pg = self.open()?;
        let Some((request, outputs)) = Request::read(&pg, method, given, options, path)? else {
            return Ok(None);
        };
        let work = match request {
            Request::Collectives { calls, timeout, is_async } => {
                let pg = timeout.map(|timeout| pg.with_timeout(timeout)).unwrap_or(pg);
                self.queue.run(py, &pg, calls, is_async)?
            }
            Request::Send { tensor, peer, tag } => {
                Some(Py::new(py, py.detach(|| send(&pg, tensor, peer, tag)))?)
            }
            Request::Receive { tensor, peer, tag } => {
                Some(Py::new(py, py.detach(|| receive(&pg, tensor, peer, tag)))?)
            }
        };
        Ok(Some((work, outputs)))
    }
}

fn send(pg: &ProcessGroup, tensor: Tensor, peer: usize, tag: u32) -> Work {
    with_type!(tensor.elements.moved_as, T => {
        Work::new(pg.isend(Owned::<T>::new(tensor), peer, tag), |_| None)
    })
}

fn receive(pg: &ProcessGroup, tensor: Tensor, peer: Option<usize>, tag: u32) -> Work {
    let start = Start::default();
    with_type!(tensor.elements.moved_as, T => {
        let work = pg.post_receive(Owned::<T>::new(tensor), peer, tag, Some(start.clone()));
        Work::new(work, |(_, status)| Some(status.source)).counted_from(start)
    })
}

#[pymethods]
impl Group {
    #[new]
    fn new(
        py: Python<'_>,
        store: Py<PyAny>,
        server: Option<(String, u16)>,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> PyResult<Self> {
        let store = Arc::new(store);
        let builder = c10d::builder().backend("gloo").rank(rank).world_size(size).timeout(timeout);
        let files = tls_files().map_err(raise)?;
        if rank == 0 && files.is_some() {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                wait_notice::warn("the store is PyTorch's, so TLS does not protect it")
            });
        }
        let builder = match files {
            Some(Files { authority, certificate, key }) => builder.tls(authority, certificate, key),
            None => builder,
        };
        let init = || builder.store(TorchStore::new(&store, server)).init();
        signals::block(py, None, init).map(Self::of)
    }

    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>, timeout: Duration) -> PyResult<Self> {
        let pg = self.open()?.with_timeout(timeout);
        self.queue.leave_place(py)?;
        signals::block(py, Some(&pg), || pg.new_group(&ranks)).map(Self::of)
    }

    fn shrink_to(&self, py: Python<'_>, ranks: Vec<usize>, timeout: Duration) -> PyResult<Self> {
        let pg = self.open()?.with_timeout(timeout);
        self.queue.leave_place(py)?;
        signals::block(py, Some(&pg), || pg.shrink_to(&ranks)).map(Self::of)
    }

    #[pyo3(signature = (method, given, options))]
    fn start_unobserved<'py>(
        &self,
        method: &str,
        given: &Bound<'py, PyTuple>,
        options: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Started<'py>>> {
        self.begin(method, given, options, Path::Direct)
    }

    #[pyo3(signature = (method, given, options))]
    fn start<'py>(
        &self,
        method: &str,
        given: &Bound<'py, PyTuple>,
        options: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Started<'py>> {
        let started = self.begin(method, given, options, Path::Dispatched)?;
        started.ok_or_else(|| PyTypeError::new_err(format!("{method} takes other arguments")))
    }

    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        self.queue.settle(py)
    }

    fn reserve(&self, py: Python<'_>, on_making_way: Py<PyAny>) -> PyResult<Option<Place>> {
        let group = self.group.lock().clone();
        group.map(|pg| self.queue.reserve(py, &pg, on_making_way)).transpose()
    }

    #[getter]
    fn is_in_place(&self) -> bool {
        self.queue.is_in_place()
    }

    fn issued(&self) -> u64 {
        self.queue.issued()
    }

    fn set_timeout(&self, timeout: Duration) {
        let mut group = self.group.lock();
        *group = group.as_ref().map(|pg| pg.with_timeout(timeout));
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        let group = self.group.lock().clone();
        py.detach(|| {
            if let Some(pg) = group {
                pg.abort(reason);
            }
        });
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let group = self.group.lock().take();
        self.queue.close(py)?;
        // A signal handler that closed the group would wait for the very call that it interrupted.
        // Instead, the group closes when that call, or its work, drops the last handle.
        let Some(pg) = group.filter(|_| !signals::is_in_handler()) else { return Ok(()) };
        let (report, reported) = mpsc::channel();
        let closing = pg.clone();
        let close = move || drop(report.send(closing.close()));
        process::spawn("c10d-close", DEFAULT_STACK_SIZE, close)
            .map_err(|error| raise(error.into()))?;
        match signals::receive(py, &pg, reported)? {
            None | Some(Err(Error::Closed { .. })) => Ok(()),
            Some(outcome) => outcome.map_err(raise),
        }
    }
}
