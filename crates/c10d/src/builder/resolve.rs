//! Builder first, then environment, then default.

use std::time::Duration;

use c10d_bootstrap::launch::{self, Launch, Method, TLS_VARIABLES, flag, path, text, variable};
use c10d_core::ranks::check_world_size;
use c10d_core::{Error, Result, Transport};
use c10d_sys::process::{DEFAULT_STACK_SIZE, check_stack_size};

use super::Builder;
use crate::settings::{NCCL_LIBRARY, Redacted, Settings};

/// The value that is `set`, or else the one from `read`, which is not called otherwise.
fn or<T>(set: Option<T>, read: impl FnOnce() -> Result<Option<T>>) -> Result<Option<T>> {
    if set.is_some() { Ok(set) } else { read() }
}

fn parse_transport(text: &str) -> Option<Transport> {
    [("auto", Transport::Auto), ("shm", Transport::Shm), ("tcp", Transport::Tcp)]
        .into_iter()
        .find(|(name, _)| text.eq_ignore_ascii_case(name))
        .map(|(_, transport)| transport)
}

/// How many sockets or threads to use.
fn count(name: &str, set: Option<usize>) -> Result<u8> {
    const MOST: u8 = 64;
    let accepts = format!("a number from 1 to {MOST}");
    let count = or(set, || launch::number(name, &accepts))?.unwrap_or(1);
    let valid = u8::try_from(count).ok().filter(|count| (1..=MOST).contains(count));
    valid.ok_or_else(|| Error::config(format!("{name} is {count}, but must be {accepts}")))
}

fn debug_level(name: &str) -> Result<Option<bool>> {
    variable(name, "off, info or detail", |level| match &*level.to_ascii_lowercase() {
        "detail" => Some(true),
        "off" | "info" | "0" | "false" | "no" => Some(false),
        _ => None,
    })
}

impl Builder {
    /// Whether `C10D_JOIN` speaks of this group, and not of another in the same process.
    pub(super) fn is_newcomer(&self) -> Result<bool> {
        Ok(self.rank.is_none() && flag("C10D_JOIN")?.unwrap_or(false))
    }

    pub(crate) fn resolve(self, is_newcomer: bool) -> Result<Settings> {
        let backend = or(self.backend, || text("C10D_BACKEND"))?
            .map(|name| name.trim().to_ascii_lowercase())
            .filter(|name| name != "cpu")
            .unwrap_or("gloo".into());
        let url = or(self.init_method, || {
            if self.store.is_some() { Ok(None) } else { text("C10D_INIT_METHOD") }
        })?;
        let is_default = url.as_deref().is_none_or(|url| url.trim().eq_ignore_ascii_case("env://"));
        let alone = match &*backend {
            "mpi" => launch::Alone::Always,
            _ if is_default && self.store.is_none() => launch::Alone::IfNoOthersShow,
            _ => launch::Alone::Never,
        };
        let mut launch = match is_newcomer {
            true => Launch::of_newcomer()?,
            false => Launch::detect(self.rank, self.world_size, alone)?,
        };
        let min_world_size = self.min_world_size.unwrap_or(1);
        check_world_size("min_world_size", min_world_size)?;
        launch.job_id = or(self.job_id, || text("C10D_JOB_ID"))?.or(launch.job_id);
        let method = match (self.store, url) {
            (Some(_), Some(_)) => {
                return Err(Error::config(
                    "the builder has both a store and an init method; give it one",
                ));
            }
            // MPI needs no store, and a program that names one must still run on it.
            _ if backend == "mpi" => Method::Private,
            (Some(store), None) => Method::Given(store),
            (None, url) => Method::resolve(url.as_deref().unwrap_or("env://"), &launch)?,
        };
        let stack_size = self.stack_size.unwrap_or(DEFAULT_STACK_SIZE);
        check_stack_size(stack_size)?;
        let timeout =
            or(self.timeout, || variable("C10D_TIMEOUT", launch::TIMES, launch::parse_time))?;
        let warn_after =
            or(self.warn_after, || variable("C10D_WARN_AFTER", launch::TIMES, launch::parse_time))?;
        let ifname = or(self.socket_ifname, || text("C10D_SOCKET_IFNAME"))?;
        let checked = or(self.checked, || debug_level("C10D_DEBUG"))?;
        let transport =
            or(self.transport, || variable("C10D_TRANSPORT", "auto, shm or tcp", parse_transport))?;
        let socket_ifname = or(ifname.clone(), || text("GLOO_SOCKET_IFNAME"))?;
        let host_id = or(self.host_id, || text("C10D_HOST_ID"))?;
        let algorithm = or(self.algorithm, || text("C10D_ALGORITHM"))?;
        let reproducible = or(self.reproducible, || flag("C10D_REPRODUCIBLE"))?;
        let checked = or(checked, || debug_level("TORCH_DISTRIBUTED_DEBUG"))?;
        let secret = match self.secret {
            Some(secret) => secret,
            None => Redacted(text("C10D_SECRET")?.unwrap_or_default().into_bytes()),
        };
        let tls_files = or(self.tls, || launch::tls_files(TLS_VARIABLES))?;
        let tls = tls_files.as_ref().map(c10d_store::load_tls).transpose()?;
        Ok(Settings {
            backend,
            method,
            launch,
            timeout: timeout.unwrap_or(Duration::from_secs(600)),
            warn_after: warn_after.unwrap_or(Duration::from_secs(60)),
            transport: transport.unwrap_or(Transport::Auto),
            socket_ifname,
            nccl_ifname: ifname,
            sockets: count("C10D_SOCKETS", self.sockets)?,
            threads: count("C10D_THREADS", self.threads)?,
            host_id,
            algorithm: algorithm.unwrap_or_default(),
            reproducible: reproducible.unwrap_or(false),
            checked: checked.unwrap_or(false),
            trace_dir: self.trace_dir.or_else(|| path("C10D_TRACE_DIR")),
            device: self.device,
            nccl_library: self.nccl_library.or_else(|| path(NCCL_LIBRARY)),
            #[cfg(feature = "nccl")]
            gpu: self.gpu,
            secret,
            tls_files,
            tls,
            object_limit: self.object_limit.unwrap_or(1 << 30),
            stack_size,
            min_world_size,
            is_elastic: false,
            ticket: None,
        })
    }
}
