//! Being looked at: the nameplate, the door, the answers to visitors, and the warning of a hang.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::Scribe;
use c10d_core::backend::Control;
use c10d_sys::process::CloseOnFork;
use c10d_sys::{host, nameplate, process, wait_notice};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::{UnixListener, UnixStream};

use super::Node;
use crate::handshake::{Credentials, Purpose, VERSION};
use crate::inspection::visitor::Visitor;
use crate::inspection::{Errand, Holdup, Nameplate, Report};
use crate::wire;

/// How many ranks the one that warns calls at a time. The job may have few descriptors to spare.
const CALLS_AT_ONCE: usize = 16;

impl Node {
    /// Lets visitors find this rank, and warns of calls that have waited for `warn_after`.
    pub fn receive_visitors(
        self: &Arc<Self>,
        scribe: &Arc<Scribe>,
        warn_after: Duration,
        stack_size: usize,
    ) {
        self.scribe.get_or_init(|| scribe.clone());
        let weak = Arc::downgrade(scribe);
        self.plane.on_cancellation(move || weak.upgrade().into_iter().for_each(|it| it.seal(())));

        let &Credentials { job, rank, world_size, ref secret, ref tls } = self.credentials();
        let nameplate = Nameplate {
            version: VERSION,
            job,
            rank,
            world_size,
            has_secret: secret.is_set(),
            has_tls: tls.is_some(),
            has_trace_dir: scribe.has_directory(),
            network: host::network_namespace().ok(),
            addresses: self.sockets.first_addresses(),
            door: String::new(),
        };
        // A sandbox may forbid this. The job then runs as well, but cannot be found from this host.
        let nameplate = self.open_door(nameplate.clone()).unwrap_or(nameplate);
        let visitor = Visitor::of_rank(nameplate, self.credentials().clone());
        self.spawn(self.clone().warn_of_hangs(visitor, warn_after, stack_size));
    }

    fn open_door(self: &Arc<Self>, nameplate: Nameplate) -> io::Result<Nameplate> {
        let (listener, door) = nameplate::open_door()?;
        let nameplate = Nameplate { door, ..nameplate };
        let hung = nameplate::hang(&serde_json::to_vec(&nameplate)?)?;
        let node = self.clone();
        self.spawn(async move {
            let _hung = hung;
            if let Ok(listener) = listener.try_map(UnixListener::from_std) {
                node.clone().accept(listener, |stream| node.clone().answer_door(stream)).await;
            }
        });
        Ok(nameplate)
    }

    async fn answer_door(self: Arc<Self>, mut stream: CloseOnFork<UnixStream>) -> io::Result<()> {
        nameplate::check_user(&stream)?;
        match (Errand::parse(stream.read_u8().await?), self.scribe.get()) {
            // In a larger job a visitor comes over TCP, and so needs a certificate if the ranks do.
            (Some(Errand::Visit), _) if self.credentials().world_size == 1 => {
                let (_, purpose) = self.credentials().answer(&mut *stream).await?;
                self.answer_visitor(&mut *stream, purpose).await?;
            }
            (Some(Errand::SealOwn), Some(scribe)) => scribe.seal(stream),
            (Some(Errand::SealAll), Some(scribe)) => {
                self.plane.cancel().await;
                scribe.seal(stream);
            }
            _ => {}
        }
        Ok(())
    }

    /// It runs as part of the handshake, so a visitor that does not read is dropped in time.
    pub(super) async fn answer_visitor(
        &self,
        stream: &mut (impl AsyncWrite + Unpin),
        purpose: Purpose,
    ) -> io::Result<()> {
        let document = match (purpose, self.scribe.get()) {
            (Purpose::Report, Some(scribe)) => {
                serde_json::to_vec(&Report::new(&scribe.snapshot(), &self.plane.groups()))?
            }
            (Purpose::Record, Some(scribe)) => serde_json::to_vec(&scribe.snapshot())?,
            _ => return Ok(()),
        };
        wire::write_document(stream, &document).await
    }

    async fn warn_of_hangs(self: Arc<Self>, visitor: Visitor, after: Duration, stack_size: usize) {
        loop {
            let (group, wait) = self.plane.await_turn_to_warn(after).await;
            let least = Duration::from_secs(1).min(after / 2);
            let cause = match visitor.gather(|_| None, CALLS_AT_ONCE).await {
                Ok(replies) => match Holdup::find(&replies, least) {
                    Some(holdup) => holdup.sentence,
                    None => continue,
                },
                Err(error) => format!("cannot ask the other ranks: {}", process::explain(&error)),
            };
            let text = wait_notice::printable(&format!(
                "group {group}, {} has waited {:.0} s: {cause}; see `c10d status {}` on {}",
                wait.call_id,
                wait.waited.as_secs_f64(),
                std::process::id(),
                host::name()
            ));
            // Standard error may be a pipe that is full.
            let _ = process::spawn("c10d-warning", stack_size, move || wait_notice::warn(&text));
        }
    }
}
