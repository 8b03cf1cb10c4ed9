//! What a rank and its `c10d run` tell each other, where the job is to go on without failed ranks.
//!
//! Each such launcher serves a small store of its own, its desk. Unlike the job's store, that lives
//! as long as any rank of the node does.

use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use c10d_core::{Result, Store};
use c10d_store::{TcpStore, TcpStoreOptions};
use c10d_sys::wait_notice;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Master;
use super::tls::{TLS_VARIABLES, tls_files};
use super::variables::{text, variable};

/// A launcher that takes longer is stopped, and the job does not wait for it.
const LIMIT: Duration = Duration::from_secs(2);

/// Names a process that a launcher has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub launcher: u64,
    /// Counts the launcher's processes from 0.
    pub serial: u32,
}

/// Who makes up a job. Processes that no launcher has started are left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roll {
    /// Rises with each new group.
    pub epoch: u64,
    /// Whether the job takes no more newcomers.
    pub is_final: bool,
    pub members: Vec<Ticket>,
    /// The latest that it has gone on without.
    pub former: Vec<Ticket>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// A rank is waiting for all others to start.
    Starting,
    Roll(Roll),
}

/// A rank's line to its launcher.
#[derive(Debug)]
pub struct Desk {
    pub ticket: Ticket,
    port: u16,
    client: Mutex<Option<TcpStore>>,
}

impl Desk {
    pub const VARIABLE: &str = "C10D_LAUNCHER";
    /// The queue of the ranks' reports.
    const REPORTS: &str = "reports";
    /// Once the job's store is lost, a host on which it has a successor.
    pub const SUCCESSOR: &str = "successor";

    /// The value of the [`VARIABLE`](Self::VARIABLE).
    pub fn describe(port: u16, Ticket { launcher, serial }: Ticket) -> impl fmt::Display {
        format!("{port}/{launcher}/{serial}")
    }

    pub fn from_environment() -> Result<Option<Self>> {
        variable(Self::VARIABLE, "what `c10d run` has set", |text| {
            let [port, launcher, serial] = text.split('/').collect::<Vec<_>>()[..] else {
                return None;
            };
            let ticket = Ticket { launcher: launcher.parse().ok()?, serial: serial.parse().ok()? };
            Some(Self { ticket, port: port.parse().ok()?, client: Mutex::default() })
        })
    }

    /// The options of a launcher's stores, and so of their clients.
    pub fn options() -> Result<TcpStoreOptions> {
        let options = TcpStoreOptions::default().secret(text("C10D_SECRET")?.unwrap_or_default());
        Ok(options.tls_files(tls_files(TLS_VARIABLES)?))
    }

    fn request<T>(&self, request: impl FnOnce(&TcpStore) -> Result<T>) -> Result<T> {
        let mut client = self.client.lock();
        let client = match &mut *client {
            Some(client) => client,
            none => none.insert(TcpStore::connect(
                (Ipv4Addr::LOCALHOST, self.port),
                &Self::options()?.timeout(LIMIT),
            )?),
        };
        request(client)
    }

    pub fn report(&self, report: &Report) {
        let bytes = postcard::to_stdvec(report).expect("a report has no unsized sequences");
        if let Err(error) = self.request(|desk| desk.queue_push(Self::REPORTS, &bytes)) {
            wait_notice::warn(&format!("cannot tell the launcher who is in the job: {error}"));
        }
    }

    /// For the launcher: the next report on its `desk`.
    pub fn next_report(desk: &dyn Store) -> Result<Option<Report>> {
        let bytes = desk.queue_pop(Self::REPORTS, Duration::ZERO)?;
        Ok(bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()))
    }

    /// Where a newcomer should knock in place of `master`, if the launcher knows better.
    pub fn redirect(&self, master: &Master) -> Option<Master> {
        let host = self.request(|desk| desk.get(Self::SUCCESSOR)).ok()??;
        Some(Master { host: String::from_utf8(host).ok()?, port: master.port })
    }
}
