//! The settings of a group, once each has its value.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use c10d_bootstrap::interface;
use c10d_bootstrap::launch::{Launch, Method, Ticket};
use c10d_core::{Result, Transport};
use c10d_store::TcpStoreOptions;
use c10d_sys::tls::{self, Tls};

pub(crate) const NCCL_LIBRARY: &str = "C10D_NCCL_LIBRARY";

/// Bytes that stay out of logs.
#[derive(Clone, Default)]
pub(crate) struct Redacted(pub(crate) Vec<u8>);

impl fmt::Debug for Redacted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) backend: String,
    pub(crate) method: Method,
    pub(crate) launch: Launch,
    pub(crate) timeout: Duration,
    pub(crate) warn_after: Duration,
    pub(crate) transport: Transport,
    pub(crate) socket_ifname: Option<String>,
    pub(crate) sockets: u8,
    pub(crate) threads: u8,
    pub(crate) host_id: Option<String>,
    pub(crate) algorithm: String,
    pub(crate) reproducible: bool,
    pub(crate) checked: bool,
    pub(crate) trace_dir: Option<PathBuf>,
    pub(crate) secret: Redacted,
    pub(crate) tls_files: Option<tls::Files>,
    pub(crate) tls: Option<Tls>,
    #[cfg_attr(not(feature = "nccl"), allow(dead_code))]
    pub(crate) device: Option<usize>,
    #[cfg_attr(not(feature = "nccl"), allow(dead_code))]
    pub(crate) nccl_library: Option<PathBuf>,
    /// `socket_ifname`, unless that came from Gloo's variable, which is not meant for NCCL.
    #[cfg_attr(not(feature = "nccl"), allow(dead_code))]
    pub(crate) nccl_ifname: Option<String>,
    #[cfg(feature = "nccl")]
    pub(crate) gpu: Option<std::sync::Arc<dyn c10d_nccl::gpu::Gpu>>,
    pub(crate) object_limit: usize,
    pub(crate) stack_size: usize,
    pub(crate) min_world_size: usize,
    pub(crate) is_elastic: bool,
    /// What this process's launcher knows it by.
    pub(crate) ticket: Option<Ticket>,
}

impl Settings {
    pub(crate) fn store_options(&self) -> TcpStoreOptions {
        TcpStoreOptions::default()
            .timeout(self.timeout)
            .secret(&self.secret.0)
            .tls_files(self.tls_files.clone())
            .stack_size(self.stack_size)
    }

    /// The addresses of the interfaces that the user has named, if any.
    pub(crate) fn named_addresses(&self) -> Result<Option<Vec<IpAddr>>> {
        self.socket_ifname.as_deref().map(interface::interface_addresses).transpose()
    }
}
