//! Looking at a job that runs.
//!
//! Each rank hangs a [`Nameplate`] with the addresses of all. A [`visitor`] that finds one calls every
//! rank directly, so it depends on no single rank, and the control plane's links see nothing of it.
//! Each gives a [`Report`], and together those show the [`Holdup`].

mod holdup;
mod nameplate;
mod report;
pub mod visitor;

pub use self::holdup::Holdup;
pub(crate) use self::nameplate::Errand;
pub use self::nameplate::{Nameplate, Resident};
pub use self::report::{GroupReport, Reply, Report, WaitReport};
