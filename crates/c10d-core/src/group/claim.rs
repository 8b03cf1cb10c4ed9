//! What dropping a `Work` does to its receives.

use std::sync::Arc;

use crate::backend::Ticket;

/// A work's hold on its pickup, if it has one. It is not generic, so that a `Work` may be dropped after
/// what its result borrows.
#[derive(Default)]
pub(super) struct Claim {
    pub(super) pickup: Option<Arc<dyn Abandon>>,
    /// Whether a drop withdraws the receives.
    pub(super) is_armed: bool,
}

pub(super) trait Abandon: Send + Sync {
    /// Withdraws the receives, and puts back what they have got.
    fn abandon(&self);

    fn latest(&self) -> Option<Ticket>;
}

impl Claim {
    /// The receive that was posted last.
    pub(super) fn latest(&self) -> Option<Ticket> {
        self.pickup.as_ref()?.latest()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(pickup) = self.pickup.as_ref().filter(|_| self.is_armed) {
            pickup.abandon();
        }
    }
}
