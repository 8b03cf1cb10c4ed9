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

    fn sequel(&self) -> Option<Ticket>;
}

impl Claim {
    /// The receive of an object's bytes, once it has been posted.
    pub(super) fn sequel(&self) -> Option<Ticket> {
        self.pickup.as_ref()?.sequel()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(pickup) = self.pickup.as_ref().filter(|_| self.is_armed) {
            pickup.abandon();
        }
    }
}
