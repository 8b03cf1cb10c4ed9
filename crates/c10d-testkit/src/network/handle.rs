//! A rank's hold on its job's network.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use super::connections::{self, Connection};
use super::faults::Order;
use super::{ROUTER, address};

/// Brings about faults between the hosts of a job, from any of its ranks, even one that is cut off.
/// A fault is in force when its call returns, and lasts until [`heal`](Self::heal). Traffic within
/// a host is not affected.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    pub(crate) hosts: usize,
}

impl Network {
    /// Loses every packet between two hosts, without a word to either.
    pub fn black_hole(self, a: usize, b: usize) {
        self.partition(&[a], &[b]);
    }

    /// Makes a black hole between each host on the left and each on the right.
    pub fn partition(self, left: &[usize], right: &[usize]) {
        order(&Order::Partition(left.into(), right.into()));
    }

    /// Makes a black hole between a host and every other, except those that are `spared`.
    pub fn isolate(self, host: usize, spared: &[usize]) {
        let others: Vec<_> = (0..self.hosts).filter(|other| !spared.contains(other)).collect();
        self.partition(&[host], &others);
    }

    /// Answers each new connection to a host with a reset. Those that it has already go on.
    pub fn refuse_connections(self, host: usize) {
        order(&Order::Refuse(host));
    }

    /// Ends all black holes and refusals.
    pub fn heal(self) {
        order(&Order::Heal);
    }

    /// How often any host has tried to connect to another so far: the number of SYNs.
    pub fn connection_attempts(self) -> u64 {
        order(&Order::Count)
    }

    /// This process's established TCP connections.
    pub fn connections(self) -> Vec<Connection> {
        connections::of_this_process()
    }
}

/// Sends the router an order, and waits for its answer.
fn order(order: &Order) -> u64 {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    // The router answers on every port.
    socket.send_to(&postcard::to_stdvec(order).unwrap(), (address(ROUTER), 1)).unwrap();
    let mut answer = [0; 8];
    socket.recv(&mut answer).expect("the router answers");
    u64::from_le_bytes(answer)
}
