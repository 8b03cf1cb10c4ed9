//! How the tags of a job's communicator are shared out. Every library allows them up to 32,767.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::ops::Range;

use c10d_core::{Error, Result};
use parking_lot::Mutex;

pub(super) const WIRE: c_int = 0;
const DERIVED: Range<c_int> = 1..16_384;
const OWN: Range<c_int> = 16_384..32_768;

/// The tags that this process's groups have, and the one that was given out last.
static TAKEN: Mutex<(BTreeSet<c_int>, c_int)> = Mutex::new((BTreeSet::new(), OWN.start));

/// A tag that all members of a group derive from its id. Another group may have the same, so it
/// serves only while the group forms.
pub(crate) fn derived(id: u64) -> c_int {
    DERIVED.start + (id % DERIVED.len() as u64) as c_int
}

/// A tag that nothing else in this process sends with.
#[derive(Debug)]
pub(crate) struct OwnTag(c_int);

impl OwnTag {
    /// Takes them in turn, so that a peer is long done with one when it comes round again.
    pub(crate) fn new() -> Result<Self> {
        let (taken, last) = &mut *TAKEN.lock();
        let free = (*last + 1..OWN.end).chain(OWN).find(|&tag| taken.insert(tag));
        *last = free.ok_or_else(|| Error::unavailable("too many groups are open; close some"))?;
        Ok(Self(*last))
    }

    pub(crate) fn get(&self) -> c_int {
        self.0
    }
}

impl Drop for OwnTag {
    fn drop(&mut self) {
        TAKEN.lock().0.remove(&self.0);
    }
}
