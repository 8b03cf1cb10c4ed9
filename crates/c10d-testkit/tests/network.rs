//! The test bed itself, on plain sockets.

use std::any::Any;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use c10d_testkit::{Job, Link, Rank, Variables};

/// A port that is free, since each host is new.
const PORT: u16 = 7000;

fn at(host: usize) -> SocketAddr {
    format!("{}:{PORT}", Job::address(host)).parse().unwrap()
}

/// Sends back what it gets, on every connection.
fn serve_echoes() {
    let listener = TcpListener::bind(("0.0.0.0", PORT)).unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}

/// Runs `body` on rank 0, while each host serves echoes.
fn from_host_zero(hosts: usize, link: Link, body: impl FnOnce(&Rank)) {
    Job::new(hosts).on_hosts(&Vec::from_iter(0..hosts)).link(link).run(|rank| {
        serve_echoes();
        rank.meet("serving", 0..hosts);
        if rank.rank == 0 {
            body(&rank);
        }
        rank.meet("over", 0..hosts);
    });
}

fn echo(mut stream: &TcpStream) -> io::Result<()> {
    stream.write_all(b"hello")?;
    let mut answer = [0; 5];
    stream.read_exact(&mut answer)?;
    assert_eq!(&answer, b"hello");
    Ok(())
}

fn is_silent(host: usize) -> bool {
    let attempt = TcpStream::connect_timeout(&at(host), Duration::from_millis(300));
    attempt.is_err_and(|error| error.kind() == ErrorKind::TimedOut)
}

fn answers(host: usize) -> bool {
    TcpStream::connect(at(host)).and_then(|stream| echo(&stream)).is_ok()
}

/// Has every other host send host 0 `len` bytes, and checks the rate at which they arrive.
fn check_rate(hosts: usize, link: Link, len: usize, check: impl FnOnce(f64)) {
    Job::new(hosts).on_hosts(&Vec::from_iter(0..hosts)).link(link).run(|rank| {
        let listener = TcpListener::bind(at(rank.rank)).unwrap();
        let data = (0..=250).collect::<Vec<u8>>().repeat(len / 251);
        rank.meet("listening", 0..hosts);
        if rank.rank > 0 {
            rank.fetch::<bool>("started");
            TcpStream::connect(at(0)).unwrap().write_all(&data).unwrap();
        } else {
            let started = Instant::now();
            rank.post("started", true);
            thread::scope(|threads| {
                for stream in listener.incoming().take(hosts - 1) {
                    threads.spawn(|| {
                        let mut stream = stream.unwrap();
                        let mut buffer = vec![0; 1 << 16];
                        for expected in data.chunks(buffer.len()) {
                            stream.read_exact(&mut buffer[..expected.len()]).unwrap();
                            assert!(&buffer[..expected.len()] == expected);
                        }
                    });
                }
            });
            check(((hosts - 1) * data.len() * 8) as f64 / started.elapsed().as_secs_f64() / 1e6);
        }
        rank.meet("over", 0..hosts);
    });
}

#[test]
fn a_host_receives_at_the_rate_however_many_send() {
    for hosts in [2, 4] {
        let link = Link::default().mbit_per_s(20.0);
        check_rate(hosts, link, 1_000_000, |rate| assert!((4.0..20.0).contains(&rate), "{rate}"));
    }
}

#[test]
#[ignore = "needs idle cores"]
fn the_router_keeps_up_with_a_gigabit() {
    let link = Link::default().mbit_per_s(1000.0).round_trip(Duration::from_millis(2));
    check_rate(2, link, 250_000_000, |rate| assert!((900.0..1000.0).contains(&rate), "{rate}"));
}

#[test]
fn a_round_trip_takes_its_time() {
    let round_trip = Duration::from_millis(200);
    from_host_zero(2, Link::default().round_trip(round_trip), |_| {
        let stream = TcpStream::connect(at(1)).unwrap();
        let time = |_| {
            let started = Instant::now();
            echo(&stream).unwrap();
            started.elapsed()
        };
        let best = (0..5).map(time).min().unwrap();
        assert!((round_trip..2 * round_trip).contains(&best), "{best:?}");
    });
}

#[test]
fn a_full_queue_drops_packets() {
    // Each datagram takes 10 ms, so the queue has room for 5 behind the one that is being sent.
    let link = Link::default().mbit_per_s(0.8).queue(Duration::from_millis(55));
    Job::new(2).on_hosts(&[0, 1]).link(link).run(|rank| {
        let socket = UdpSocket::bind(at(rank.rank)).unwrap();
        rank.meet("bound", 0..2);
        if rank.rank == 0 {
            for _ in 0..200 {
                socket.send_to(&[0; 972], at(1)).unwrap();
            }
        }
        rank.meet("sent", 0..2);
        if rank.rank == 1 {
            socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            let arrived = std::iter::from_fn(|| socket.recv(&mut [0; 972]).ok()).count();
            assert!((6..60).contains(&arrived), "{arrived}");
        }
    });
}

#[test]
fn a_black_hole_is_silent_and_a_connection_outlives_it() {
    from_host_zero(3, Link::default(), |rank| {
        let mut stream = TcpStream::connect(at(1)).unwrap();
        rank.network().black_hole(1, 0);
        assert!(is_silent(1) && answers(2));
        stream.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        assert_eq!(echo(&stream).unwrap_err().kind(), ErrorKind::WouldBlock);

        rank.network().heal();
        stream.set_read_timeout(None).unwrap();
        stream.read_exact(&mut [0; 5]).unwrap();
        assert!(answers(1));
    });
}

#[test]
fn an_isolated_host_reaches_only_those_that_were_spared() {
    from_host_zero(4, Link::default(), |rank| {
        rank.network().isolate(0, &[2]);
        assert!(is_silent(1) && answers(2) && is_silent(3));
        rank.network().isolate(0, &[]);
        assert!(is_silent(2) && answers(0));
    });
}

#[test]
fn a_refusing_host_keeps_its_connections_and_attempts_are_counted() {
    from_host_zero(3, Link::default(), |rank| {
        let network = rank.network();
        assert_eq!(network.connection_attempts(), 0);
        let stream = TcpStream::connect(at(1)).unwrap();
        network.refuse_connections(1);
        assert_eq!(TcpStream::connect(at(1)).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert!(echo(&stream).is_ok() && answers(2));
        network.heal();
        assert!(answers(1));
        assert_eq!(network.connection_attempts(), 4);
    });
}

#[test]
fn a_rank_lists_its_own_connections_and_resets_one_at_both_ends() {
    // Rank 2 shares a host with rank 0, but none of its connections.
    Job::new(3).on_hosts(&[0, 1, 0]).run(|rank| {
        let listener = (rank.rank == 1).then(|| TcpListener::bind(at(1)).unwrap());
        rank.meet("listening", 0..3);
        if rank.rank == 2 {
            rank.meet("used", 0..3);
            assert_eq!(rank.network().connections(), []);
            return rank.post("listed", true);
        }
        let [mut busy, mut quiet] = [(); 2].map(|()| match &listener {
            Some(listener) => listener.accept().unwrap().0,
            None => TcpStream::connect(at(1)).unwrap(),
        });
        busy.write_all(&[0; 5000]).unwrap();
        busy.read_exact(&mut [0; 5000]).unwrap();
        rank.meet("used", 0..3);
        rank.fetch::<bool>("listed");
        if rank.rank == 0 {
            let mut connections = rank.network().connections();
            connections.sort_by_key(|connection| connection.bytes);
            let [least, most] = connections[..] else { panic!("{connections:?}") };
            assert!(least.bytes < 10 && (5000..10_010).contains(&most.bytes), "{connections:?}");
            assert_eq!((most.local, most.peer_host()), (busy.local_addr().unwrap(), Some(1)));
            assert!(most.reset() && !most.reset());
        }
        let expected = [ErrorKind::ConnectionAborted, ErrorKind::ConnectionReset][rank.rank];
        assert_eq!(busy.read(&mut [0]).unwrap_err().kind(), expected);
        quiet.write_all(&[1]).unwrap();
        quiet.read_exact(&mut [0]).unwrap();
    });
}

#[test]
fn a_launcher_can_have_a_host_of_its_own() {
    fn launcher() -> (Box<dyn Any>, Variables) {
        serve_echoes();
        (Box::new(()), vec![("GREETING".into(), "a=b".into())])
    }
    Job::new(1).on_hosts(&[0]).launcher_on_host(1, launcher).run(|rank| {
        assert_eq!(std::env::var("GREETING").unwrap(), "a=b");
        assert!(answers(1));
        rank.network().isolate(0, &[]);
        assert!(is_silent(1));
    });
}
