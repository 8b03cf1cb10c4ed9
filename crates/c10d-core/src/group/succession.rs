//! What a group keeps for when it is replaced.

use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::ProcessGroup;
use crate::agreement::{Arbiter, Standing};

pub(super) struct Succession {
    /// The arbiter that all members start with.
    pub(super) arbiter: Arbiter,
    /// Rises with each group of the whole job. `None` in a sub-group.
    pub(super) epoch: Option<u64>,
    pub(super) mark: AtomicU64,
    pub(super) standing: Mutex<Standing>,
    fate: Mutex<Fate>,
}

enum Fate {
    Current,
    /// A growth has failed, and the members have agreed on this group for `shrink` to return.
    Prepared(ProcessGroup),
    Replaced,
}

impl Succession {
    pub(super) fn new(arbiter: Arbiter, epoch: Option<u64>) -> Self {
        let standing = Mutex::new(Standing::new(arbiter));
        Self { arbiter, epoch, mark: 0.into(), standing, fate: Mutex::new(Fate::Current) }
    }

    /// That of the group which replaces this one.
    pub(super) fn next(&self, arbiter: Arbiter) -> Self {
        Self::new(arbiter, self.epoch.map(|epoch| epoch + 1))
    }

    pub(super) fn is_current(&self) -> bool {
        matches!(*self.fate.lock(), Fate::Current)
    }

    pub(super) fn prepare(&self, next: ProcessGroup) {
        *self.fate.lock() = Fate::Prepared(next);
    }

    /// Returns the group that was prepared, if there is one.
    pub(super) fn end(&self) -> Option<ProcessGroup> {
        let fate = std::mem::replace(&mut *self.fate.lock(), Fate::Replaced);
        if let Fate::Prepared(group) = fate { Some(group) } else { None }
    }
}
