//! Frames as a virtio card has them: its header (virtio 1.2, 5.1.6), then Ethernet and IP.
//!
//! The card is memory, so checksums from the guest are not checked. It has no neighbours either: the
//! guest does without ARP, and addresses every frame to itself.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, IcmpEchoHeader, Icmpv4Type, Icmpv6Type, IpNumber, Ipv4Header, Ipv4HeaderSlice,
    Ipv6Header, Ipv6HeaderSlice, TcpHeader, UdpHeader, icmpv4, icmpv6,
};
use firesteel_proto::net::{GATEWAY, GATEWAY_V6, GUEST, Mac, mac};

use crate::wire::{Failure, Flow, Kind};

pub const VIRTIO_HEADER: usize = 12;
/// Where the IP header starts.
pub const LINK_HEADERS: usize = VIRTIO_HEADER + 14;
/// An IPv6 packet of the greatest length, behind a VLAN tag.
pub const LONGEST_FRAME: usize = LINK_HEADERS + 4 + Ipv6Header::LEN + 65535;
/// No datagram has to be cut into fragments.
pub const STACK_MTU: u16 = 65535;
pub const STACK_MAC: Mac = mac(GUEST.addr().to_bits());

const LONGEST_HEADERS: usize = LINK_HEADERS + Ipv4Header::MAX_LEN + TcpHeader::MAX_LEN;
const HOPS: u8 = 64;
const NEEDS_CHECKSUM: u8 = 1;
const SEGMENTED_V4: u8 = 1;
const SEGMENTED_V6: u8 = 4;

/// A copy of a frame's start, which the guest cannot change while it is parsed.
pub struct Head {
    bytes: [u8; LONGEST_HEADERS],
    /// Of the whole frame.
    length: usize,
}

/// An IP packet's addresses, and where its payload lies in its frame.
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    protocol: IpNumber,
    is_fragment: bool,
    payload: std::ops::Range<usize>,
}

#[derive(Debug, PartialEq)]
pub enum Transport {
    Tcp(Box<TcpHeader>),
    Datagram(Kind),
}

impl Head {
    pub fn copy(frame: &[IoSlice<'_>]) -> Self {
        let mut head = Self { bytes: [0; LONGEST_HEADERS], length: 0 };
        for piece in frame {
            let rest = head.bytes.get_mut(head.length..).unwrap_or_default();
            let count = rest.len().min(piece.len());
            rest[..count].copy_from_slice(&piece[..count]);
            head.length += piece.len();
        }
        head
    }

    /// From the Ethernet header on. What lies past the frame's end is zeros.
    pub fn ethernet(&self) -> &[u8] {
        &self.bytes[VIRTIO_HEADER..]
    }

    pub fn packet(&self) -> Option<Packet> {
        let (link, ip) = self.bytes.split_at(LINK_HEADERS);
        let packet = match EtherType(u16::from_be_bytes(*link.last_chunk()?)) {
            EtherType::IPV4 => {
                let header = Ipv4HeaderSlice::from_slice(ip).ok()?;
                let start = LINK_HEADERS + header.slice().len();
                Packet {
                    from: header.source_addr().into(),
                    to: header.destination_addr().into(),
                    protocol: header.protocol(),
                    is_fragment: header.is_fragmenting_payload(),
                    payload: start..start + usize::from(header.payload_len().ok()?),
                }
            }
            EtherType::IPV6 => {
                let header = Ipv6HeaderSlice::from_slice(ip).ok()?;
                let start = LINK_HEADERS + Ipv6Header::LEN;
                Packet {
                    from: header.source_addr().into(),
                    to: header.destination_addr().into(),
                    protocol: header.next_header(),
                    is_fragment: false,
                    payload: start..start + usize::from(header.payload_length()),
                }
            }
            _ => return None,
        };
        (packet.payload.end <= self.length && self.length <= LONGEST_FRAME).then_some(packet)
    }

    /// What the guest's packet carries, and where the data lies in the frame. A ping's data starts
    /// with its sequence number, and its identifier serves as the guest's port.
    pub fn transport(&self, packet: &Packet) -> Option<(Flow, Transport, std::ops::Range<usize>)> {
        let std::ops::Range { start, end } = packet.payload;
        let bytes =
            self.bytes.get(start..end.min(LONGEST_HEADERS)).filter(|_| !packet.is_fragment)?;
        let (ports, transport, length) = match (packet.protocol, packet.to, bytes) {
            (IpNumber::TCP, ..) => {
                let header = TcpHeader::from_slice(bytes).ok()?.0;
                let (ports, length) =
                    ([header.source_port, header.destination_port], header.header_len());
                (ports, Transport::Tcp(header.into()), length)
            }
            (IpNumber::UDP, ..) => {
                let header = UdpHeader::from_slice(bytes).ok()?.0;
                let ports = [header.source_port, header.destination_port];
                (ports, Transport::Datagram(Kind::Udp), UdpHeader::LEN)
            }
            (
                IpNumber::ICMP,
                IpAddr::V4(_),
                &[icmpv4::TYPE_ECHO_REQUEST, 0, _, _, a, b, _, _, ..],
            )
            | (
                IpNumber::IPV6_ICMP,
                IpAddr::V6(_),
                &[icmpv6::TYPE_ECHO_REQUEST, 0, _, _, a, b, _, _, ..],
            ) => ([u16::from_be_bytes([a, b]), 0], Transport::Datagram(Kind::Ping), 6),
            _ => return None,
        };
        let flow =
            Flow { guest: (packet.from, ports[0]).into(), far: (packet.to, ports[1]).into() };
        Some((flow, transport, start + length..end))
    }
}

/// The IP header for `length` bytes, unless they are too many or the addresses of two families.
fn ip_header(from: IpAddr, to: IpAddr, protocol: IpNumber, length: usize) -> Option<Vec<u8>> {
    let length = u16::try_from(length).ok()?;
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut header =
                Ipv4Header::new(length, HOPS, protocol, from.octets(), to.octets()).ok()?;
            header.header_checksum = header.calc_header_checksum();
            Some(header.to_bytes().to_vec())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header = Ipv6Header {
                payload_length: length,
                next_header: protocol,
                hop_limit: HOPS,
                source: from.octets(),
                destination: to.octets(),
                ..Ipv6Header::default()
            };
            Some(header.to_bytes().into())
        }
        _ => None,
    }
}

/// A frame up to the end of its IP header.
fn start(from: IpAddr, to: IpAddr, protocol: IpNumber, length: usize) -> Option<Vec<u8>> {
    let kind = if to.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
    let ip = ip_header(from, to, protocol, length)?;
    let mut frame = Vec::with_capacity(LONGEST_HEADERS);
    for part in
        [&[0; VIRTIO_HEADER][..], &STACK_MAC, &mac(GATEWAY.to_bits()), &kind.0.to_be_bytes(), &ip]
    {
        frame.extend_from_slice(part);
    }
    Some(frame)
}

/// The start of a frame whose transport `header` is followed by `length` bytes. The checksum, at
/// `offset` in that header, is left for the guest to finish if it passes the packet on.
fn unsummed(
    Flow { guest, far }: Flow,
    protocol: IpNumber,
    (header, offset): (&[u8], usize),
    length: usize,
) -> Option<Vec<u8>> {
    let length = header.len() + length;
    let mut frame = start(far.ip(), guest.ip(), protocol, length)?;
    let at = frame.len();
    let addresses = &frame[at - if guest.is_ipv4() { 8 } else { 32 }..];
    let pseudo = Sum16BitWords::new().add_slice(addresses).add_2bytes([0, protocol.0]);
    let pseudo = !pseudo.add_2bytes((length as u16).to_be_bytes()).ones_complement();
    frame.extend_from_slice(header);
    frame[at + offset..][..2].copy_from_slice(&pseudo.to_ne_bytes());
    frame[0] = NEEDS_CHECKSUM;
    frame[6..8].copy_from_slice(&((at - VIRTIO_HEADER) as u16).to_le_bytes());
    frame[8..10].copy_from_slice(&(offset as u16).to_le_bytes());
    Some(frame)
}

/// The length of what [`tcp`] gives for a header without options.
pub fn tcp_headers(flow: Flow) -> usize {
    let ip = if flow.guest.is_ipv4() { Ipv4Header::MIN_LEN } else { Ipv6Header::LEN };
    LINK_HEADERS + ip + TcpHeader::MIN_LEN
}

/// The headers for `length` bytes to the guest, which stand for segments of at most `segment`.
pub fn tcp(flow: Flow, mut header: TcpHeader, length: usize, segment: u16) -> Vec<u8> {
    (header.source_port, header.destination_port) = (flow.far.port(), flow.guest.port());
    let frame = unsummed(flow, IpNumber::TCP, (&header.to_bytes(), 16), length);
    let mut frame = frame.expect("a connection has one family, and its segments fit a packet");
    if length > segment.into() {
        let headers = (frame.len() - VIRTIO_HEADER) as u16;
        frame[1] = if flow.guest.is_ipv4() { SEGMENTED_V4 } else { SEGMENTED_V6 };
        frame[2..4].copy_from_slice(&headers.to_le_bytes());
        frame[4..6].copy_from_slice(&segment.to_le_bytes());
    }
    frame
}

/// The answer to a segment of `length` bytes that belongs to no connection (RFC 9293, 3.10.7.1).
pub fn reset_for(flow: Flow, segment: &TcpHeader, length: usize) -> Vec<u8> {
    let mut header = TcpHeader { rst: true, ack: !segment.ack, ..TcpHeader::default() };
    if segment.ack {
        header.sequence_number = segment.acknowledgment_number;
    } else {
        let length = length as u32 + u32::from(segment.syn) + u32::from(segment.fin);
        header.acknowledgment_number = segment.sequence_number.wrapping_add(length);
    }
    tcp(flow, header, 0, 0)
}

pub fn is_reset(frame: &[u8]) -> bool {
    let head = Head::copy(&[IoSlice::new(frame)]);
    let transport = head.packet().and_then(|packet| head.transport(&packet));
    matches!(transport, Some((_, Transport::Tcp(header), _)) if header.rst)
}

fn icmp(from: IpAddr, to: IpAddr, kinds: (Icmpv4Type, Icmpv6Type), data: &[u8]) -> Option<Vec<u8>> {
    let (protocol, header) = match (from, to) {
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header = kinds.1.to_header(from.octets(), to.octets(), data).ok()?;
            (IpNumber::IPV6_ICMP, header.to_bytes().to_vec())
        }
        _ => {
            let header = etherparse::Icmpv4Header::with_checksum(kinds.0, data);
            (IpNumber::ICMP, header.to_bytes().to_vec())
        }
    };
    Some([&start(from, to, protocol, header.len() + data.len())?, &header, data].concat())
}

/// A UDP datagram or a ping's answer for the guest, with data as [`Head::transport`] gives it.
pub fn datagram(flow: Flow, kind: Kind, data: &[u8]) -> Option<Vec<u8>> {
    let Flow { guest, far } = flow;
    if kind == Kind::Ping {
        let (seq, data) = data.split_first_chunk()?;
        let echo = IcmpEchoHeader { id: guest.port(), seq: u16::from_be_bytes(*seq) };
        let kinds = (Icmpv4Type::EchoReply(echo), Icmpv6Type::EchoReply(echo));
        return icmp(far.ip(), guest.ip(), kinds, data);
    }
    let header = UdpHeader::without_ipv4_checksum(far.port(), guest.port(), data.len()).ok()?;
    Some([&unsummed(flow, IpNumber::UDP, (&header.to_bytes(), 6), data.len())?, data].concat())
}

/// Tells the guest that the packet which starts with `quoted` was not delivered.
pub fn undelivered(from: IpAddr, guest: IpAddr, why: Failure, quoted: &[u8]) -> Option<Vec<u8>> {
    use icmpv4::DestUnreachableHeader as V4;
    use icmpv6::DestUnreachableCode as V6;
    let (v4, v6) = match why {
        Failure::Closed => (V4::Port, V6::Port),
        Failure::Forbidden => (V4::FilterProhibited, V6::Prohibited),
        Failure::NoNetwork => (V4::Network, V6::NoRoute),
        Failure::NoHost => (V4::Host, V6::Address),
    };
    let kinds = (Icmpv4Type::DestinationUnreachable(v4), Icmpv6Type::DestinationUnreachable(v6));
    icmp(from, guest, kinds, quoted)
}

/// [`undelivered`] for a packet that is no longer at hand. Without `kind`, it was a SYN with this
/// `sequence` number.
pub fn failure(flow: Flow, kind: Option<Kind>, sequence: u32, why: Failure) -> Option<Vec<u8>> {
    let Flow { guest, far } = flow;
    let ports = |a: SocketAddr, b: SocketAddr| [a.port(), b.port()].map(u16::to_be_bytes).concat();
    let ping = |kind| [&[kind, 0, 0, 0], &ports(guest, far)[..]].concat();
    let with_rest = || [&ports(guest, far)[..], &sequence.to_be_bytes()].concat();
    let (protocol, header) = match kind {
        None => (IpNumber::TCP, with_rest()),
        Some(Kind::Udp) => (IpNumber::UDP, with_rest()),
        Some(Kind::Ping) if guest.is_ipv4() => (IpNumber::ICMP, ping(icmpv4::TYPE_ECHO_REQUEST)),
        Some(Kind::Ping) => (IpNumber::IPV6_ICMP, ping(icmpv6::TYPE_ECHO_REQUEST)),
    };
    let quoted = [ip_header(guest.ip(), far.ip(), protocol, header.len())?, header].concat();
    let router = if guest.is_ipv4() { GATEWAY.into() } else { GATEWAY_V6.into() };
    undelivered(if why == Failure::Closed { far.ip() } else { router }, guest.ip(), why, &quoted)
}

#[cfg(test)]
pub mod tests;
