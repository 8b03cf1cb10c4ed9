//! Builder first, then environment, then default.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use c10d_core::process::DEFAULT_STACK_SIZE;
use c10d_core::{Error, MAX_WORLD_SIZE, Result, Store};
use c10d_store::MemoryStore;
use c10d_store::launch::{self, Master, flag, number, text, variable};

use crate::{Builder, Transport};

const LEAST_STACK_SIZE: usize = 256 << 10;

/// Bytes that stay out of logs.
#[derive(Clone, Default)]
pub(crate) struct Hidden(pub(crate) Vec<u8>);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

pub(crate) enum Meeting {
    Given(Arc<dyn Store>),
    Tcp(Master),
}

pub(crate) struct Settings {
    pub(crate) backend: String,
    pub(crate) meeting: Meeting,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    /// Whether the launcher says that all ranks are on this host.
    pub(crate) one_host: bool,
    pub(crate) timeout: Duration,
    pub(crate) transport: Transport,
    pub(crate) socket_ifname: Option<String>,
    pub(crate) host_id: Option<String>,
    pub(crate) algorithm: String,
    pub(crate) reproducible: bool,
    pub(crate) checked: bool,
    pub(crate) trace_dir: Option<PathBuf>,
    pub(crate) secret: Hidden,
    pub(crate) object_limit: usize,
    pub(crate) stack_size: usize,
}

/// The environment is not even read for what is already set.
fn or<T>(set: Option<T>, read: impl FnOnce() -> Result<Option<T>>) -> Result<Option<T>> {
    set.map_or_else(read, |value| Ok(Some(value)))
}

/// Seconds, or a time with units.
fn parse_timeout(text: &str) -> Option<Duration> {
    let timeout = match text.parse::<f64>() {
        Ok(f64::INFINITY) => Some(Duration::MAX),
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    };
    timeout.filter(|timeout| !timeout.is_zero())
}

fn parse_transport(text: &str) -> Option<Transport> {
    [("auto", Transport::Auto), ("shm", Transport::Shm), ("tcp", Transport::Tcp)]
        .into_iter()
        .find(|(name, _)| text.eq_ignore_ascii_case(name))
        .map(|(_, transport)| transport)
}

fn debug_level(name: &str) -> Result<Option<bool>> {
    variable(name, "off, info or detail", |level| match &*level.to_ascii_lowercase() {
        "detail" => Some(true),
        "off" | "info" | "0" | "false" => Some(false),
        _ => None,
    })
}

impl Settings {
    pub(crate) fn resolve(builder: Builder) -> Result<Self> {
        let rank = or(builder.rank, || number("RANK", "a rank, counted from 0"))?;
        let (rank, world_size) = match (
            rank,
            or(builder.world_size, || number("WORLD_SIZE", "a number of ranks"))?,
        ) {
            (Some(rank), Some(world_size)) => (rank, world_size),
            (None, Some(1)) => (0, 1),
            (None, None)
                if builder.store.is_none()
                    && builder.init_method.as_deref().is_none_or(|url| url == "env://") =>
            {
                (0, 1)
            }
            (None, _) => {
                return Err(Error::config(
                    "the rank is not set; set RANK, or start the job with `c10d run` or `torchrun`",
                ));
            }
            (_, None) => {
                return Err(Error::config(
                    "the world size is not set; set WORLD_SIZE, or start the job with `c10d run` or `torchrun`",
                ));
            }
        };
        if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
            return Err(Error::config(format!(
                "WORLD_SIZE is {world_size}, but must be from 1 to {MAX_WORLD_SIZE}"
            )));
        }
        if rank >= world_size {
            return Err(Error::config(format!(
                "RANK is {rank}, but must be less than WORLD_SIZE, which is {world_size}"
            )));
        }
        let meeting = match (builder.store, builder.init_method.as_deref()) {
            (Some(_), Some(_)) => {
                return Err(Error::config(
                    "the builder has both a store and an init method; give it one",
                ));
            }
            (Some(store), None) => Meeting::Given(store),
            (None, None | Some("env://")) if world_size == 1 => {
                Meeting::Given(Arc::new(MemoryStore::new()))
            }
            (None, url) => Meeting::Tcp(Master::from_url(url.unwrap_or("env://"))?),
        };
        let stack_size = builder.stack_size.unwrap_or(DEFAULT_STACK_SIZE);
        if stack_size < LEAST_STACK_SIZE {
            return Err(Error::config(format!(
                "the stack size is {stack_size}, but must be at least {LEAST_STACK_SIZE} bytes"
            )));
        }
        let timeout = or(builder.timeout, || {
            variable(
                "C10D_TIMEOUT",
                "a time above zero, such as 90, 500ms, 10m or inf",
                parse_timeout,
            )
        })?;
        let ifname = or(builder.socket_ifname, || text("C10D_SOCKET_IFNAME"))?;
        let checked = or(builder.checked, || debug_level("C10D_DEBUG"))?;
        let trace_dir = || {
            text("C10D_TRACE_DIR").map_or_else(
                |_| env::var_os("C10D_TRACE_DIR").map(PathBuf::from),
                |path| path.map(PathBuf::from),
            )
        };
        Ok(Self {
            backend: or(builder.backend, || text("C10D_BACKEND"))?
                .map_or("gloo".into(), |name| name.trim().to_ascii_lowercase()),
            meeting,
            rank,
            world_size,
            one_host: launch::is_one_host(world_size)?,
            timeout: timeout.unwrap_or(Duration::from_secs(600)),
            transport: or(builder.transport, || {
                variable("C10D_TRANSPORT", "auto, shm or tcp", parse_transport)
            })?
            .unwrap_or(Transport::Auto),
            socket_ifname: or(ifname, || text("GLOO_SOCKET_IFNAME"))?,
            host_id: or(builder.host_id, || text("C10D_HOST_ID"))?,
            algorithm: or(builder.algorithm, || text("C10D_ALGORITHM"))?.unwrap_or_default(),
            reproducible: or(builder.reproducible, || flag("C10D_REPRODUCIBLE"))?.unwrap_or(false),
            checked: or(checked, || debug_level("TORCH_DISTRIBUTED_DEBUG"))?.unwrap_or(false),
            trace_dir: builder.trace_dir.or_else(trace_dir),
            secret: or(builder.secret, || {
                Ok(text("C10D_SECRET")?.map(|secret| Hidden(secret.into_bytes())))
            })?
            .unwrap_or_default(),
            object_limit: builder.object_limit.unwrap_or(1 << 30),
            stack_size,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts() {
        for (text, millis) in
            [("90", 90_000), ("0.5", 500), ("500ms", 500), ("10M", 600_000), ("1h 30m", 5_400_000)]
        {
            assert_eq!(parse_timeout(text), Some(Duration::from_millis(millis)), "{text}");
        }
        assert_eq!(parse_timeout("inf"), Some(Duration::MAX));
        for wrong in ["0", "0s", "-1", "nan", "soon", "1e30"] {
            assert_eq!(parse_timeout(wrong), None, "{wrong}");
        }
    }
}
