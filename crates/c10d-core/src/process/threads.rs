//! Starting and joining the library's threads.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// The stack size of the library's threads, unless the builder sets another.
pub const DEFAULT_STACK_SIZE: usize = 2 << 20;
const LEAST_STACK_SIZE: usize = 256 << 10;

/// Refuses a stack that the library's own code could overflow.
pub fn check_stack_size(bytes: usize) -> Result<()> {
    if bytes < LEAST_STACK_SIZE {
        return Err(Error::config(format!(
            "the stack size is {bytes}, but must be at least {LEAST_STACK_SIZE} bytes"
        )));
    }
    Ok(())
}

/// Starts a named thread.
pub fn spawn(
    name: &str,
    stack_size: usize,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    check_stack_size(stack_size)?;
    let builder = thread::Builder::new().name(name.to_owned()).stack_size(stack_size);
    builder.spawn(body).map_err(|error| Error::io(format!("cannot start thread {name}"), error))
}

/// Starts a named thread that first runs `prepare`, and returns what that hands back.
///
/// An async runtime is built and dropped this way, because neither is allowed inside another one,
/// where the caller may be.
pub fn spawn_prepared<T: Send + 'static, F: FnOnce()>(
    name: &str,
    stack_size: usize,
    prepare: impl FnOnce() -> io::Result<(T, F)> + Send + 'static,
) -> Result<(T, JoinHandle<()>)> {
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
        .map_err(|error| Error::io(format!("cannot start thread {name}"), error))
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
