//! What stands in for `mod.rs` when the `shm` feature is off. No rank can attach, so none has a seat.

use std::io;
use std::sync::Arc;

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::failure::Fault;

use crate::links::local::Lifeline;
use crate::rank::RankContext;

pub(crate) enum Attachment {}

impl Attachment {
    pub(crate) fn offer(_: &RankContext, _: &GroupState, _: usize) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn fetch(
        _: &RankContext,
        _: &Arc<GroupState>,
        _: usize,
        _: usize,
        _: &mut Deadline,
    ) -> Result<io::Result<Self>, Fault> {
        Ok(Err(io::ErrorKind::Unsupported.into()))
    }
}

#[derive(Debug)]
pub(crate) enum Seat {}

impl Seat {
    pub(crate) fn new(
        attachment: Attachment,
        _: &RankContext,
        _: &GroupState,
        _: &[usize],
    ) -> Result<Self, Fault> {
        match attachment {}
    }

    pub(crate) fn share_lifelines(&self, _: &RankContext) -> Lifeline {
        match *self {}
    }
}
