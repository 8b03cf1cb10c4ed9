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
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::call::Call;
use crate::error::{backend_error, raise};
use crate::signals;
use crate::store::TorchStore;
use crate::tensor::{Owned, Tensor, with_type};
use crate::work::Work;

#[pyclass(frozen, module = "c10d_rs._native")]
pub(crate) struct Group {
    /// `None` once closed.
    group: Mutex<Option<ProcessGroup>>,
    /// Each queued call holds a clone until it has run.
    queued: Arc<()>,
}

fn peer_and_tag(pg: &ProcessGroup, peer: i64, tag: i64) -> PyResult<(usize, u32)> {
    let size = pg.world_size();
    match (usize::try_from(peer), u32::try_from(tag)) {
        (Ok(peer), Ok(tag)) if peer < size => Ok((peer, tag)),
        (_, Ok(_)) => {
            Err(PyValueError::new_err(format!("peer {peer} is not a rank of this group of {size}")))
        }
        _ => {
            Err(PyValueError::new_err(format!("the tag is {tag}, but must be from 0 to 2^32 - 1")))
        }
    }
}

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
        Self { group: Mutex::new(Some(group)), queued: Arc::default() }
    }

    fn open(&self) -> PyResult<ProcessGroup> {
        if signals::has_interrupted_call() {
            return Err(PyRuntimeError::new_err(
                "a signal handler cannot communicate while the call that it interrupted is waiting",
            ));
        }
        self.group.lock().clone().ok_or_else(|| backend_error("the group has been destroyed"))
    }

    fn prepare(&self, calls: &[Call], timeout: Option<Duration>) -> PyResult<ProcessGroup> {
        let pg = self.open()?;
        for call in calls {
            call.check(pg.rank(), pg.world_size()).map_err(raise)?;
        }
        Ok(timeout.map(|timeout| pg.with_timeout(timeout)).unwrap_or(pg))
    }

    fn queue(&self, py: Python<'_>, pg: &ProcessGroup, calls: Vec<Call>) -> Work {
        let token = self.queued.clone();
        let run = move |pg: &ProcessGroup| {
            let _token = token;
            calls.iter().try_for_each(|call| call.run(pg))
        };
        Work::new(py.detach(|| pg.enqueue(run)), |()| None)
    }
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
        signals::block(py, Some(&pg), || pg.new_group(&ranks)).map(Self::of)
    }

    fn run(&self, py: Python<'_>, calls: Vec<Call>, timeout: Option<Duration>) -> PyResult<()> {
        let pg = self.prepare(&calls, timeout)?;
        // Only a single call with nothing queued runs on this thread. Several calls are queued so
        // that they stay together. A call behind queued ones is queued too, since its wait for them
        // would see no signal.
        let is_queue_empty = Arc::strong_count(&self.queued) == 1;
        if is_queue_empty && let [call] = &calls[..] {
            return signals::block(py, Some(&pg), || call.run(&pg));
        }
        let work = self.queue(py, &pg, calls);
        if let Err(raised) = work.wait(py, None) {
            signals::abort(py, &pg, &raised);
            return Err(raised);
        }
        work.outcome(py).map(drop)
    }

    fn start(&self, py: Python<'_>, calls: Vec<Call>, timeout: Option<Duration>) -> PyResult<Work> {
        Ok(self.queue(py, &self.prepare(&calls, timeout)?, calls))
    }

    fn send(&self, py: Python<'_>, tensor: Tensor, peer: i64, tag: i64) -> PyResult<Work> {
        let pg = self.open()?;
        let (peer, tag) = peer_and_tag(&pg, peer, tag)?;
        Ok(py.detach(|| {
            with_type!(tensor.moved_as(), T => {
                Work::new(pg.isend(Owned::<T>::new(tensor), peer, tag), |_| None)
            })
        }))
    }

    fn recv(&self, py: Python<'_>, tensor: Tensor, peer: Option<i64>, tag: i64) -> PyResult<Work> {
        let pg = self.open()?;
        let (source, tag) = peer_and_tag(&pg, peer.unwrap_or(0), tag)?;
        Ok(py.detach(|| {
            with_type!(tensor.moved_as(), T => {
                let buffer = Owned::<T>::new(tensor);
                let start = Start::default();
                let work = pg.post_receive(buffer, peer.map(|_| source), tag, Some(start.clone()));
                Work::new(work, |(_, status)| Some(status.source)).counted_from(start)
            })
        }))
    }

    fn completed_calls(&self) -> PyResult<u64> {
        Ok(self.open()?.last_completed_call())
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
        // A signal handler that closed the group would wait for the very call that it interrupted.
        // Instead, the group closes when that call, or its work, drops the last handle.
        let Some(pg) = group.filter(|_| !signals::is_in_handler()) else { return Ok(()) };
        let (report, reported) = mpsc::channel();
        let closing = pg.clone();
        let close = move || drop(report.send(closing.close()));
        process::spawn("c10d-close", DEFAULT_STACK_SIZE, close)
            .map_err(|error| raise(error.into()))?;
        let mut outcome = Ok(());
        let slot = &mut outcome;
        let waited =
            signals::wait(py, Duration::MAX, move |limit| match reported.recv_timeout(limit) {
                Ok(outcome) => {
                    *slot = outcome;
                    true
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => true,
                Err(mpsc::RecvTimeoutError::Timeout) => false,
            });
        if let Err(raised) = waited {
            signals::abort(py, &pg, &raised);
            return Err(raised);
        }
        match outcome {
            Err(Error::Closed { .. }) => Ok(()),
            outcome => outcome.map_err(raise),
        }
    }
}
