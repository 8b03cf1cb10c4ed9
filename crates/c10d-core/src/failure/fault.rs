//! What a backend reports when it cannot complete a call.

use std::time::Duration;

use super::Cause;
use crate::Error;
use crate::call::Stamp;

/// What a call has noticed. Ranks are ranks of its group.
///
/// One rank's view seldom shows the root cause: a peer that is gone may only have given up on a
/// third rank. So every suspicion goes to the control plane, which asks other ranks before it names
/// a cause.
#[derive(Clone, Debug)]
pub enum Suspicion {
    /// The call has waited a while for this rank. It `is_idle` if it has no deadline and no thread
    /// waits for it. Mostly this ends without a failure.
    Slow { rank: usize, is_idle: bool },
    /// The deadline passed. With `roll_call`, all ranks are asked however many there are.
    Expired { timeout: Duration, waiting_on: Vec<usize>, roll_call: bool },
    /// The call needs this rank, which has left the group.
    Gone(usize),
    /// The call is a receive from any rank, and all other ranks have left the group.
    AllGone,
    /// The data connection to this rank broke, and may have lost something of the group's.
    Severed(usize),
    /// This rank's stamp is not ours.
    Disagrees { rank: usize, stamp: Stamp },
    /// The cause is already known, so the control plane asks no other rank.
    Certain(Cause),
}

/// Why a backend stopped a call. The group finds the cause and words the error.
#[derive(Debug)]
pub enum Fault {
    /// The group has already failed.
    Poisoned,
    /// A posted receive was withdrawn.
    Cancelled,
    /// Something is wrong with a peer.
    Suspect(Box<Suspicion>),
    /// This rank cannot go on. Its peers see an abort.
    Local(Box<Error>),
}

impl From<Suspicion> for Fault {
    fn from(suspicion: Suspicion) -> Self {
        Self::Suspect(Box::new(suspicion))
    }
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Suspicion::Certain(cause).into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Local(Box::new(error))
    }
}

impl Fault {
    /// What to tell the control plane, if it does not know yet.
    pub fn suspicion(&self, rank: usize) -> Option<Suspicion> {
        match self {
            Self::Poisoned | Self::Cancelled => None,
            Self::Suspect(suspicion) => Some((**suspicion).clone()),
            Self::Local(error) => {
                Some(Suspicion::Certain(Cause::Aborted { rank, reason: error.to_string() }))
            }
        }
    }
}
