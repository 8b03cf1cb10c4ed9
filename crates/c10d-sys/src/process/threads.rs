//! Starting and joining the library's threads.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::thread::{self, JoinHandle};

/// The stack size of the library's threads, unless the builder sets another.
pub const DEFAULT_STACK_SIZE: usize = 2 << 20;
const LEAST_STACK_SIZE: usize = 256 << 10;

/// Why a thread was not started.
#[derive(Debug)]
pub enum SpawnError {
    /// The library's own code could overflow a stack of `bytes`.
    SmallStack { bytes: usize, least: usize },
    /// The system refused the thread `name`, or what it needed to get ready.
    Refused { name: String, cause: io::Error },
}

/// Refuses a stack that the library's own code could overflow.
pub fn check_stack_size(bytes: usize) -> Result<(), SpawnError> {
    if bytes < LEAST_STACK_SIZE {
        return Err(SpawnError::SmallStack { bytes, least: LEAST_STACK_SIZE });
    }
    Ok(())
}

/// Starts a named thread.
pub fn spawn(
    name: &str,
    stack_size: usize,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, SpawnError> {
    check_stack_size(stack_size)?;
    let builder = thread::Builder::new().name(name.to_owned()).stack_size(stack_size);
    builder.spawn(body).map_err(|cause| SpawnError::Refused { name: name.to_owned(), cause })
}

/// Starts a named thread that first runs `prepare`, and returns what that hands back.
///
/// An async runtime is built and dropped this way, because neither is allowed inside another
/// runtime, and the caller may be in one.
pub fn spawn_prepared<T: Send + 'static, F: FnOnce()>(
    name: &str,
    stack_size: usize,
    prepare: impl FnOnce() -> io::Result<(T, F)> + Send + 'static,
) -> Result<(T, JoinHandle<()>), SpawnError> {
    let (report, outcome) = std::sync::mpsc::channel();
    let thread = spawn(name, stack_size, move || match prepare() {
        Ok((value, body)) => {
            drop(report.send(Ok(value)));
            body();
        }
        Err(error) => drop(report.send(Err(error))),
    })?;
    let outcome = outcome.recv().unwrap_or_else(|_| Err(io::Error::other("it panicked")));
    outcome
        .map(|value| (value, thread))
        .map_err(|cause| SpawnError::Refused { name: name.to_owned(), cause })
}

/// Waits for a thread that was told to stop, unless it is the calling thread.
pub fn join(handle: JoinHandle<()>) {
    // SAFETY: `pthread_self` always succeeds. Unlike `thread::current`, it works during exit.
    let this_thread = unsafe { libc::pthread_self() };
    if handle.as_pthread_t() != this_thread {
        // A panic was reported when it happened.
        let _ = handle.join();
    }
}
