//! The first links of two control planes, on real sockets.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use c10d_control::handshake::Credentials;
use c10d_control::node::Node;
use c10d_core::backend::{Control, GroupState};
use c10d_core::call::Op;
use c10d_core::failure::Cause;
use c10d_core::ranks::Identity;
use c10d_sys::process::CloseOnFork;
use c10d_sys::secret::{self, Secret};

const LONG: Duration = Duration::from_secs(60);

type Rank = (Arc<Node>, CloseOnFork<TcpListener>, Arc<GroupState>);

/// A job of two, in which rank 0 calls rank 1.
fn two_ranks() -> [Rank; 2] {
    let job = secret::nonce().unwrap();
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
    listeners.map(|listener| {
        let rank = usize::from(listener.local_addr().unwrap() == addresses[1]);
        let credentials =
            Credentials { job, rank, world_size: 2, secret: Secret::new(b""), tls: None };
        listener.set_nonblocking(true).unwrap();
        let node =
            Node::start(credentials, addresses.map(|address| vec![address]).into(), None, 1 << 20)
                .unwrap();
        let identity = Identity { id: 0, name: String::new(), rank, members: vec![0, 1] };
        let world = GroupState::new(identity, node.plane.clone());
        (node, CloseOnFork::new(listener), world)
    })
}

#[test]
fn a_slow_caller_learns_why_its_neighbour_left() {
    let [(slow, slow_listener, slow_world), (quick, quick_listener, quick_world)] = two_ranks();
    let cause = Cause::Aborted { rank: 1, reason: "it cannot start".into() };
    quick_world.diagnose(Op::Init.into(), &cause.clone().into());
    let leaving = thread::spawn(move || {
        quick.open(vec![quick_listener], |_, _, _| {}, LONG).unwrap();
        quick.plane.shutdown();
    });
    // Longer than a leaving rank waits for its peers to hear its goodbye.
    thread::sleep(Duration::from_millis(700));
    slow.open(vec![slow_listener], |_, _, _| {}, LONG).unwrap();
    leaving.join().unwrap();
    assert_eq!(slow_world.await_failure(LONG), Some(&cause));
    slow.plane.shutdown();
}

#[test]
fn a_caller_that_is_gone_is_not_waited_for() {
    let [(caller, its_listener, _), (callee, listener, _)] = two_ranks();
    caller.plane.shutdown();
    drop(its_listener);
    callee.open(vec![listener], |_, _, _| {}, LONG).unwrap();
    assert!(callee.plane.is_gone(0));
    callee.plane.shutdown();
}
