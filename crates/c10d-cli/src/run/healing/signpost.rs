//! Keeping a healing job findable: the job's store says where the hub is. Once that store is lost,
//! each launcher keeps a successor on its own host, which says the same.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use c10d::store::{PrefixStore, Store, TcpStore, TcpStoreOptions};
use c10d_bootstrap::launch::Master;
use c10d_sys::countdown::Countdown;
use serde::{Deserialize, Serialize};

use super::Shared;
use super::ledger::Node;

const KEY: &str = "hub";
const POLL: Duration = Duration::from_millis(250);
/// How long a signpost may lead nowhere before it is taken for that of a job that has crashed.
const HANDOVER_LIMIT: Duration = Duration::from_secs(6);

#[derive(Serialize, Deserialize)]
struct Signpost {
    hub: Node,
    founders: Vec<u64>,
    policy: String,
}

/// What a launcher needs to put up a signpost.
#[derive(Clone)]
pub(in crate::run) struct Site {
    pub(in crate::run) master: Master,
    pub(in crate::run) run_id: String,
    /// The launchers' part of the job's store, and its prefix.
    pub(in crate::run) store: Arc<dyn Store>,
    pub(in crate::run) prefix: String,
    /// The flags that must be the same on all nodes.
    pub(in crate::run) policy: String,
}

impl Site {
    /// The hub of a job that is running already, and that has not just been started with the node `own`.
    pub(in crate::run) fn find_hub(
        &self,
        own: Option<u64>,
        options: &TcpStoreOptions,
    ) -> anyhow::Result<Option<Node>> {
        let countdown = Countdown::start(HANDOVER_LIMIT);
        while let Some(bytes) = self.store.get(KEY)? {
            let Signpost { hub, founders, policy } = serde_json::from_slice(&bytes)?;
            if own.is_some_and(|own| founders.contains(&own)) {
                break;
            }
            let desk = TcpStore::connect(hub.desk, &options.clone().timeout(Duration::ZERO));
            let owner = desk.and_then(|desk| desk.get(Master::OWNER)).ok().flatten();
            if owner.is_some_and(|owner| owner == hub.id.to_string().as_bytes()) {
                ensure!(
                    policy == self.policy,
                    "this node has {} but the job has {policy}",
                    self.policy
                );
                return Ok(Some(hub));
            }
            if countdown.is_over() {
                self.store.delete(KEY)?;
            }
            thread::sleep(POLL);
        }
        Ok(None)
    }
}

impl Shared {
    /// Watches the job's store, and notes if it is lost. A launcher that is started again in its place
    /// serves an empty one, and must find the signpost there too, or it would start a second job.
    pub(super) fn watch_store(&self, site: &Site) {
        let mut outcome = self.post(&*site.store, site, false);
        while outcome.is_err() && !self.state.lock().is_closed {
            self.state.lock().has_lost_store = true;
            thread::sleep(POLL);
            let at_once = self.options.clone().timeout(Duration::ZERO);
            let store = site.master.connect(Some(&site.run_id), "its host", &at_once);
            outcome = store
                .and_then(|store| self.post(&PrefixStore::new(&*site.prefix, store), site, true));
        }
    }

    pub(super) fn keep_successor(&self, site: &Site) {
        while !self.state.lock().is_closed {
            let successor = site.master.succeed(&site.run_id, &self.options);
            // It fails if a rank that served it has ended, or another job has the port.
            let _ = successor
                .and_then(|store| self.post(&PrefixStore::new(&*site.prefix, store), site, true));
            thread::sleep(POLL);
        }
    }

    /// Keeps the signpost in `store` up to date until the job ends. In the job's own store only the
    /// hub writes it.
    fn post(&self, store: &dyn Store, site: &Site, is_successor: bool) -> c10d::Result<()> {
        loop {
            let state = self.state.lock();
            let hub = state.ledger.living().next().map(|entry| entry.node.clone());
            let founders = state.ledger.nodes.iter().filter(|entry| entry.node.is_founder);
            let founders = founders.map(|entry| entry.node.id).collect();
            let (is_closed, is_over) = (state.is_closed, state.ledger.verdict.is_some());
            drop(state);
            match hub.filter(|hub| is_successor || hub.id == self.own.id) {
                _ if is_closed => return Ok(()),
                Some(_) if is_over => drop(store.delete(KEY)?),
                Some(hub) => {
                    let signpost = Signpost { hub, founders, policy: site.policy.clone() };
                    store.set(
                        KEY,
                        &serde_json::to_vec(&signpost).expect("it has only text for keys"),
                    )?;
                }
                None => drop(store.check(&[KEY])?),
            }
            thread::sleep(POLL);
        }
    }
}
