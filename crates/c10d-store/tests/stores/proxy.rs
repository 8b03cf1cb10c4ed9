//! A relay on loopback that treats a store's connections as a bad network would.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};

/// How long [`Cut::DelayingRequest`] holds a request back.
pub(crate) const HOLD: Duration = Duration::from_millis(100);
/// How our client's greeting ends, and a ping that asks for nothing but its echo.
const HELLO: &[u8] = b"c10+";
const PLAIN: &[u8] = b"c10-";

/// Where a connection is reset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cut {
    BeforeRequest,
    /// The client's end is closed at once, and the server gets the request after [`HOLD`].
    DelayingRequest,
    BeforeReply,
    /// The client gets all of the reply but its last byte.
    InReply,
}

pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
    state: Arc<Mutex<State>>,
    /// Keeps the port while nothing listens on it.
    _port: Socket,
}

struct State {
    server: SocketAddr,
    listener: Option<TcpListener>,
    links: Vec<Weak<Link>>,
    /// The cuts to come, in order. Each takes the next request or reply that is not a greeting's.
    cuts: Vec<Cut>,
    delay: Duration,
    hides_hello: bool,
    /// How many times a client has sent something.
    writes: usize,
}

/// A relayed connection. Both ends are reset when it is dropped.
struct Link {
    client: TcpStream,
    server: TcpStream,
}

impl Link {
    /// Wakes the threads that hold this link. It sends nothing.
    fn stop(&self) {
        for end in [&self.client, &self.server] {
            let _ = end.shutdown(Shutdown::Read);
        }
    }
}

fn bound(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

impl Proxy {
    pub(crate) fn to(server: SocketAddr) -> Self {
        let port = bound((Ipv4Addr::LOCALHOST, 0).into());
        let state = Arc::new(Mutex::new(State {
            server,
            listener: None,
            links: Vec::new(),
            cuts: Vec::new(),
            delay: Duration::ZERO,
            hides_hello: false,
            writes: 0,
        }));
        let weak = Arc::downgrade(&state);
        thread::spawn(move || {
            while let Some(state) = weak.upgrade() {
                accept(&state);
                thread::sleep(Duration::from_millis(1));
            }
        });
        let address = port.local_addr().unwrap().as_socket().unwrap();
        let proxy = Self { address, state, _port: port };
        proxy.listen();
        proxy
    }

    pub(crate) fn listen(&self) {
        let socket = bound(self.address);
        socket.listen(128).unwrap();
        socket.set_nonblocking(true).unwrap();
        self.state.lock().listener = Some(socket.into());
    }

    /// Has the kernel refuse new connections, until [`listen`](Self::listen).
    pub(crate) fn refuse(&self) {
        self.state.lock().listener = None;
    }

    /// Has the kernel leave new connections unanswered while the result is kept, by filling a
    /// backlog. They are refused after that, until [`listen`](Self::listen).
    pub(crate) fn ignore(&self) -> (Socket, TcpStream) {
        self.refuse();
        let socket = bound(self.address);
        socket.listen(0).unwrap();
        (socket, TcpStream::connect(self.address).unwrap())
    }

    /// Resets all connections, and returns when that is done.
    pub(crate) fn reset(&self) {
        let links = std::mem::take(&mut self.state.lock().links);
        for link in links.iter().filter_map(Weak::upgrade) {
            link.stop();
        }
        while links.iter().any(|link| link.strong_count() > 0) {
            thread::yield_now();
        }
        // The last thread to let go of a link may still be closing its sockets.
        thread::sleep(Duration::from_millis(20));
    }

    pub(crate) fn plan(&self, cuts: &[Cut]) {
        self.state.lock().cuts = cuts.to_vec();
    }

    pub(crate) fn has_cut_all(&self) -> bool {
        self.state.lock().cuts.is_empty()
    }

    /// Holds all bytes for `delay`, in each direction.
    pub(crate) fn delay(&self, delay: Duration) {
        self.state.lock().delay = delay;
    }

    /// Makes the server seem to lack our extension of the protocol, as PyTorch's does.
    pub(crate) fn hide_hello(&self) {
        self.state.lock().hides_hello = true;
    }

    pub(crate) fn redirect(&self, server: SocketAddr) {
        self.state.lock().server = server;
    }

    pub(crate) fn writes(&self) -> usize {
        self.state.lock().writes
    }
}

fn accept(shared: &Arc<Mutex<State>>) {
    let mut state = shared.lock();
    let Some(Ok((client, _))) = state.listener.as_ref().map(TcpListener::accept) else { return };
    let link = Arc::new(Link { client, server: TcpStream::connect(state.server).unwrap() });
    for end in [&link.client, &link.server] {
        end.set_nodelay(true).unwrap();
        SockRef::from(end).set_linger(Some(Duration::ZERO)).unwrap();
    }
    state.links.push(Arc::downgrade(&link));
    for is_request in [true, false] {
        let (link, shared) = (link.clone(), shared.clone());
        thread::spawn(move || relay(link, is_request, &shared));
    }
}

/// Relays one direction, until the link ends or is cut.
fn relay(link: Arc<Link>, is_request: bool, shared: &Mutex<State>) {
    let (mut from, mut to) =
        if is_request { (&link.client, &link.server) } else { (&link.server, &link.client) };
    let (old_ping, new_ping) = if is_request { (HELLO, PLAIN) } else { (PLAIN, HELLO) };
    let mut buffer = vec![0; 64 << 10];
    let mut is_greeting = true;
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let bytes = &mut buffer[..len];
        let mut state = shared.lock();
        state.writes += usize::from(is_request);
        if state.hides_hello && is_greeting && bytes.ends_with(old_ping) {
            bytes[len - new_ping.len()..].copy_from_slice(new_ping);
        }
        let is_due =
            |cut: &Cut| is_request == matches!(cut, Cut::BeforeRequest | Cut::DelayingRequest);
        let cut =
            (!is_greeting && state.cuts.first().is_some_and(is_due)).then(|| state.cuts.remove(0));
        let delay = state.delay;
        drop(state);
        is_greeting = false;
        thread::sleep(delay);
        match cut {
            None if to.write_all(bytes).is_ok() => continue,
            None | Some(Cut::BeforeRequest | Cut::BeforeReply) => {}
            Some(Cut::InReply) => drop(to.write_all(&bytes[..len - 1])),
            Some(Cut::DelayingRequest) => {
                link.client.shutdown(Shutdown::Write).unwrap();
                thread::sleep(HOLD);
                let _ = to.write_all(bytes);
                thread::sleep(HOLD / 4);
            }
        }
        break;
    }
    link.stop();
}
