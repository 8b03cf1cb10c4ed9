//! What the groups of one `init` share.

use std::sync::Arc;

use crate::gpu::Gpu;

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub(crate) gpu: Arc<dyn Gpu>,
    pub(crate) ordinal: usize,
    pub(crate) stack_size: usize,
    /// Whether a part of a split may come from its parent's communicator.
    pub(crate) can_split: bool,
}
