//! What the library does to the process: its threads, and its hooks into `fork`, `exit` and waits.

mod environment;
mod limits;
mod registry;
mod threads;

use std::sync::OnceLock;

pub use self::environment::set_default_variable;
pub use self::limits::{explain, is_out_of_descriptors};
pub use self::registry::{
    CloseOnFork, Exit, ForkEpoch, exit_at_once, finish_for_exit, forget_at_exit, run_at_exit,
    run_exits_first, was_forked_with_groups,
};
pub use self::threads::{
    DEFAULT_STACK_SIZE, SpawnError, check_stack_size, join, spawn, spawn_prepared,
};

static AFTER_SLEEP: OnceLock<fn()> = OnceLock::new();

/// Has a thread that waits in a call of the CPU backend run `hook` after each sleep, so at least
/// ten times a second. This is how an interpreter sees its signals. The hook may abort the group
/// that is being waited on, and may use other groups, but must not make a call on that group. Only
/// the first hook that is set counts.
pub fn run_after_sleep(hook: fn()) {
    AFTER_SLEEP.get_or_init(|| hook);
}

/// The hook, for a backend to run while it holds no lock that another group needs.
pub fn after_sleep() -> Option<fn()> {
    AFTER_SLEEP.get().copied()
}
