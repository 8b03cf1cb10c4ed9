//! What the agreement needs of the world.

use std::time::Duration;

use super::roll::Survivors;
use crate::Result;
use crate::backend::{Arbiter, Request};
use crate::failure::Cause;

/// The arbiters, the control plane, the backend and the clock. Ranks are ranks of the old group.
#[allow(async_fn_in_trait, reason = "no caller is generic over it and spawns")]
pub trait Surroundings {
    /// The new group, which may have failed to connect.
    type Group;

    /// An error means that the arbiter is gone, or has not answered by the deadline.
    async fn request(&mut self, arbiter: Arbiter, key: &str, request: Request) -> Result<Vec<u8>>;

    /// The time for which this process has been running, from any start.
    fn now(&mut self) -> Duration;
    /// Whether an arbiter is known to have died or exited.
    fn has_ended(&self, arbiter: Arbiter) -> bool;
    /// See [`Control`](crate::backend::Control) for these eight.
    fn allow_for_delay(&self, limit: Duration) -> Duration;
    fn is_gone(&self, rank: usize) -> bool;
    fn is_barred(&self, rank: usize) -> bool;
    fn ping(&self, rank: usize);
    fn set_choosing(&self, arbiter: Arbiter, is_choosing: bool);
    fn announce_successor(&self, token: u64);
    fn successors(&self) -> Vec<u64>;
    async fn check_links(&mut self, ranks: &[usize], limit: Duration) -> Vec<usize>;

    /// Tells all ranks that a group does not stand, so that one which has gone on in it goes no further.
    fn disown(&self, group: &Self::Group);

    /// Forms a group, whose members will start with `arbiter`. Gives the cause, in the new group's
    /// ranks, if it has failed to connect.
    async fn form(
        &mut self,
        arbiter: Arbiter,
        round: u64,
        ranks: &Survivors,
    ) -> Result<(Self::Group, Option<Cause>)>;
}
