//! A thread that makes requests to the store, so that the caller can stop waiting for one. The
//! store's own limit is the job's, which may be far longer than a handle's deadline.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use c10d_sys::process;

use crate::{Result, Store};

type Request = Box<dyn FnOnce(&dyn Store) + Send>;

pub(super) struct Courier {
    requests: Option<mpsc::Sender<Request>>,
    thread: Option<JoinHandle<()>>,
}

impl Courier {
    pub(super) fn start(store: Arc<dyn Store>, stack_size: usize) -> Result<Self> {
        let (requests, queue) = mpsc::channel::<Request>();
        let run = move || queue.into_iter().for_each(|request| request(&*store));
        let thread = process::spawn("c10d-shrink", stack_size, run)?;
        Ok(Self { requests: Some(requests), thread: Some(thread) })
    }

    /// The receiver gets the result, or is disconnected if the courier has been abandoned.
    pub(super) fn send<T: Send + 'static>(
        &self,
        request: impl FnOnce(&dyn Store) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (done, reply) = mpsc::channel();
        if let Some(requests) = &self.requests {
            let _ = requests.send(Box::new(move |store| drop(done.send(request(store)))));
        }
        reply
    }

    /// Leaves the thread to end by itself, whenever its request does.
    pub(super) fn abandon(&mut self) {
        self.requests = None;
        self.thread = None;
    }
}

impl Drop for Courier {
    fn drop(&mut self) {
        self.requests = None;
        if let Some(thread) = self.thread.take() {
            process::join(thread);
        }
    }
}
