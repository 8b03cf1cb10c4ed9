//! The server byte by byte, as PyTorch's client would speak to it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use c10d_store::{Store, TcpStore, TcpStoreOptions, TcpStoreServer};

const OPENING: &[u8] = b"\x00\xce\xf7\x85\x3c\x0dping";

fn server(options: &TcpStoreOptions) -> TcpStoreServer {
    TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), options).unwrap()
}

/// A number as it goes on the wire.
fn n(value: i64) -> Vec<u8> {
    value.to_ne_bytes().to_vec()
}

/// A byte string as it goes on the wire: its length, then its bytes.
fn b(text: &str) -> Vec<u8> {
    [&n(text.len() as i64), text.as_bytes()].concat()
}

struct Client(TcpStream);

impl Client {
    fn open(server: &TcpStoreServer, echo: &[u8]) -> Self {
        let mut client = Self(TcpStream::connect(server.local_addr()).unwrap());
        client.0.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        client.0.write_all(OPENING).unwrap();
        client.expect(&[echo.to_vec()]);
        client
    }

    fn send(&mut self, opcode: u8, fields: &[Vec<u8>]) -> &mut Self {
        self.0.write_all(&[vec![opcode], fields.concat()].concat()).unwrap();
        self
    }

    #[track_caller]
    fn expect(&mut self, fields: &[Vec<u8>]) {
        let mut reply = vec![0; fields.concat().len()];
        self.0.read_exact(&mut reply).unwrap();
        assert_eq!(reply, fields.concat());
    }

    fn is_dropped(&mut self) -> bool {
        match self.0.read(&mut [0]) {
            Ok(len) => len == 0,
            Err(error) => error.kind() == std::io::ErrorKind::ConnectionReset,
        }
    }
}

#[test]
fn every_opcode_gets_its_reply() {
    let server = server(&TcpStoreOptions::default());
    let (mut one, mut two) = (Client::open(&server, b"ping"), Client::open(&server, b"ping"));
    one.send(1, &[b("/a"), b("x")])
        .send(9, &[b("/a"), b("y")])
        .send(3, &[b("/a")])
        .expect(&[b("xy")]);
    one.send(17, &[]).expect(&[n(1), b("/a")]);
    let our_client = TcpStore::connect(server.local_addr(), &TcpStoreOptions::default()).unwrap();
    assert_eq!(our_client.get("a").unwrap().unwrap(), b"xy");
    drop(our_client);
    one.send(2, &[b("/a"), b("xy"), b("z")]).expect(&[b("z")]);
    one.send(11, &[n(2), b("p"), b("1"), b("q"), b("2")])
        .send(10, &[n(3), b("q"), b("none"), b("p")])
        .expect(&[b("2"), b(""), b("1")]);
    // Our client has counted itself under `init/`.
    one.send(4, &[b("p"), n(-6)]).send(7, &[]).expect(&[n(-5), n(4)]);
    one.send(8, &[b("p")])
        .send(5, &[n(1), b("p")])
        .send(5, &[n(1), b("q")])
        .expect(&[n(1), vec![1, 0]]);

    // A wait can be cancelled, and a queue satisfies it.
    one.send(6, &[n(1), b("queue")]).send(12, &[]).expect(&[vec![1]]);
    one.send(6, &[n(2), b("q"), b("queue")]);
    two.send(14, &[b("queue"), b("first")])
        .send(14, &[b("queue"), b("second")])
        .send(16, &[b("queue")])
        .expect(&[n(2)]);
    one.expect(&[vec![0]]);
    one.send(15, &[b("queue")]).send(15, &[b("queue")]).send(15, &[b("queue")]).expect(&[
        n(2),
        b("first"),
        n(1),
        b("second"),
        n(0),
    ]);

    one.send(18, &[b("gate"), n(2)]).send(13, &[b"wait".to_vec()]).expect(&[b"wait".to_vec()]);
    two.send(18, &[b("gate"), n(2)]).expect(&[vec![0]]);
    one.expect(&[vec![0]]);
}

#[test]
fn a_client_that_breaks_a_rule_is_dropped_alone() {
    let server = server(&TcpStoreOptions::default());
    let mut good = Client::open(&server, b"ping");
    let bad_requests = [
        (99, vec![]),
        (3, vec![n(8193)]),
        (1, vec![b("k"), n((8 << 20) + 1)]),
        (6, vec![n(131_073)]),
        (1, vec![n(-1)]),
    ];
    for (opcode, fields) in bad_requests {
        assert!(Client::open(&server, b"ping").send(opcode, &fields).is_dropped(), "{opcode}");
    }
    good.send(7, &[]).expect(&[n(0)]);
}

#[test]
fn with_a_secret_a_plain_client_gets_a_challenge_for_its_ping_and_cannot_write() {
    let options = TcpStoreOptions::default().secret("key");
    let server = server(&options);
    let mut plain = Client::open(&server, b"c10?");
    plain.send(1, &[b("/k"), b("a value as long as a proof")]);
    plain.0.read_to_end(&mut Vec::new()).ok();
    assert_eq!(TcpStore::connect(server.local_addr(), &options).unwrap().get("k").unwrap(), None);
}
