//! What the router reads in a packet, and the two answers that it makes itself.

use etherparse::{
    IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice,
};

use super::host_at;
use super::tun::Tun;

pub(super) struct Packet {
    pub(super) from: usize,
    pub(super) to: usize,
    /// Its length on a real wire, where each segment has headers of its own.
    pub(super) wire_len: usize,
    /// Whether it asks for a new TCP connection.
    pub(super) is_syn: bool,
    /// The source and destination ports, if it is TCP.
    pub(super) ports: (u16, u16),
    pub(super) frame: Vec<u8>,
}

impl Packet {
    /// Reads a frame from host `from`. It is `None` unless it is for a single host.
    pub(super) fn new(from: usize, frame: Vec<u8>) -> Option<Self> {
        let (header, ip) = frame.split_at_checked(Tun::HEADER)?;
        let SlicedPacket { net, transport, .. } = SlicedPacket::from_ip(ip).ok()?;
        let to = host_at(match net? {
            NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
            NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
            NetSlice::Arp(_) => return None,
        })?;
        let mut wire_len = ip.len();
        let mut is_syn = false;
        let mut ports = (0, 0);
        if let Some(TransportSlice::Tcp(tcp)) = transport {
            is_syn = tcp.syn() && !tcp.ack();
            ports = (tcp.source_port(), tcp.destination_port());
            // The header's `gso_size`, which is zero in a frame of one segment.
            let segment = usize::from(u16::from_ne_bytes([header[4], header[5]]));
            let payload = tcp.payload().len();
            if segment > 0 {
                wire_len = payload + payload.div_ceil(segment) * (ip.len() - payload);
            }
        }
        Some(Self { from, to, wire_len, is_syn, ports, frame })
    }

    /// The reset with which a host refuses this SYN.
    pub(super) fn refusal(&self) -> Option<Self> {
        let (ip, TransportSlice::Tcp(tcp)) = self.reply()? else { return None };
        let reset = ip.tcp(tcp.destination_port(), tcp.source_port(), 0, 0).rst();
        let mut frame = vec![0; Tun::HEADER];
        reset.ack(tcp.sequence_number().wrapping_add(1)).write(&mut frame, &[]).ok()?;
        Self::new(self.to, frame)
    }

    /// Answers a UDP datagram with what `respond` makes of its contents.
    pub(super) fn answer(&self, respond: impl FnOnce(&[u8]) -> Option<Vec<u8>>) -> Option<Self> {
        let (ip, TransportSlice::Udp(udp)) = self.reply()? else { return None };
        let mut frame = vec![0; Tun::HEADER];
        let datagram = ip.udp(udp.destination_port(), udp.source_port());
        datagram.write(&mut frame, &respond(udp.payload())?).ok()?;
        Self::new(self.to, frame)
    }

    /// The start of a packet that goes the other way, and what this one carries.
    fn reply(&self) -> Option<(PacketBuilderStep<IpHeaders>, TransportSlice<'_>)> {
        const HOPS: u8 = 64;
        let layers = SlicedPacket::from_ip(&self.frame[Tun::HEADER..]).ok()?;
        let ip = match layers.net? {
            NetSlice::Ipv4(ip) => {
                PacketBuilder::ipv4(ip.header().destination(), ip.header().source(), HOPS)
            }
            NetSlice::Ipv6(ip) => {
                PacketBuilder::ipv6(ip.header().destination(), ip.header().source(), HOPS)
            }
            NetSlice::Arp(_) => return None,
        };
        Some((ip, layers.transport?))
    }
}
