//! Everything that needs the `shm` feature. `absent.rs` stands in when it is off.

mod connect;
mod table;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};

use c10d_core::backend::Control;
use c10d_sys::process::CloseOnFork;
use parking_lot::Mutex;
use shm_transport::raw::Handle;
pub(crate) use shm_transport::raw::{Lifeline, WaitPolicy};

pub(crate) use self::connect::{dial, serve};
pub(crate) use self::table::{Attachment, Seat, capacity};

pub(crate) const AVAILABLE: bool = true;

#[derive(Debug)]
pub(crate) struct Listener(CloseOnFork<shm_transport::Listener>);

impl Listener {
    pub(crate) fn bind() -> io::Result<Self> {
        Ok(Self(CloseOnFork::new(shm_transport::Listener::bind()?)))
    }

    pub(crate) fn address(&self) -> String {
        self.0.local_addr().to_string()
    }
}

/// What a rank shares with the others of its host, across all groups.
#[derive(Debug, Default)]
pub(crate) struct Neighbourhood {
    /// The segments of the groups that this rank is forming as a leader, by group id.
    offers: Mutex<HashMap<u64, Arc<Handle>>>,
    /// The neighbours' lifelines, by rank in the job.
    lifelines: OnceLock<Vec<(usize, Lifeline)>>,
}

impl Neighbourhood {
    /// Reports the neighbours that have died, whose sockets may stay open for seconds yet.
    pub(crate) fn check_lifelines(&self, control: &dyn Control) {
        for &(rank, ref lifeline) in self.lifelines.get().into_iter().flatten() {
            if lifeline.is_broken() && !control.is_gone(rank) {
                control.report_death(rank);
            }
        }
    }
}
