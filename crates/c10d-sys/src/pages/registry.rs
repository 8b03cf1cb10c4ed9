//! All regions of this process, and what becomes of them in a forked child.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use super::{Region, map};

struct Entry {
    region: Arc<Region>,
    /// The addresses that are no longer backed by the file, in ascending order.
    private: Vec<Range<usize>>,
}

/// By their first addresses.
type Regions = BTreeMap<usize, Entry>;

// A `std` mutex, because one that is held across `fork` can be unlocked in the child.
static REGIONS: Mutex<Regions> = Mutex::new(BTreeMap::new());
static HOOKS: Once = Once::new();

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<MutexGuard<'static, Regions>>> = const { RefCell::new(None) };
}

fn regions() -> MutexGuard<'static, Regions> {
    REGIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn insert(region: Arc<Region>) {
    // SAFETY: the handlers are functions that live as long as this code and do not unwind.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    regions().insert(region.addresses.start, Entry { region, private: Vec::new() });
}

pub(super) fn remove(region: &Region) {
    regions().remove(&region.addresses.start);
}

/// Runs `replace`, which makes some of a region's `pages` private, with no fork in between.
pub(super) fn make_private(region: &Region, pages: &Range<usize>, replace: impl FnOnce()) {
    let mut regions = regions();
    replace();
    if let Some(Entry { private, .. }) = regions.get_mut(&region.addresses.start) {
        private.push(pages.clone());
        private.sort_by_key(|pages| pages.start);
    }
}

/// The region that has all of these addresses, unless any of it was withdrawn.
pub fn find(addresses: &Range<usize>) -> Option<Arc<Region>> {
    if !HOOKS.is_completed() {
        return None;
    }
    let regions = regions();
    let (_, Entry { region, private }) = regions.range(..=addresses.start).next_back()?;
    (addresses.end <= region.addresses.end && private.is_empty()).then(|| region.clone())
}

pub fn with_id(id: u64) -> Option<Arc<Region>> {
    if !HOOKS.is_completed() {
        return None;
    }
    regions().values().find(|entry| entry.region.id == id).map(|entry| entry.region.clone())
}

extern "C" fn before_fork() {
    let _ = HELD_ACROSS_FORK.try_with(|held| held.replace(Some(regions())));
}

extern "C" fn in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(RefCell::take);
}

/// Maps every region privately, so that the child's writes do not reach its parent.
extern "C" fn in_child() {
    let Ok(Some(mut regions)) = HELD_ACROSS_FORK.try_with(RefCell::take) else { return };
    for Entry { region, private } in ManuallyDrop::new(mem::take(&mut *regions)).values() {
        let Range { start: mut from, end } = region.addresses;
        for skipped in private.iter().chain([&(end..end)]) {
            if from < skipped.start {
                let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
                let file = Some((&region.file, region.offset_of(from)));
                // SAFETY: the new mapping shows the same bytes as the one that it replaces.
                if unsafe { map(Some(from), skipped.start - from, flags, file) }.is_err() {
                    std::process::abort();
                }
            }
            from = from.max(skipped.end);
        }
    }
}
