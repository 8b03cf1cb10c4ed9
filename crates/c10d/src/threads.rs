//! A job whose ranks are threads.

use std::sync::{Barrier, OnceLock, mpsc};
use std::{panic, thread};

use c10d_core::ranks::check_world_size;
use c10d_core::{Error, ProcessGroup, Result};
use c10d_store::MemoryStore;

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
    check_world_size("the world size", world_size)?;
    let builder = crate::builder().backend("gloo").store(MemoryStore::new()).world_size(world_size);
    let (first, met) = (OnceLock::new(), Barrier::new(world_size));
    let note = |error: &Error| drop(first.set(error.clone()));
    let run = |rank| {
        let pg = builder.clone().rank(rank).init().inspect_err(note);
        // Otherwise a fast rank that fails the group could fail a slow one's `init`.
        met.wait();
        let pg = pg.ok()?;
        let value = body(&pg).inspect_err(note).inspect_err(|error| pg.abort(error)).ok()?;
        pg.close().inspect_err(note).ok().map(|()| value)
    };
    let values = thread::scope(|scope| {
        // No rank starts until all have a thread, or it would wait for one that never comes.
        let spawn = |rank| {
            let (go, gate) = mpsc::channel();
            let thread = thread::Builder::new().name(format!("rank {rank}"));
            let thread = thread.spawn_scoped(scope, move || gate.recv().ok().and_then(run));
            thread.map(|thread| (go, thread)).map_err(|it| Error::io("cannot start a rank", it))
        };
        let ranks = (0..world_size).map(spawn).collect::<Result<Vec<_>>>()?;
        for (rank, (go, _)) in ranks.iter().enumerate() {
            go.send(rank).expect("the thread waits for this");
        }
        let outcomes: Vec<_> = ranks.into_iter().map(|(_, thread)| thread.join()).collect();
        let resume = |it: thread::Result<_>| it.unwrap_or_else(|it| panic::resume_unwind(it));
        Ok::<_, Error>(outcomes.into_iter().filter_map(resume).collect())
    })?;
    first.into_inner().map_or(Ok(values), Err)
}
