//! The backends: which exist, and how each is started.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use c10d_control::node::Node;
use c10d_core::backend::Backend;
use c10d_core::process::Private;
use c10d_core::state::GroupState;
use c10d_core::topology::Place;
use c10d_core::{Error, Result, Topology};

use crate::settings::Settings;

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

/// Every backend of this release, and whether it is compiled in and usable here.
pub fn backends() -> Vec<BackendInfo> {
    let describe = |name, compiled: bool| BackendInfo {
        name,
        compiled,
        library: None,
        problem: (!compiled).then(|| {
            format!(
                "the {name} backend is not compiled in; enable the cargo feature `{name}` of c10d"
            )
        }),
    };
    vec![describe("gloo", cfg!(feature = "gloo"))]
}

/// A backend before the ranks have met.
pub(crate) trait Driver {
    /// What it must tell the other ranks.
    fn card(&self) -> Vec<u8>;

    fn start(self: Box<Self>, met: Met<'_>) -> Result<Box<dyn Backend>>;
}

/// What a backend is given once they have.
pub(crate) struct Met<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) node: &'a Arc<Node>,
    pub(crate) listener: Option<Private<TcpListener>>,
    pub(crate) world: Arc<GroupState>,
    pub(crate) places: &'a [Place],
    pub(crate) topology: &'a Topology,
    pub(crate) cards: Vec<Vec<u8>>,
    pub(crate) time_left: Duration,
}

pub(crate) fn driver(settings: &Settings) -> Result<Box<dyn Driver>> {
    #[cfg(feature = "gloo")]
    if settings.backend == "gloo" {
        return gloo::driver(settings);
    }
    let known = backends();
    Err(
        match known
            .iter()
            .find(|backend| backend.name == settings.backend)
            .and_then(|backend| backend.problem.clone())
        {
            Some(problem) => Error::unavailable(problem),
            None => {
                let names: Vec<_> = known.iter().map(|backend| backend.name).collect();
                Error::config(format!(
                    "C10D_BACKEND is {:?}, but must be one of: {}",
                    settings.backend,
                    names.join(", ")
                ))
            }
        },
    )
}

#[cfg(feature = "gloo")]
mod gloo {
    use c10d_gloo_like::setup::{self, Choices, Directory, Setup};

    use super::{Backend, Driver, Error, Met, Result, Settings};
    use crate::Transport;

    pub(super) fn driver(settings: &Settings) -> Result<Box<dyn Driver>> {
        let transport = match settings.transport {
            Transport::Auto => setup::Transport::Auto,
            Transport::Shm => setup::Transport::Shm,
            Transport::Tcp => setup::Transport::Tcp,
        };
        let choices = Choices::new(&settings.algorithm, settings.reproducible)?;
        Ok(Box::new(Setup::new(transport, choices, settings.launch.world_size)?))
    }

    impl Driver for Setup {
        fn card(&self) -> Vec<u8> {
            postcard::to_stdvec(&Setup::card(self)).expect("a card has no unsized sequences")
        }

        fn start(self: Box<Self>, met: Met<'_>) -> Result<Box<dyn Backend>> {
            let decode = |(rank, card): (usize, &Vec<u8>)| {
                postcard::from_bytes(card).map_err(|_| {
                    Error::config(format!("init: the record of rank {rank} is damaged"))
                })
            };
            let cards = met.cards.iter().enumerate().map(decode).collect::<Result<_>>()?;
            let directory = Directory::new(
                met.settings.launch.rank,
                met.places,
                met.topology,
                cards,
                met.settings.stack_size,
            )?;
            self.finish(met.node, met.listener, directory, met.world, met.time_left)
        }
    }
}
