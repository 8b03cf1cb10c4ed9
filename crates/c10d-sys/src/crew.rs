//! Threads that help a caller with work that takes some microseconds.
//!
//! A general pool would not do. Here part `n` of every task runs on the same thread, so the memory
//! that it touches stays in one core's cache, and handing a part over takes one store.

#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::{mem, ptr};

use crate::process::{self, SpawnError};
use crate::wait::WaitPolicy;

/// Does the part with this number.
type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// What a helper shares with the caller, on cache lines of its own.
#[derive(Debug)]
#[repr(align(128))]
struct Desk {
    /// Points to a [`Task`] from when the caller hands it over until the helper is done with it.
    task: AtomicPtr<()>,
    has_panicked: AtomicBool,
    is_dismissed: AtomicBool,
    wait_policy: WaitPolicy,
}

#[derive(Debug)]
struct Helper {
    desk: Arc<Desk>,
    thread: JoinHandle<()>,
}

/// The default has no helpers.
#[derive(Debug, Default)]
pub struct Crew {
    helpers: Vec<Helper>,
    /// Held by the caller that the helpers work for.
    in_use: Mutex<()>,
}

impl Desk {
    fn work(&self, part: usize) {
        let mut backoff = self.wait_policy.backoff();
        while !self.is_dismissed.load(Ordering::Acquire) {
            let task = self.task.load(Ordering::Acquire).cast::<Task<'_>>();
            // SAFETY: `Crew::run` keeps the task alive until the store below.
            if let Some(task) = unsafe { task.as_ref() } {
                if panic::catch_unwind(AssertUnwindSafe(|| task(part))).is_err() {
                    self.has_panicked.store(true, Ordering::Relaxed);
                }
                self.task.store(ptr::null_mut(), Ordering::Release);
                backoff = self.wait_policy.backoff();
            } else if !backoff.snooze() {
                thread::park();
            }
        }
    }
}

/// Waits for the helpers when it is dropped, so that they are done with a task even if the caller's
/// own part panics.
struct Busy<'a>(&'a [Helper]);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        for Helper { desk, .. } in self.0 {
            let mut backoff = desk.wait_policy.backoff();
            while !desk.task.load(Ordering::Acquire).is_null() {
                if !backoff.snooze() {
                    thread::yield_now();
                }
            }
        }
    }
}

impl Crew {
    /// A crew of `size` threads, of which the caller of [`run`](Self::run) is one.
    pub fn new(size: usize, oversubscribed: bool, stack_size: usize) -> Result<Self, SpawnError> {
        let mut crew = Self::default();
        for part in 1..size {
            let desk = Arc::new(Desk {
                task: AtomicPtr::default(),
                has_panicked: AtomicBool::new(false),
                is_dismissed: AtomicBool::new(false),
                wait_policy: WaitPolicy::new(oversubscribed),
            });
            let own = desk.clone();
            let thread = process::spawn("c10d-helper", stack_size, move || own.work(part))?;
            crew.helpers.push(Helper { desk, thread });
        }
        Ok(crew)
    }

    #[inline]
    pub fn size(&self) -> usize {
        1 + self.helpers.len()
    }

    /// Runs `task` for each number below `parts`, which is at most the crew's size. If the helpers
    /// are working for another thread, the caller does all the parts.
    pub fn run(&self, parts: usize, task: Task<'_>) {
        let Ok(in_use) = self.in_use.try_lock() else { return (0..parts).for_each(task) };
        let helpers = &self.helpers[..parts - 1];
        let busy = Busy(helpers);
        for Helper { desk, thread } in helpers {
            desk.task.store(ptr::from_ref(&task).cast_mut().cast(), Ordering::Release);
            thread.thread().unpark();
        }
        task(0);
        drop(busy);
        let has_panicked = |helper: &Helper| helper.desk.has_panicked.load(Ordering::Relaxed);
        // This poisons the lock, so later callers work alone.
        assert!(!helpers.iter().any(has_panicked), "a helper thread panicked");
        drop(in_use);
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for Helper { desk, thread } in mem::take(&mut self.helpers) {
            desk.is_dismissed.store(true, Ordering::Release);
            thread.thread().unpark();
            process::join(thread);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::time::Duration;

    use super::*;
    use crate::process::DEFAULT_STACK_SIZE;

    #[test]
    fn each_part_keeps_its_thread_even_after_a_sleep() {
        let crew = Crew::new(3, false, DEFAULT_STACK_SIZE).unwrap();
        let seen = Mutex::new(Vec::new());
        for pause in [0, 20, 0] {
            thread::sleep(Duration::from_millis(pause));
            crew.run(3, &|part| seen.lock().unwrap().push((part, thread::current().id())));
        }
        let seen = seen.into_inner().unwrap();
        assert_eq!(seen.len(), 9);
        assert_eq!(seen.iter().collect::<HashSet<_>>().len(), 3);
        assert_eq!(seen.iter().map(|(_, thread)| thread).collect::<HashSet<_>>().len(), 3);
    }

    #[test]
    fn a_panic_in_any_part_reaches_the_caller_once_the_others_are_done() {
        for guilty in 0..2 {
            let crew = Crew::new(2, false, DEFAULT_STACK_SIZE).unwrap();
            let is_done = AtomicBool::new(false);
            let task = |part| {
                assert_ne!(part, guilty);
                thread::sleep(Duration::from_millis(50));
                is_done.store(true, Ordering::Relaxed);
            };
            assert!(panic::catch_unwind(AssertUnwindSafe(|| crew.run(2, &task))).is_err());
            assert!(is_done.into_inner());
        }
    }
}
