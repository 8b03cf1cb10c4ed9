//! What ranks can order, and the state that their orders leave.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::packet::Packet;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Partition(Vec<usize>, Vec<usize>),
    Refuse(usize),
    Heal,
    /// Changes nothing. Like every order, it is answered with the count of SYNs.
    Count,
}

#[derive(Default)]
pub(super) struct Faults {
    /// Sender and receiver.
    black_holes: BTreeSet<(usize, usize)>,
    refusing: BTreeSet<usize>,
}

impl Faults {
    pub(super) fn obey(&mut self, order: Order) {
        match order {
            Order::Partition(left, right) => {
                for a in left {
                    self.black_holes.extend(right.iter().flat_map(|&b| [(a, b), (b, a)]));
                }
            }
            Order::Refuse(host) => {
                self.refusing.insert(host);
            }
            Order::Heal => *self = Self::default(),
            Order::Count => {}
        }
    }

    pub(super) fn loses(&self, packet: &Packet) -> bool {
        self.black_holes.contains(&(packet.from, packet.to))
    }

    pub(super) fn refuses(&self, packet: &Packet) -> bool {
        packet.is_syn && self.refusing.contains(&packet.to)
    }
}
