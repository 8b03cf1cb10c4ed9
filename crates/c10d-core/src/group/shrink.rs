//! Carrying on without the ranks that were lost.
//!
//! Each survivor adds itself to a list in the store. Whoever first finds every rank either listed
//! or gone proposes the list, and compare-and-set picks one proposal. The members then form a new
//! group, and agree the same way on whether that worked. If not, they shrink that group in turn.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use c10d_sys::wait::Pauses;

use super::{Origin, ProcessGroup};
use crate::call::Op;
use crate::failure::{Cause, Fault};
use crate::{Error, Result, Store};

/// How long the survivors wait for a rank that has already missed a deadline.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// The pauses between two reads of the list.
const PAUSES: Pauses = Pauses::new(Duration::from_millis(2), Duration::from_millis(200));

/// Ranks, each with the last call that it completed in the group that `shrink` was called on.
type Survivors = BTreeMap<usize, u64>;

fn encode(survivors: &Survivors) -> Vec<u8> {
    survivors
        .iter()
        .flat_map(|(&rank, &completed)| [rank as u64, completed])
        .flat_map(u64::to_le_bytes)
        .collect()
}

/// Skips whatever is not an entry for one of `size` ranks.
fn decode(bytes: &[u8], size: usize) -> Survivors {
    let (words, _) = bytes.as_chunks::<8>();
    let (entries, _) = words.as_chunks::<2>();
    entries
        .iter()
        .map(|entry| entry.map(u64::from_le_bytes))
        .filter(|&[rank, _]| rank < size as u64)
        .map(|[rank, completed]| (rank as usize, completed))
        .collect()
}

impl ProcessGroup {
    /// Forms a new group of the ranks that are left. Every survivor calls it, usually after an
    /// error; on a healthy group it aborts first.
    ///
    /// It waits for each rank to call it too, unless that rank is dead. A rank that caused a
    /// timeout gets one more second, and any other until this handle's deadline. The survivors
    /// agree on who is left even if more die meanwhile, and keep their order. See
    /// [`parent_ranks`](Self::parent_ranks) and [`last_common_call`](Self::last_common_call).
    ///
    /// ```
    /// # use c10d::Error;
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() == 1 {
    ///     return pg.clone().close(); // or it dies
    /// }
    /// assert!(matches!(pg.barrier(), Err(Error::PeerLost { rank: 1, .. })));
    /// let survivors = pg.shrink()?;
    /// survivors.barrier()?;
    /// assert_eq!(survivors.parent_ranks(), Some(&[0, 2][..]));
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Excluded`] if the others went on without this rank. [`Error::Unavailable`] if the
    /// store died: have the launcher host it, as `c10d run` and `torchrun` do, rather than rank 0.
    pub fn shrink(&self) -> Result<ProcessGroup> {
        let group = self.group();
        let op = Op::Shrink;
        group.check_process(op)?;
        if !group.capabilities.shrink {
            let message = format!(
                "{}: the {} backend cannot shrink a group",
                group.site(op),
                group.capabilities.name
            );
            return Err(Error::Unsupported { message });
        }
        let store = group.job(op)?.store.clone();
        group.abort("it called shrink");
        let _turn = group.sequencer.turn();
        if group.shrunk.load(Ordering::Relaxed) {
            return Err(group
                .invalid(op, "this group has been shrunk already; use the group that came of it"));
        }
        let no_store = |error: Error| {
            Error::unavailable(format!(
                "{}: shrink needs a living store, which a launcher should host: {error}",
                group.site(op)
            ))
        };

        let mut current = self.clone();
        let mut is_first = true;
        let mut original_ranks: Vec<usize> = (0..self.world_size()).collect();
        loop {
            let survivors = current
                .agree_on_survivors(&*store, self.last_completed_call())
                .map_err(no_store)?;
            let ranks: Vec<usize> = survivors.keys().copied().collect();
            original_ranks = ranks.iter().map(|&rank| original_ranks[rank]).collect();
            if !survivors.contains_key(&current.rank()) {
                let message = format!(
                    "{}: rank {} came too late, and ranks {original_ranks:?} went on without it",
                    group.site(op),
                    self.rank()
                );
                return Err(Error::Excluded { message });
            }
            let origin = Origin {
                ranks: original_ranks.clone(),
                last_common_call: survivors.into_values().min(),
            };
            let child = current.child(op, 0, &ranks, origin)?;
            let formed = child.connect(op, None);
            let proposal: &[u8] = match &formed {
                Ok(()) => b"formed",
                // Another round helps only if it can exclude a rank. If a retry excluded no rank
                // and failed as well, a further one would fail the same way.
                Err(Error::PeerLost { .. } | Error::Timeout { .. })
                    if is_first || ranks.len() < current.world_size() =>
                {
                    b"again"
                }
                Err(_) => b"failed",
            };
            // The first outcome in the store holds for all members. If it is "formed", a member
            // whose own connect failed gets a poisoned group, just as if the failure had come a
            // moment later.
            let agreed =
                store.compare_set(&child.key("outcome"), b"", proposal).map_err(no_store)?;
            match &agreed[..] {
                b"formed" => {
                    group.shrunk.store(true, Ordering::Relaxed);
                    group.reported.store(true, Ordering::Relaxed);
                    return Ok(child);
                }
                b"again" => {
                    current = child;
                    is_first = false;
                }
                _ => {
                    formed?;
                    return Err(child.group().fail(op.into(), Fault::Poisoned));
                }
            }
        }
    }

    /// For a group made by [`shrink`](Self::shrink), the last call on the old group that every
    /// survivor completed, as [`last_completed_call`](Self::last_completed_call) numbers them.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.last_common_call(), None);
    /// assert_eq!(pg.shrink()?.last_common_call(), Some(0));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn last_common_call(&self) -> Option<u64> {
        self.group().origin.as_ref()?.last_common_call
    }

    fn key(&self, name: &str) -> String {
        format!("shrink/{:016x}/{name}", self.group().state.identity.id)
    }

    fn agree_on_survivors(&self, store: &dyn Store, completed: u64) -> Result<Survivors> {
        let state = &self.group().state;
        let joined_key = self.key("joined");
        let chosen_key = self.key("chosen");
        let is_overdue = |rank: usize| match state.failure() {
            Some(Cause::Timeout { late, .. }) => late.iter().any(|&(late, _)| late == rank),
            _ => false,
        };
        store.append(&joined_key, &encode(&[(self.rank(), completed)].into()))?;

        let started = Instant::now();
        let mut pauses = PAUSES;
        loop {
            let mut joined =
                decode(&store.get(&joined_key)?.unwrap_or_default(), self.world_size());
            let members = &state.identity.members;
            let waited = started.elapsed();
            joined.retain(|&rank, _| !state.control.is_gone(members[rank]));
            let awaited = (0..self.world_size()).find(|rank| {
                let out_of_time =
                    waited >= self.timeout || (waited >= GRACE_PERIOD && is_overdue(*rank));
                !joined.contains_key(rank) && !state.control.is_gone(members[*rank]) && !out_of_time
            });
            let chosen = match awaited {
                None => Some(store.compare_set(&chosen_key, b"", &encode(&joined))?),
                Some(_) if store.wait(&[&chosen_key], pauses.advance())? => {
                    store.get(&chosen_key)?
                }
                Some(rank) => {
                    // A rank that exits cleanly tells only the ranks that it has control links to,
                    // so ask.
                    state.control.ping(members[rank]);
                    None
                }
            };
            if let Some(chosen) = chosen {
                return Ok(decode(&chosen, self.world_size()));
            }
        }
    }
}
