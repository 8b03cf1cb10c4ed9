//! Init methods: from a URL and a launcher to the job's store.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::{Error, Result, Store};
use c10d_store::{FileStore, MemoryStore, PrefixStore, TcpStoreOptions};

use super::launcher::SLURM;
use super::master::{Master, parse_port};
use super::variables::{flag, text, variable};
use super::{Launch, scratch, slurm};

/// The start of the ports that Linux does not hand out by itself. They are for jobs that have an id
/// but were given no port.
const FIRST_SPARE_PORT: u16 = 61_440;
const SPARE_PORTS: u16 = 4096;

/// Where the ranks of a job meet.
#[derive(Clone, Debug)]
pub enum Method {
    /// A job of one meets nobody.
    Private,
    Given(Arc<dyn Store>),
    File(PathBuf),
    Tcp(Master),
}

/// A job's default port, which must be the same on every host and in every release.
fn port_of(job_id: &str) -> u16 {
    let digest =
        job_id.bytes().fold(0u16, |digest, byte| digest.wrapping_mul(31).wrapping_add(byte.into()));
    FIRST_SPARE_PORT + digest % SPARE_PORTS
}

fn master_variables() -> Result<(Option<String>, Option<u16>)> {
    let host =
        variable("MASTER_ADDR", "a host name or an address, without a port", Master::parse_host)?;
    Ok((host, variable("MASTER_PORT", "a port from 1 to 65535", parse_port)?))
}

/// Whether the launcher serves this store. A `tcp://` URL with a port of its own names one that the
/// launcher knows nothing of.
fn is_launchers(master: &Master) -> Result<bool> {
    let launchers_port = text("MASTER_PORT")?.as_deref().and_then(parse_port);
    Ok(flag("TORCHELASTIC_USE_AGENT_STORE")?.unwrap_or(false)
        && launchers_port.is_none_or(|port| port == master.port))
}

/// Where this host reaches a job's store, and the id of its owner if that is known.
fn locate(master: &Master, launch: &Launch) -> Result<(Master, Option<String>)> {
    if is_launchers(master)? {
        // The ranks may have an id of their own within the launcher's job.
        return Ok((master.clone(), text("TORCHELASTIC_RUN_ID")?.or(launch.job_id.clone())));
    }
    Ok((if launch.one_host { master.on_loopback() } else { master.clone() }, launch.job_id.clone()))
}

fn part_of_job(store: Arc<dyn Store>, launch: &Launch) -> Arc<dyn Store> {
    match &launch.job_id {
        Some(id) => Arc::new(PrefixStore::new(format!("c10d/job/{id}"), store)),
        None => store,
    }
}

impl Method {
    /// Where others would look for a job of one that they are to join.
    pub fn of_job_of_one() -> Option<Self> {
        let (host, port) = master_variables().ok()?;
        Some(Self::Tcp(Master { host: host?, port: port? }))
    }

    /// Whether [`open`](Self::open) makes this rank the store's server.
    pub fn is_served_by(&self, launch: &Launch) -> bool {
        launch.rank == 0
            && matches!(self, Self::Tcp(master) if matches!(is_launchers(master), Ok(false)))
    }

    /// Opens the store of a running job, and tries to connect for `limit`. A newcomer that has no job
    /// id takes that of the store's owner.
    pub fn visit(
        &self,
        launch: &mut Launch,
        options: &TcpStoreOptions,
        limit: Duration,
    ) -> Result<Arc<dyn Store>> {
        let store: Arc<dyn Store> = match self {
            Self::Private | Self::Given(_) => return self.open(launch, options),
            Self::File(path) => Arc::new(FileStore::open_within(path, options.time_limit())?),
            Self::Tcp(master) => {
                let (master, owner) = locate(master, launch)?;
                let store =
                    master.connect(owner.as_deref(), "the job", &options.clone().timeout(limit))?;
                if owner.is_none() {
                    let owner = store.get(Master::OWNER)?.and_then(|id| String::from_utf8(id).ok());
                    launch.job_id = owner.filter(|id| id != Master::NO_ID);
                }
                Arc::new(store.with_options(options))
            }
        };
        Ok(part_of_job(store, launch))
    }

    /// Opens the [successor](Master::succeed) of a TCP store that is lost.
    pub fn succeed(&self, launch: &Launch, options: &TcpStoreOptions) -> Result<Arc<dyn Store>> {
        let Self::Tcp(master) = self else { return self.open(launch, options) };
        let (master, owner) = locate(master, launch)?;
        let store = master.succeed(owner.as_deref().unwrap_or(Master::NO_ID), options)?;
        Ok(part_of_job(Arc::new(store), launch))
    }

    /// Reads `env://`, `tcp://host:port` or `file://path`.
    pub fn resolve(url: &str, launch: &Launch) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let method = match &*scheme.to_ascii_lowercase() {
            "env" if rest.is_empty() => return Self::from_environment(launch),
            "tcp" => Master::parse(rest.trim_end_matches('/'), None)
                .filter(|master| master.port != 0)
                .map(Self::Tcp),
            "file" => (!rest.is_empty()).then(|| Self::File(rest.into())),
            _ => None,
        };
        method.ok_or_else(|| {
            Error::config(format!(
                "the init method (C10D_INIT_METHOD) is {url:?}, but must be env://, tcp://host:port or file://path"
            ))
        })
    }

    fn from_environment(launch: &Launch) -> Result<Self> {
        if launch.world_size == 1 {
            return Ok(Self::Private);
        }
        let (host, port) = master_variables()?;
        let unset =
            |name: &str, remedy: &str| Error::config(format!("{name} is not set; {remedy}"));
        let (host, port) = match (host, port, launch.launcher) {
            (Some(host), Some(port), _) => (host, port),
            (host, _, None) => {
                let name = if host.is_none() { "MASTER_ADDR" } else { "MASTER_PORT" };
                return Err(unset(name, "set it, or start the job with `c10d run` or `torchrun`"));
            }
            (.., Some(launcher)) if launch.one_host => {
                return scratch::path(launcher).map(Self::File);
            }
            (host, port, Some(launcher)) => {
                let first_node =
                    if host.is_none() && *launcher == SLURM { slurm::first_node()? } else { None };
                let Some(host) = host.or(first_node) else {
                    let remedy = format!(
                        "on several hosts, have {} pass it on with the name of rank 0's",
                        launcher.name
                    );
                    return Err(unset("MASTER_ADDR", &remedy));
                };
                let default_port = launch.job_id.as_deref().map_or(Master::USUAL_PORT, port_of);
                (host, port.unwrap_or(default_port))
            }
        };
        Ok(Self::Tcp(Master { host, port }))
    }

    /// Opens the job's part of the store. If this rank is to serve the store, it starts it first.
    pub fn open(&self, launch: &Launch, options: &TcpStoreOptions) -> Result<Arc<dyn Store>> {
        let store: Arc<dyn Store> = match self {
            Self::Private => return Ok(Arc::new(MemoryStore::new())),
            Self::Given(store) => return Ok(store.clone()),
            Self::File(path) => {
                let store = FileStore::open_within(path, options.time_limit())?;
                Arc::new(store.remove_after(launch.world_size))
            }
            Self::Tcp(master) => {
                let store = open_tcp_store(master, launch, options)?;
                if launch.rank == 0 {
                    store.warn_if_exposed();
                }
                Arc::new(store)
            }
        };
        Ok(part_of_job(store, launch))
    }
}

fn open_tcp_store(
    master: &Master,
    launch: &Launch,
    options: &TcpStoreOptions,
) -> Result<c10d_store::TcpStore> {
    let job = launch.job_id.as_deref().unwrap_or(Master::NO_ID);
    if is_launchers(master)? {
        // The ranks may have an id of their own within the launcher's job.
        return master.connect(text("TORCHELASTIC_RUN_ID")?.as_deref(), "the launcher", options);
    }
    let master = if launch.one_host { master.on_loopback() } else { master.clone() };
    if launch.rank == 0 {
        let (server, master) = master.serve(job, options).map_err(|error| {
            Master::explain_taken(
                error,
                "another job has it, or a second process claims rank 0; choose another MASTER_PORT",
            )
        })?;
        return Ok(master.connect(Some(job), "this rank", options)?.hosting(server));
    }
    let store = master.connect(Some(job), "rank 0", options).map_err(|error| match error {
        Error::Unavailable { .. } => {
            let message = format!(
                "init timed out waiting for rank 0, which serves the store: {error}; \
                 check MASTER_ADDR and MASTER_PORT"
            );
            Error::timeout(vec![0], message)
        }
        error => error,
    })?;
    if store.is_exposed() {
        return Err(Error::config(format!(
            "the store at {master} has no TLS, so it is not rank 0's; check MASTER_ADDR and MASTER_PORT"
        )));
    }
    Ok(store)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(url: &str) -> Result<Method> {
        let launch =
            Launch { rank: 0, world_size: 2, one_host: false, job_id: None, launcher: None };
        Method::resolve(url, &launch)
    }

    #[test]
    fn init_method_urls_are_parsed_or_refused() {
        let tcp_urls = [(" TCP://node-1:29500/ ", "node-1:29500"), ("tcp://[::1]:7\r", "[::1]:7")];
        for (url, expected) in tcp_urls {
            assert!(
                matches!(resolve(url), Ok(Method::Tcp(master)) if master.to_string() == expected),
                "{url}"
            );
        }
        assert!(
            matches!(resolve("file:///tmp/a b"), Ok(Method::File(path)) if path == *"/tmp/a b")
        );
        let wrong_urls = [
            "node:1",
            "tcp://node",
            "tcp://:1",
            "tcp://node:0",
            "tcp://node:65536",
            "tcp://::1",
            "http://node:1",
            "env://x",
            "file://",
        ];
        for wrong in wrong_urls {
            assert!(matches!(resolve(wrong), Err(Error::Config { .. })), "{wrong}");
        }
    }

    #[test]
    fn steps_of_one_job_get_ports_of_their_own() {
        assert!(port_of("4711.0") >= 61_440);
        assert_ne!(port_of("4711.0"), port_of("4711.1"));
        assert_ne!(port_of("4711.0"), port_of("4712.0"));
    }
}
