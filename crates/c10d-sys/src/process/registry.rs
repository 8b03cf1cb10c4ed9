//! The groups and sockets that `exit` must close, and that a forked child must let go of.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Instant;
use std::{io, panic};

/// Something to finish before the process exits.
pub trait Exit: Send + Sync {
    /// Waits for queued work. It runs for everything that is registered before any
    /// [`exit`](Self::exit) does, because work queued on one group may use another.
    fn drain(&self, _since: Instant) {}

    fn exit(&self);
}

struct Registry {
    descriptors: BTreeSet<RawFd>,
    exits: Vec<Arc<dyn Exit>>,
}

// A `std` mutex, because one that is held across `fork` can be unlocked in the child.
static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { descriptors: BTreeSet::new(), exits: Vec::new() });
static FORKS: AtomicU32 = AtomicU32::new(0);
static FORKED_WITH_GROUPS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<MutexGuard<'static, Registry>>> = const { RefCell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    static HOOKS: Once = Once::new();
    // SAFETY: the handlers are functions that live as long as this code and do not unwind.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        libc::atexit(at_exit);
    });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_ACROSS_FORK.try_with(|held| {
        held.replace(Some(REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)))
    });
}

extern "C" fn in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(RefCell::take);
}

/// Lets go of the parent's sockets, so that its peers still see them close when it dies.
///
/// Each descriptor is redirected to a dummy rather than closed, because its owner may yet close it.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Ok(Some(mut registry)) = HELD_ACROSS_FORK.try_with(RefCell::take) else { return };
    FORKED_WITH_GROUPS.fetch_or(!registry.exits.is_empty(), Ordering::Relaxed);
    // The parent's groups are not the child's to close.
    std::mem::forget(std::mem::take(&mut registry.exits));
    let descriptors = std::mem::ManuallyDrop::new(std::mem::take(&mut registry.descriptors));
    let Some(&first) = descriptors.first() else { return };
    // SAFETY: these calls are async-signal-safe, and the child has one thread. Closing `first`
    // beforehand makes room for the dummy even at the descriptor limit.
    unsafe {
        libc::close(first);
        let dummy = libc::eventfd(0, libc::EFD_CLOEXEC);
        for &descriptor in descriptors.iter().filter(|&&descriptor| descriptor != dummy) {
            libc::dup3(dummy, descriptor, libc::O_CLOEXEC);
        }
        if dummy != first {
            libc::close(dummy);
        }
    }
}

extern "C" fn at_exit() {
    finish_for_exit();
}

/// Finishes all that is registered, as `exit` would. It is for a process that will end with `_exit`.
pub fn finish_for_exit() {
    let exits = std::mem::take(&mut registry().exits);
    let since = Instant::now();
    for exit in &exits {
        exit.drain(since);
    }
    for exit in exits.iter().rev() {
        // Unwinding out of an exit handler would abort; the panic has been printed.
        let _ = panic::catch_unwind(panic::AssertUnwindSafe(|| exit.exit()));
    }
}

/// Ends the process without running any exit handler, ours or another library's.
pub fn exit_at_once(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Has `exit` called if the process exits while it is registered. The last to be registered runs
/// first.
pub fn run_at_exit(exit: Arc<dyn Exit>) {
    registry().exits.push(exit);
}

/// Puts all that is registered ahead of the exit handlers that other libraries have added so far.
/// Call it after starting a library that an [`Exit`] uses.
pub fn run_exits_first() {
    // SAFETY: the handler lives as long as this code and does not unwind. It finds nothing left to do
    // when it runs again.
    unsafe { libc::atexit(at_exit) };
}

/// Undoes [`run_at_exit`].
pub fn forget_at_exit(exit: &dyn Exit) {
    let mut registry = registry();
    let index = registry.exits.iter().position(|known| std::ptr::addr_eq(Arc::as_ptr(known), exit));
    let removed = index.map(|index| registry.exits.remove(index));
    drop(registry);
    drop(removed);
}

/// Whether this is a child that was forked while something was registered to run at exit.
pub fn was_forked_with_groups() -> bool {
    FORKED_WITH_GROUPS.load(Ordering::Relaxed)
}

/// Remembers which process made something, to tell it from a forked copy.
#[derive(Clone, Copy, Debug)]
pub struct ForkEpoch(u32);

impl ForkEpoch {
    pub fn now() -> Self {
        drop(registry());
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a forked child, in which the library's threads and sockets do not exist.
    #[inline]
    pub fn is_inherited(self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }
}

/// A socket that forked children do not keep open.
#[derive(Debug)]
pub struct CloseOnFork<T> {
    // Declared first, so that the number is deregistered before it is closed and reused.
    registration: Registration,
    inner: T,
}

#[derive(Debug)]
struct Registration {
    descriptor: RawFd,
    epoch: ForkEpoch,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            registry().descriptors.remove(&self.descriptor);
        }
    }
}

impl<T: AsRawFd> CloseOnFork<T> {
    pub fn new(inner: T) -> Self {
        let descriptor = inner.as_raw_fd();
        registry().descriptors.insert(descriptor);
        Self { registration: Registration { descriptor, epoch: ForkEpoch::now() }, inner }
    }

    /// Moves the same descriptor into another type.
    pub fn try_map<U: AsRawFd>(
        self,
        convert: impl FnOnce(T) -> io::Result<U>,
    ) -> io::Result<CloseOnFork<U>> {
        drop(self.registration);
        convert(self.inner).map(CloseOnFork::new)
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for CloseOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}
