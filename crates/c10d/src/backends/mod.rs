//! The backends: which exist, and how each is started.

#[cfg(any(feature = "gloo", feature = "nccl"))]
mod gloo;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg(feature = "nccl")]
mod nccl;

use c10d_core::{Error, Result};

use crate::driver::Driver;
use crate::settings::Settings;

const NAMES: [&str; 3] = ["gloo", "nccl", "mpi"];

/// One entry of [`backends`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackendInfo {
    /// The name that [`Builder::backend`](crate::Builder::backend) takes, and that of its cargo feature.
    pub name: &'static str,
    /// Whether that feature is on.
    pub compiled: bool,
    /// The library that it runs on and its version, if it needs one and has found it.
    pub library: Option<String>,
    /// Why it cannot be used here, with the remedy; `None` if it can.
    pub problem: Option<String>,
}

fn switched_off(name: &str) -> String {
    format!("the {name} backend is not compiled in; enable the cargo feature `{name}` of c10d")
}

/// Every backend of this release, and whether it is compiled in and usable here.
///
/// With the `nccl` feature this starts CUDA's driver, which a child forked afterwards cannot use.
///
/// ```
/// for backend in c10d::backends() {
///     println!("{}: {}", backend.name, backend.problem.as_deref().unwrap_or("usable"));
/// }
/// ```
pub fn backends() -> Vec<BackendInfo> {
    let describe = |name| {
        let (compiled, (library, problem)) = match name {
            #[cfg(feature = "gloo")]
            "gloo" => (true, (None, None)),
            #[cfg(feature = "nccl")]
            "nccl" => (true, nccl::probe()),
            #[cfg(feature = "mpi")]
            "mpi" => (true, (Some(c10d_mpi::setup::library()), None)),
            _ => (false, (None, Some(switched_off(name)))),
        };
        BackendInfo { name, compiled, library, problem }
    };
    NAMES.map(describe).into()
}

/// Fails in a child that was forked while a group was open.
///
/// The parent's threads may have been parked in `parking_lot`'s process-wide table. The child
/// inherits their entries but not the threads, so wake-ups meant for its own threads could be lost.
pub(crate) fn check_can_init() -> Result<()> {
    if c10d_sys::process::was_forked_with_groups() {
        return Err(Error::unavailable(
            "init: this process was forked while its parent had a group open; fork before `init`, or start it with `exec`",
        ));
    }
    Ok(())
}

/// A backend whose ranks meet through a store.
pub(crate) fn driver(settings: &Settings) -> Result<Box<dyn Driver>> {
    check_can_init()?;
    match &*settings.backend {
        #[cfg(feature = "gloo")]
        "gloo" => Ok(Box::new(gloo::setup(settings)?)),
        #[cfg(feature = "nccl")]
        "nccl" => Ok(Box::new(nccl::Setup::new(settings)?)),
        #[cfg(feature = "mpi")]
        "mpi" => Err(Error::unsupported(
            "the mpi backend cannot shrink or grow a group; use gloo or nccl",
        )),
        name if NAMES.contains(&name) => Err(Error::unavailable(switched_off(name))),
        name => Err(Error::config(format!(
            "C10D_BACKEND is {name:?}, but must be one of: {}",
            NAMES.join(", ")
        ))),
    }
}
