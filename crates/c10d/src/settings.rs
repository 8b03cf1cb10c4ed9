//! Builder first, then environment, then default.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use c10d_core::{Error, Result};
use c10d_store::launch::{self, Launch, Method, flag, text, variable};
use c10d_sys::process::{DEFAULT_STACK_SIZE, check_stack_size};

use crate::{Builder, Transport};

pub(crate) const NCCL_LIBRARY: &str = "C10D_NCCL_LIBRARY";

/// Bytes that stay out of logs.
#[derive(Clone, Default)]
pub(crate) struct Hidden(pub(crate) Vec<u8>);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

pub(crate) struct Settings {
    pub(crate) backend: String,
    pub(crate) method: Method,
    pub(crate) launch: Launch,
    pub(crate) timeout: Duration,
    pub(crate) transport: Transport,
    pub(crate) socket_ifname: Option<String>,
    pub(crate) host_id: Option<String>,
    pub(crate) algorithm: String,
    pub(crate) reproducible: bool,
    pub(crate) checked: bool,
    pub(crate) trace_dir: Option<PathBuf>,
    pub(crate) secret: Hidden,
    #[cfg_attr(not(feature = "nccl"), allow(dead_code))]
    pub(crate) device: Option<usize>,
    #[cfg_attr(not(feature = "nccl"), allow(dead_code))]
    pub(crate) nccl_library: Option<PathBuf>,
    #[cfg(feature = "nccl")]
    pub(crate) gpu: Option<std::sync::Arc<dyn c10d_nccl::gpu::Gpu>>,
    pub(crate) object_limit: usize,
    pub(crate) stack_size: usize,
}

/// The environment is not even read for what is already set.
fn or<T>(set: Option<T>, read: impl FnOnce() -> Result<Option<T>>) -> Result<Option<T>> {
    set.map_or_else(read, |value| Ok(Some(value)))
}

/// A path need not be UTF-8.
pub(crate) fn path(name: &str) -> Option<PathBuf> {
    text(name).map_or_else(|_| env::var_os(name).map(PathBuf::from), |path| path.map(PathBuf::from))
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
        "off" | "info" | "0" | "false" | "no" => Some(false),
        _ => None,
    })
}

impl Settings {
    pub(crate) fn resolve(builder: Builder) -> Result<Self> {
        let backend = or(builder.backend, || text("C10D_BACKEND"))?
            .map_or("gloo".into(), |name| name.trim().to_ascii_lowercase());
        let url = or(builder.init_method, || {
            if builder.store.is_some() { Ok(None) } else { text("C10D_INIT_METHOD") }
        })?;
        let is_default = url.as_deref().is_none_or(|url| url.trim().eq_ignore_ascii_case("env://"));
        let mut launch = Launch::detect(
            builder.rank,
            builder.world_size,
            backend == "mpi" || (is_default && builder.store.is_none()),
        )?;
        launch.job_id = or(builder.job_id, || text("C10D_JOB_ID"))?.or(launch.job_id);
        let method = match (builder.store, url) {
            (Some(_), Some(_)) => {
                return Err(Error::config(
                    "the builder has both a store and an init method; give it one",
                ));
            }
            // MPI needs no store, and a program that names one must still run on it.
            _ if backend == "mpi" => {
                Method::Given(std::sync::Arc::new(c10d_store::MemoryStore::new()))
            }
            (Some(store), None) => Method::Given(store),
            (None, url) => Method::resolve(url.as_deref().unwrap_or("env://"), &launch)?,
        };
        let stack_size = builder.stack_size.unwrap_or(DEFAULT_STACK_SIZE);
        check_stack_size(stack_size)?;
        let timeout =
            or(builder.timeout, || variable("C10D_TIMEOUT", launch::TIMES, launch::parse_time))?;
        let ifname = or(builder.socket_ifname, || text("C10D_SOCKET_IFNAME"))?;
        let checked = or(builder.checked, || debug_level("C10D_DEBUG"))?;
        Ok(Self {
            backend,
            method,
            launch,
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
            trace_dir: builder.trace_dir.or_else(|| path("C10D_TRACE_DIR")),
            device: builder.device,
            nccl_library: builder.nccl_library.or_else(|| path(NCCL_LIBRARY)),
            #[cfg(feature = "nccl")]
            gpu: builder.gpu,
            secret: or(builder.secret, || {
                Ok(text("C10D_SECRET")?.map(|secret| Hidden(secret.into_bytes())))
            })?
            .unwrap_or_default(),
            object_limit: builder.object_limit.unwrap_or(1 << 30),
            stack_size,
        })
    }
}
