//! Networks that are slow, lose packets or drop connections.

pub(crate) mod bed;
mod delivery;
mod distance;
mod idleness;
mod partitions;
mod resets;
