//! The thread that carries packets between the hosts.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::ROUTER;
use super::faults::Faults;
use super::link::{Lane, Link};
use super::packet::Packet;
use super::tun::Tun;

/// How many frames are taken from one host before the others get their turn.
const BATCH: usize = 64;

/// Routes until it is dropped.
pub(super) struct RouterThread {
    stop: PipeWriter,
    thread: Option<JoinHandle<()>>,
}

impl RouterThread {
    /// Host `h` is behind `devices[h]`.
    pub(super) fn start(devices: Vec<Tun>, link: Link) -> io::Result<Self> {
        let lanes = || devices.iter().map(|_| Lane::new(link)).collect();
        let router = Router {
            link,
            flows: HashMap::new(),
            outgoing: lanes(),
            incoming: lanes(),
            faults: Faults::default(),
            syns: 0,
        };
        let (stopped, stop) = io::pipe()?;
        let thread = thread::Builder::new().name("router".into());
        Ok(Self { stop, thread: Some(thread.spawn(move || router.run(&devices, &stopped))?) })
    }
}

impl Drop for RouterThread {
    fn drop(&mut self) {
        let _ = self.stop.write_all(&[0]);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A packet passes its sender's outgoing lane, and then its receiver's incoming one.
struct Router {
    link: Link,
    /// If flows are limited, a lane before those, by hosts and ports, for as long as it has packets.
    flows: HashMap<(usize, usize, (u16, u16)), Lane>,
    outgoing: Vec<Lane>,
    incoming: Vec<Lane>,
    faults: Faults,
    syns: u64,
}

impl Router {
    fn run(mut self, devices: &[Tun], stopped: &PipeReader) {
        let files = devices.iter().map(Tun::as_fd).chain([stopped.as_fd()]);
        let mut files: Vec<_> =
            files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
        let mut buffer = vec![0; Tun::LARGEST_FRAME];
        loop {
            let lanes = self.outgoing.iter().chain(&self.incoming).chain(self.flows.values());
            let due = lanes.filter_map(Lane::due).min();
            let pause = due.map(|due| due.saturating_duration_since(Instant::now()));
            let pause = pause.and_then(|pause| Timespec::try_from(pause).ok());
            rustix::io::retry_on_intr(|| poll(&mut files, pause.as_ref())).unwrap();
            let is_ready = |index: usize| !files[index].revents().is_empty();
            if is_ready(devices.len()) {
                return;
            }
            for (host, device) in devices.iter().enumerate().filter(|&(host, _)| is_ready(host)) {
                let frames = std::iter::from_fn(|| device.take(&mut buffer).map(<[u8]>::to_vec));
                for packet in frames.take(BATCH).filter_map(|frame| Packet::new(host, frame)) {
                    self.admit(packet, device);
                }
            }
            self.forward(devices);
        }
    }

    fn admit(&mut self, packet: Packet, sender: &Tun) {
        self.syns += u64::from(packet.is_syn);
        if packet.to == ROUTER {
            // Orders skip the lanes, so that no fault or full queue holds them up.
            let answer = packet.answer(|order| {
                self.faults.obey(postcard::from_bytes(order).ok()?);
                Some(self.syns.to_le_bytes().into())
            });
            if let Some(answer) = answer {
                sender.give(&answer.frame);
            }
        } else if packet.to < self.incoming.len() && !self.faults.loses(&packet) {
            let lane = match self.link.of_flow() {
                Some(new) => {
                    self.flows.entry((packet.from, packet.to, packet.ports)).or_insert(new)
                }
                None => &mut self.outgoing[packet.from],
            };
            lane.push(Instant::now(), packet);
        }
    }

    /// Moves on every packet that is due. Each keeps its own time, so waking late costs no rate.
    fn forward(&mut self, devices: &[Tun]) {
        let now = Instant::now();
        while let Some((at, packet)) = pop_earliest(self.flows.values_mut(), now) {
            self.outgoing[packet.from].push(at, packet);
        }
        self.flows.retain(|_, lane| lane.due().is_some());
        while let Some((at, packet)) = pop_earliest(self.outgoing.iter_mut(), now) {
            self.incoming[packet.to].push(at, packet);
        }
        for (lane, device) in self.incoming.iter_mut().zip(devices) {
            while let Some((at, packet)) = lane.pop(now) {
                // A black hole also swallows what was on its way when it opened.
                if self.faults.loses(&packet) {
                    continue;
                }
                if !self.faults.refuses(&packet) {
                    device.give(&packet.frame);
                } else if let Some(refusal) = packet.refusal() {
                    self.outgoing[packet.to].push(at, refusal);
                }
            }
        }
    }
}

/// The earliest goes first, so that lanes which lead into the same one share it fairly.
fn pop_earliest<'a>(
    lanes: impl Iterator<Item = &'a mut Lane>,
    now: Instant,
) -> Option<(Instant, Packet)> {
    lanes.filter(|lane| lane.due().is_some()).min_by_key(|lane| lane.due())?.pop(now)
}
