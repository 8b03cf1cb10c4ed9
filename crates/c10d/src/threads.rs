//! A job whose ranks are threads.

use std::fmt::Display;
use std::sync::{Barrier, mpsc};
use std::{panic, thread};

use c10d_core::ranks::check_world_size;
use c10d_core::{Error, ProcessGroup, Result};
use c10d_store::MemoryStore;
use parking_lot::Mutex;

/// Runs `body` on `world_size` threads that are the ranks of a new group, and returns what each
/// returned, in rank order. It needs no launcher, and so suits unit tests.
///
/// The group has the CPU backend, and its other settings come from the environment.
///
/// ```
/// # #[cfg(feature = "gloo")] {
/// let sums = c10d::run_on_threads(3, |pg| {
///     let mut sum = [pg.rank() as u32];
///     pg.all_reduce(&mut sum, c10d::ReduceOp::Sum)?;
///     Ok(sum[0])
/// })?;
/// assert_eq!(sums, [3, 3, 3]);
/// # }
/// # Ok::<(), c10d::Error>(())
/// ```
///
/// # Errors
///
/// The first error on any rank, which also aborts the group; or [`Error::Io`] if a thread cannot
/// be started.
///
/// # Panics
///
/// If `body` panics, with its payload.
pub fn run_on_threads<T: Send>(
    world_size: usize,
    body: impl Fn(&ProcessGroup) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    try_run_on_threads(world_size, body)
}

/// [`run_on_threads`] for a `body` with an error type of its own.
///
/// ```
/// # #[cfg(feature = "gloo")] {
/// type Failure = Box<dyn std::error::Error + Send + Sync>;
///
/// let sums = c10d::try_run_on_threads(3, |pg| -> Result<u32, Failure> {
///     Ok(pg.all_reduce_value("14".parse()?, c10d::ReduceOp::Sum)?)
/// });
/// assert_eq!(sums.unwrap(), [42; 3]);
/// # }
/// ```
///
/// # Errors
///
/// As for [`run_on_threads`].
///
/// # Panics
///
/// If `body` panics, with its payload.
pub fn try_run_on_threads<T: Send, E: From<Error> + Display + Send>(
    world_size: usize,
    body: impl Fn(&ProcessGroup) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    check_world_size("the world size", world_size)?;
    let builder = crate::builder().backend("gloo").store(MemoryStore::new()).world_size(world_size);
    let first_error = Mutex::new(None);
    let initialised = Barrier::new(world_size);
    let record_error = |error: E| {
        first_error.lock().get_or_insert(error);
    };
    let run = |rank| {
        let pg = builder.clone().rank(rank).init().map_err(|error| record_error(error.into()));
        // Otherwise a fast rank that fails the group could fail a slow one's `init`.
        initialised.wait();
        let pg = pg.ok()?;
        match body(&pg) {
            Ok(value) => {
                pg.close().map_err(|error| record_error(error.into())).ok()?;
                Some(value)
            }
            Err(error) => {
                let reason = error.to_string();
                record_error(error);
                pg.abort(reason);
                None
            }
        }
    };
    let values = thread::scope(|scope| {
        // No rank starts until all have a thread, or it would wait for one that never comes.
        let mut ranks = Vec::new();
        for rank in 0..world_size {
            let (go, gate) = mpsc::channel();
            let thread = thread::Builder::new()
                .name(format!("rank {rank}"))
                .spawn_scoped(scope, move || gate.recv().ok().and_then(run))
                .map_err(|error| Error::io("cannot start a rank", error))?;
            ranks.push((go, thread));
        }
        for (rank, (go, _)) in ranks.iter().enumerate() {
            go.send(rank).expect("the thread waits for this");
        }
        let outcomes: Vec<_> = ranks.into_iter().map(|(_, thread)| thread.join()).collect();
        let resume = |outcome: thread::Result<_>| {
            outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
        };
        Ok::<_, Error>(outcomes.into_iter().filter_map(resume).collect())
    })?;
    match first_error.into_inner() {
        Some(error) => Err(error),
        None => Ok(values),
    }
}
