//! What stands in for `mod.rs` when the `shm` feature is off. No rank listens, so none has
//! neighbours.

use std::io;
use std::sync::Arc;

use c10d_control::handshake::Failure;
use c10d_control::node::Node;

use super::{Acceptor, Link};

pub(crate) type Offers = ();

#[derive(Debug)]
pub(crate) enum Listener {}

impl Listener {
    pub(crate) fn bind() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn address(&self) -> String {
        match *self {}
    }

    pub(crate) fn serve(self, _: &Arc<Node>, _: Arc<Offers>, _: usize, _: impl Acceptor) {
        match self {}
    }
}

pub(crate) async fn dial(
    _: &Node,
    _: usize,
    _: &str,
    _: usize,
) -> Result<Option<Box<dyn Link>>, Failure> {
    Err(Failure::Fatal(io::ErrorKind::Unsupported.into()))
}

#[derive(Clone, Debug)]
pub(crate) enum Lifeline {}

impl Lifeline {
    pub(crate) fn is_broken(&self) -> bool {
        match *self {}
    }

    pub(crate) fn is_held(&self) -> bool {
        match *self {}
    }

    pub(crate) fn hold_during(&self, _: impl FnOnce()) {
        match *self {}
    }
}
