//! Starting the backend. MPI knows the ranks, and carries what they must tell each other.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use c10d_core::backend::{Backend, GroupState, MAX_SLEEP};
use c10d_core::call::{Counts, Op};
use c10d_core::{Error, Result};
use c10d_sys::wait::pause;
use c10d_sys::wait_notice::WaitNotice;
use mpi::topology::Communicator;
use parking_lot::{Mutex, MutexGuard};

use crate::backend::{Job, MpiBackend, WRONG_THREAD};
use crate::messaging::Engine;
use crate::native::{self, Comm, Library};
use crate::stall::{self, BlockingCall};

/// The library's name and version.
pub fn library() -> String {
    native::version()
}

/// The ranks of a communicator, all of which have come to `init`.
pub struct Assembly {
    engine: Arc<Engine>,
    timeout: Duration,
    /// The world's communicator can take one `init` at a time.
    _world: Option<MutexGuard<'static, Option<Arc<Engine>>>>,
}

/// Makes blocking calls outside any group.
fn run_blocking<T>(timeout: Duration, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    BlockingCall { call_id: Op::Init.into(), timeout, group: None }.run(timeout, calls)
}

/// Two barriers, since a rank that comes too late would get through the first.
fn await_all(comm: &Comm, timeout: Duration) -> Result<()> {
    /// A barrier that was given up would be taken for the next one.
    static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

    if HAS_GIVEN_UP.load(Ordering::Relaxed) {
        return Err(Error::unavailable(
            "init: an earlier init timed out, and MPI cannot withdraw from it",
        ));
    }
    let started = Instant::now();
    let mut notice = WaitNotice::start();
    for limit in [timeout, timeout.saturating_add(Duration::from_secs(1))] {
        let mut have_arrived = comm.start_barrier()?;
        while !have_arrived()? {
            if started.elapsed() >= limit {
                HAS_GIVEN_UP.store(true, Ordering::Relaxed);
                comm.library.poison();
                let message = format!(
                    "init timed out after {timeout:?}: a rank has not called it, and MPI cannot tell which"
                );
                return Err(Error::timeout(Vec::new(), message));
            }
            notice.tick(|| "the other MPI ranks to call init".into());
            pause(started, MAX_SLEEP);
        }
    }
    Ok(())
}

impl Assembly {
    /// Starts MPI if need be, and waits for the ranks of `theirs`, or of the world.
    pub fn meet(
        theirs: Option<&dyn Communicator>,
        timeout: Duration,
        stack_size: usize,
    ) -> Result<Self> {
        static WORLD: Mutex<Option<Arc<Engine>>> = Mutex::new(None);

        if !Library::allows_this_thread() {
            return Err(Error::unsupported(format!("init: {WRONG_THREAD}")));
        }
        stall::start_watchdog(stack_size)?;
        let library = run_blocking(timeout, Library::get)?;
        let mut world = theirs.is_none().then(|| WORLD.lock());
        let engine = match world.as_deref().cloned().flatten() {
            Some(engine) => {
                await_all(&engine.comm, timeout)?;
                engine
            }
            None => Comm::borrow(library, theirs, |comm| {
                await_all(comm, timeout)?;
                run_blocking(timeout, || comm.duplicate()).map(Engine::new)
            })?,
        };
        if let Some(world) = &mut world {
            **world = Some(engine.clone());
        }
        Ok(Self { engine, timeout, _world: world })
    }

    /// Returns a function for a rank to call if it cannot go on. The others may be waiting for that
    /// rank, so it must not wait for them in `MPI_Finalize` when it exits.
    pub fn way_out(&self) -> impl Fn() + use<> {
        let library = self.engine.comm.library.clone();
        move || library.poison()
    }

    pub fn rank(&self) -> usize {
        self.engine.comm.rank
    }

    pub fn size(&self) -> usize {
        self.engine.comm.size
    }

    /// Every rank's bytes. All ranks call it straight after they have met.
    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let comm = &self.engine.comm;
        run_blocking(self.timeout, || {
            let mut lens = vec![own.len(); comm.size];
            let len_blocks = Counts::Equal(1).blocks(comm.size, size_of::<usize>());
            comm.all_gather_in_place(bytemuck::cast_slice_mut(&mut lens), &len_blocks)?;
            let blocks = Counts::Each(&lens).blocks(comm.size, 1);
            let mut all = vec![0; lens.iter().sum()];
            all[blocks[comm.rank].clone()].copy_from_slice(own);
            comm.all_gather_in_place(&mut all, &blocks)?;
            Ok(blocks.into_iter().map(|block| all[block].to_vec()).collect())
        })
    }

    /// The backend of the first group of the job that has this `id`.
    pub fn backend(
        &self,
        world: Arc<GroupState>,
        id: u64,
        reproducible: bool,
        stack_size: usize,
    ) -> Box<dyn Backend> {
        MpiBackend::boxed(Job { engine: self.engine.clone(), id, reproducible, stack_size }, world)
    }
}

impl fmt::Debug for Assembly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Assembly").field("comm", &self.engine.comm).finish_non_exhaustive()
    }
}
