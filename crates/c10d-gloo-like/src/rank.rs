//! What all groups of one rank share, apart from its messages.

use std::sync::{Arc, OnceLock};

use c10d_control::node::Node;
use c10d_control::plane::Sign;
use c10d_core::Result;
use c10d_core::backend::Control;
use c10d_sys::crew::Crew;
use c10d_sys::wait::WaitPolicy;

use crate::links::local::{Lifeline, Offers};
use crate::peers::PeerTable;
use crate::select::Choices;

#[derive(Debug)]
pub(crate) struct RankContext {
    pub(crate) node: Arc<Node>,
    pub(crate) peers: PeerTable,
    pub(crate) choices: Choices,
    /// How many TCP connections make up each link that this rank dials.
    pub(crate) sockets: u8,
    pub(crate) wait_policy: WaitPolicy,
    /// The threads that help with large calls, in any group.
    pub(crate) crew: Arc<Crew>,
    pub(crate) stack_size: usize,
    pub(crate) offers: Arc<Offers>,
    /// The neighbours' lifelines, by rank in the job. Set when the job's first group has formed.
    lifelines: OnceLock<Vec<(usize, Lifeline)>>,
}

impl RankContext {
    pub(crate) fn new(
        node: Arc<Node>,
        peers: PeerTable,
        choices: Choices,
        sockets: u8,
        stack_size: usize,
    ) -> Result<Self> {
        Ok(Self {
            crew: Arc::new(Crew::new(choices.threads, peers.oversubscribed, stack_size)?),
            wait_policy: WaitPolicy::new(peers.oversubscribed),
            offers: Arc::default(),
            lifelines: OnceLock::new(),
            node,
            peers,
            choices,
            sockets,
            stack_size,
        })
    }

    /// Takes the neighbours' lifelines, and shows them to the control plane.
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    pub(crate) fn watch(&self, lifelines: Vec<(usize, Lifeline)>) {
        let lifelines = self.lifelines.get_or_init(|| lifelines).clone();
        self.node.watch_lifelines(move |rank| match lifelines.iter().find(|it| it.0 == rank) {
            Some((_, lifeline)) if lifeline.is_broken() => Sign::Dead,
            Some((_, lifeline)) if lifeline.is_held() => Sign::Alive,
            _ => Sign::None,
        });
    }

    /// Reports the neighbours that have died, whose sockets may stay open for seconds yet.
    pub(crate) fn check_lifelines(&self) {
        let Some(lifelines) = self.lifelines.get() else { return };
        for (rank, lifeline) in lifelines {
            if lifeline.is_broken() && !self.node.plane.is_gone(*rank) {
                self.node.plane.report_death(*rank);
            }
        }
    }
}
