//! Rate, delay and the queue.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::packet::Packet;

/// How each host is joined to the others. By default packets pass as fast as the router can go.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Link {
    bits_per_second: f64,
    flow_bits_per_second: Option<f64>,
    round_trip: Duration,
    queue: Duration,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            bits_per_second: f64::INFINITY,
            flow_bits_per_second: None,
            round_trip: Duration::ZERO,
            queue: Duration::from_millis(100),
        }
    }
}

impl Link {
    /// What a host can send, and at the same time receive, with IP and TCP headers counted.
    pub fn mbit_per_s(self, rate: f64) -> Self {
        assert!(rate > 0.0);
        Self { bits_per_second: rate * 1e6, ..self }
    }

    /// What one TCP connection can send, as clouds limit it.
    pub fn flow_mbit_per_s(self, rate: f64) -> Self {
        assert!(rate > 0.0);
        Self { flow_bits_per_second: Some(rate * 1e6), ..self }
    }

    /// The lane that one connection's packets pass before their host's, if flows are limited.
    pub(super) fn of_flow(self) -> Option<Lane> {
        let bits_per_second = self.flow_bits_per_second?;
        Some(Lane::new(Self { bits_per_second, round_trip: Duration::ZERO, ..self }))
    }

    /// The time to another host and back, on an idle link.
    pub fn round_trip(self, round_trip: Duration) -> Self {
        Self { round_trip, ..self }
    }

    /// A packet that would wait longer than this for its turn is dropped. The default is 100 ms.
    pub fn queue(self, queue: Duration) -> Self {
        Self { queue, ..self }
    }
}

/// One direction of one host's link. A round trip passes four of these.
pub(super) struct Lane {
    link: Link,
    busy_until: Instant,
    /// In order, with the time at which each comes out.
    packets: VecDeque<(Instant, Packet)>,
}

impl Lane {
    pub(super) fn new(link: Link) -> Self {
        Self { link, busy_until: Instant::now(), packets: VecDeque::new() }
    }

    /// Takes a packet that came at time `at`, unless the queue is full.
    pub(super) fn push(&mut self, at: Instant, packet: Packet) {
        let start = self.busy_until.max(at);
        if start - at <= self.link.queue {
            let seconds = packet.wire_len as f64 * 8.0 / self.link.bits_per_second;
            self.busy_until = start + Duration::from_secs_f64(seconds);
            self.packets.push_back((self.busy_until + self.link.round_trip / 4, packet));
        }
    }

    /// When the next packet comes out.
    pub(super) fn due(&self) -> Option<Instant> {
        self.packets.front().map(|&(due, _)| due)
    }

    /// A packet that has come out by `now`, and when it did.
    pub(super) fn pop(&mut self, now: Instant) -> Option<(Instant, Packet)> {
        self.packets.pop_front_if(|(due, _)| *due <= now)
    }
}
