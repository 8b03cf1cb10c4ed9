//! The server: its socket, its thread, and who may connect.

use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use c10d_core::{Error, Result};
use c10d_sys::accept::{self, Service};
use c10d_sys::host::SILENCE_LIMIT;
use c10d_sys::process::{CloseOnFork, ForkEpoch};
use c10d_sys::secret::{Proof, Secret};
use c10d_sys::stream::AsyncStream;
use c10d_sys::tls::{self, Side, Tls};
use c10d_sys::{net, process, secret, tcp};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use super::protocol::{CHALLENGE, MAGIC, PROOF_LABEL, REFUSAL, op, put_bytes};
use super::session::{self, Shared};
use super::{Access, TcpStoreOptions};
use crate::table::KeyValues;

/// A running store server. It stops when dropped.
#[derive(Debug)]
pub struct TcpStoreServer {
    address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    fork_epoch: ForkEpoch,
}

impl TcpStoreServer {
    /// Serves an empty store on a thread of its own. With port 0 the kernel picks the port, and
    /// `[::]` stands for every IPv4 and IPv6 address.
    ///
    /// ```
    /// # use c10d_store::{TcpStoreOptions, TcpStoreServer};
    /// let server = TcpStoreServer::bind("127.0.0.1:0".parse()?, &TcpStoreOptions::default())?;
    /// assert_ne!(server.local_addr().port(), 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the address is taken or not this host's, and [`Error::Config`] if the
    /// stack is too small or a TLS file will not do.
    pub fn bind(address: SocketAddr, options: &TcpStoreOptions) -> Result<Self> {
        Self::start(address, false, None, options)
    }

    /// A store that belongs to one job has its `owner` in it before any client can look. With
    /// `both_loopbacks`, a loopback address stands for that of IPv4 and that of IPv6.
    #[doc(hidden)]
    pub fn start(
        address: SocketAddr,
        both_loopbacks: bool,
        owner: Option<(&str, &str)>,
        options: &TcpStoreOptions,
    ) -> Result<Self> {
        let access = options.access()?;
        let context = |error| Error::io(format!("cannot serve the store on {address}"), error);
        let listener = net::listen(address).map_err(context)?;
        let address = listener.local_addr().map_err(context)?;
        let mut listeners = vec![listener];
        if both_loopbacks && address.ip().is_loopback() {
            let other = if address.is_ipv6() {
                IpAddr::from(Ipv4Addr::LOCALHOST)
            } else {
                Ipv6Addr::LOCALHOST.into()
            };
            listeners.extend(net::listen((other, address.port()).into()).ok());
        }
        let mut table = KeyValues::new(options.capacity);
        if let Some((key, job)) = owner {
            table.set(format!("/{key}").as_bytes(), job.into())?;
        }

        let (stop, stopped) = oneshot::channel::<()>();
        let shared = Shared::new(table).map_err(context)?;
        let ((), thread) = process::spawn_prepared("c10d-store", options.stack_size, move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            for listener in listeners {
                let listener =
                    runtime.block_on(async { listener.try_map(TcpListener::from_std) })?;
                let service = ClientService {
                    access: access.clone(),
                    shared: shared.clone(),
                    spare: spare_descriptor(),
                    shortage: None,
                };
                runtime.spawn(accept::serve(listener, service));
            }
            Ok(((), move || drop(runtime.block_on(stopped))))
        })?;
        Ok(Self { address, running: Some((stop, thread)), fork_epoch: ForkEpoch::now() })
    }

    /// The address that the server listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Whether this is a forked child's copy, which serves nothing.
    #[doc(hidden)]
    pub fn is_inherited(&self) -> bool {
        self.fork_epoch.is_inherited()
    }
}

impl Drop for TcpStoreServer {
    fn drop(&mut self) {
        match self.running.take() {
            Some((stop, thread)) if !self.is_inherited() => {
                drop(stop);
                process::join(thread);
            }
            inherited => std::mem::forget(inherited),
        }
    }
}

/// Lets in the clients of one listener.
struct ClientService {
    access: Access,
    shared: Arc<Shared>,
    /// Given up when descriptors run out, to accept a client just long enough to tell it so.
    spare: Option<File>,
    /// What to tell it.
    shortage: Option<String>,
}

fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

impl Service<TcpStream> for ClientService {
    const LOBBY: usize = 512;
    const SHORTAGE_LIMIT: Duration = Duration::ZERO;

    fn greet(
        &mut self,
        stream: CloseOnFork<TcpStream>,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static + use<> {
        if self.spare.is_none() {
            self.spare = spare_descriptor();
        }
        let client = match self.shortage.as_deref().filter(|_| self.spare.is_none()) {
            // At once, because the next client needs this descriptor.
            Some(reason) => {
                let stream = stream.try_map(TcpStream::into_std);
                let _ = stream.and_then(|mut stream| stream.write_all(&refusal(reason)));
                None
            }
            None => Some(stream),
        };
        let Access { secret, tls } = self.access.clone();
        let shared = self.shared.clone();
        async move {
            if let Some(socket) = client {
                let stream = secure(socket, tls.as_ref()).await?;
                let ping = handshake(&stream, &secret).await?;
                tokio::spawn(session::serve(stream, ping, shared));
            }
            Ok(())
        }
    }

    async fn starve(&mut self, error: &io::Error) {
        if self.spare.take().is_some() {
            let reason = format!("in the store's process, {}", process::explain(error));
            tracing::error!("{reason}");
            self.shortage = Some(reason);
        }
    }
}

fn refusal(reason: &str) -> Vec<u8> {
    let mut message = REFUSAL.to_vec();
    put_bytes(&mut message, reason.as_bytes());
    message
}

/// Runs the handshake of TLS, if the server has that. A client that does not begin one is told why
/// it is refused, in the clear.
async fn secure(mut socket: CloseOnFork<TcpStream>, tls: Option<&Tls>) -> io::Result<AsyncStream> {
    tcp::tune(&*socket)?;
    tcp::set_outage_limit(&*socket, Some(SILENCE_LIMIT))?;
    let mut greeting = [0; 16];
    if tls.is_some()
        && socket.peek(&mut greeting).await? > 0
        && greeting[0] != tls::HANDSHAKE_RECORD
    {
        // Closing with the greeting unread would reset the connection.
        let _len = socket.read(&mut greeting).await?;
        let reason = "it demands TLS, with a certificate of its authority; set C10D_TLS_CA, C10D_TLS_CERT and C10D_TLS_KEY";
        socket.write_all(&refusal(reason)).await?;
        let problem = "a client of the store has no certificate, and does not use TLS";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
    }
    AsyncStream::open(socket, tls, Side::Callee).await
}

/// Lets through a connection that speaks the protocol and knows the secret. If it had to read the
/// client's ping for that, it returns the ping, which is still to be answered.
async fn handshake(mut stream: &AsyncStream, secret: &Secret) -> io::Result<Option<[u8; 4]>> {
    let mut opening = [0; 5];
    stream.read_exact(&mut opening).await?;
    if opening[0] != op::VALIDATE || opening[1..] != MAGIC.to_ne_bytes() {
        return Err(io::ErrorKind::InvalidData.into());
    }
    if secret.is_set() {
        let (nonce, mut ping, mut proof) =
            (secret::nonce()?.to_le_bytes(), [0; 5], Proof::default());
        stream.read_exact(&mut ping).await?;
        stream.write_all(&[&CHALLENGE[..], &nonce].concat()).await?;
        stream.read_exact(&mut proof).await?;
        if !secret.verify(&[PROOF_LABEL, &nonce], &proof) {
            stream.write_all(&refusal("its C10D_SECRET is not this process's")).await?;
            let problem = "a client of the store does not know its secret";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
        }
        let [_opcode, ping @ ..] = ping;
        return Ok(Some(ping));
    }
    Ok(None)
}
