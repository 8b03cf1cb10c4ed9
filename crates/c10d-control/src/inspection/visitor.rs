//! Calling a job's ranks as `c10d status` and the launcher do.

use std::io;
use std::time::Duration;

use c10d_core::log::record::FlightRecord;
use c10d_sys::secret::Secret;
use c10d_sys::stream::AsyncStream;
use c10d_sys::tls::{Side, Tls};
use c10d_sys::{host, nameplate, net};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime;
use tokio::time::timeout;

use super::{Errand, Nameplate, Reply, Resident};
use crate::handshake::{Credentials, Failure, Purpose, VERSION};
use crate::wire;

/// A rank that takes longer over its report counts as stopped or cut off.
const REPORT_LIMIT: Duration = Duration::from_millis(1500);
/// The same for its flight record, which is a few hundred times as long.
const RECORD_LIMIT: Duration = Duration::from_secs(10);
const RECORDS_AT_ONCE: usize = 64;

#[derive(Debug)]
pub struct Visitor {
    nameplate: Nameplate,
    credentials: Credentials,
}

fn block_on<T>(task: impl Future<Output = T>) -> io::Result<T> {
    Ok(runtime::Builder::new_current_thread().enable_all().build()?.block_on(task))
}

impl Visitor {
    /// A visitor to the job of a rank on this host. `tls` is called only if the job uses TLS.
    pub fn new(
        nameplate: &Nameplate,
        secret: Secret,
        tls: impl FnOnce() -> io::Result<Option<Tls>>,
    ) -> io::Result<Self> {
        let &Nameplate { version, job, rank, world_size, has_secret, has_tls, network, .. } =
            nameplate;
        let refuse = |reason: &str| Err(io::Error::other(reason));
        if version != VERSION {
            return refuse("it runs another release; use the c10d program of that release");
        }
        if network != host::network_namespace().ok() {
            return refuse("it runs in another network namespace; run this there, as with nsenter");
        }
        if has_secret && !secret.is_set() {
            return refuse("it has a secret; set C10D_SECRET to it");
        }
        let tls = if has_tls { tls()? } else { None };
        if has_tls && tls.is_none() {
            return refuse("it uses TLS; set C10D_TLS_CA, C10D_TLS_CERT and C10D_TLS_KEY");
        }
        let secret = if has_secret { secret } else { Secret::default() };
        Ok(Self::of_rank(nameplate.clone(), Credentials { job, rank, world_size, secret, tls }))
    }

    pub(crate) fn of_rank(nameplate: Nameplate, credentials: Credentials) -> Self {
        Self { nameplate, credentials }
    }

    async fn fetch(&self, rank: usize, purpose: Purpose) -> Result<Vec<u8>, Failure> {
        let Some(&address) = self.nameplate.addresses.get(rank) else {
            let mut stream = nameplate::knock(&self.nameplate.door)?;
            stream.write_u8(Errand::Visit as u8).await?;
            return self.fetch_on(&mut stream, rank, purpose).await;
        };
        let socket = net::connect(address).await?;
        let stream = AsyncStream::open(socket, self.credentials.tls.as_ref(), Side::Caller).await?;
        self.fetch_on(&mut &stream, rank, purpose).await
    }

    async fn fetch_on(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        rank: usize,
        purpose: Purpose,
    ) -> Result<Vec<u8>, Failure> {
        self.credentials.call(stream, rank, purpose).await?;
        Ok(wire::read_document(stream).await?)
    }

    /// What a rank sends, or what stands for that in its reply. An error means that no rank can be asked.
    async fn ask(
        &self,
        rank: usize,
        purpose: Purpose,
        limit: Duration,
    ) -> io::Result<Result<Vec<u8>, Reply>> {
        match timeout(limit, self.fetch(rank, purpose)).await {
            Ok(Ok(bytes)) => Ok(Ok(bytes)),
            Ok(Err(Failure::Refused(_))) => Ok(Err(Reply::Gone)),
            Ok(Err(Failure::Fatal(error))) => Err(error),
            Ok(Err(Failure::Transient(_))) | Err(_) => Ok(Err(Reply::Silent)),
        }
    }

    /// Asks all ranks but those whose reply is `known`, with at most `at_once` connections.
    pub(crate) async fn gather(
        &self,
        known: impl Fn(usize) -> Option<Reply>,
        at_once: usize,
    ) -> io::Result<Vec<Reply>> {
        let ask = async |rank: usize, known: Option<Reply>| match known {
            Some(reply) => io::Result::Ok((rank, reply)),
            None => match self.ask(rank, Purpose::Report, REPORT_LIMIT).await? {
                Ok(bytes) => Ok((rank, Reply::Running(serde_json::from_slice(&bytes)?))),
                Err(reply) => Ok((rank, reply)),
            },
        };
        let mut replies = vec![Reply::Silent; self.nameplate.world_size];
        let all = Vec::from_iter((0..replies.len()).map(|rank| ask(rank, known(rank))));
        let mut answers = stream::iter(all).buffer_unordered(at_once);
        while let Some((rank, reply)) = answers.next().await.transpose()? {
            replies[rank] = reply;
        }
        Ok(replies)
    }

    /// Each rank's reply. Those of the job's `residents` that are stopped are not called.
    pub fn survey(&self, residents: &[Resident], at_once: usize) -> io::Result<Vec<Reply>> {
        let stopped = |rank| {
            let pid = residents.iter().find(|it| it.nameplate.rank == rank)?.pid;
            host::is_stopped(pid).then_some(Reply::Stopped { pid })
        };
        block_on(self.gather(stopped, at_once))?
    }

    /// Hands the flight record of each of `ranks` to `keep`, and returns those that gave none.
    pub fn collect(
        &self,
        ranks: &[usize],
        mut keep: impl FnMut(FlightRecord) -> io::Result<()>,
    ) -> io::Result<Vec<usize>> {
        let job = format!("{:032x}", self.nameplate.job);
        let ask = async |&rank: &usize| (rank, self.ask(rank, Purpose::Record, RECORD_LIMIT).await);
        block_on(async {
            let mut answers = stream::iter(ranks).map(ask).buffer_unordered(RECORDS_AT_ONCE);
            let mut missing = Vec::new();
            while let Some((rank, answer)) = answers.next().await {
                match answer?.map(|bytes| FlightRecord::parse(&bytes)) {
                    // These two become the name of a file.
                    Ok(Ok(record)) if record.job == job && record.rank == rank => keep(record)?,
                    _ => missing.push(rank),
                }
            }
            Ok(missing)
        })?
    }
}

/// Has ranks write their flight records for the last time, and with `whole_job` all others too. Returns
/// when those of the `residents` are on disk, or after `limit`.
pub fn seal(residents: &[Resident], whole_job: bool, limit: Duration) -> io::Result<()> {
    let errand = if whole_job { Errand::SealAll } else { Errand::SealOwn };
    let seal = async |resident: &Resident| {
        let mut stream = nameplate::knock(&resident.nameplate.door)?;
        stream.write_u8(errand as u8).await?;
        stream.read(&mut [0]).await
    };
    // A rank that has just ended cannot be asked, and must not keep the others from it.
    block_on(async { drop(timeout(limit, join_all(residents.iter().map(seal))).await) })
}
