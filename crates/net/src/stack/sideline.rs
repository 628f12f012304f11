//! One IPv4 address on a TAP card that the stack answers for. Its frames never reach the host's network.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::time::Instant;

use etherparse::Ipv4Header;
use firesteel_proto::net::{GATEWAY, Mac, mac};

use super::{Guest, Stack};
use crate::frame::{Head, LINK_HEADERS, VIRTIO_HEADER};

/// The EtherType, and then what starts each ARP packet for IPv4 over Ethernet (RFC 826).
const ARP: [u8; 9] = [8, 6, 0, 1, 8, 0, 6, 4, 0];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;

pub struct Sideline {
    pub stack: Stack,
    address: Ipv4Addr,
    /// Where the guest's last frame for the address came from.
    guest: Mac,
}

impl Sideline {
    pub fn new(address: Ipv4Addr, mut stack: Stack, gateway: OwnedFd) -> io::Result<Self> {
        stack.plug_gateway(gateway)?;
        Ok(Self { stack, address, guest: [0xff; 6] })
    }

    /// Like [`Stack::take`]. `None` means that the frame is for somebody else.
    pub fn take(&mut self, frame: &[IoSlice<'_>]) -> Option<bool> {
        let head = Head::copy(frame);
        let (source, rest) = head.ethernet()[6..].split_first_chunk()?;
        if let Some([REQUEST, fields @ ..]) = rest.strip_prefix(&ARP) {
            // The sender's two addresses come first, and then the target's.
            let (asker, address) = (&fields[..10], self.address.octets());
            (fields[16..20] == address).then_some(())?;
            let own = mac(GATEWAY.to_bits());
            let reply =
                [&[0; VIRTIO_HEADER][..], source, &own, &ARP, &[REPLY], &own, &address, asker];
            self.guest = *source;
            self.stack.outlets.tell_guest(Some(reply.concat()));
            return Some(true);
        }
        head.packet().filter(|packet| packet.to == self.address)?;
        self.guest = *source;
        Some(self.stack.take(frame))
    }

    pub fn give(&mut self, guest: &mut impl Guest, now: Instant) {
        self.stack.give(&mut Neighbour(guest, self.guest), now);
    }
}

/// A guest with an address of its own. It gets packets that it cannot forward, as to a container.
struct Neighbour<'a, G>(&'a mut G, Mac);

impl<G: Guest> Guest for Neighbour<'_, G> {
    fn room(&mut self, lengths: &[usize], skip: usize) -> Option<Vec<IoSliceMut<'_>>> {
        self.0.room(lengths, skip)
    }

    fn deliver(&mut self, head: &[u8], length: usize) {
        let mut head = head.to_vec();
        head[VIRTIO_HEADER..][..6].copy_from_slice(&self.1);
        if let Ok((mut header, _)) = Ipv4Header::from_slice(&head[LINK_HEADERS..]) {
            header.time_to_live = 1;
            header.header_checksum = header.calc_header_checksum();
            head[LINK_HEADERS..][..header.header_len()].copy_from_slice(&header.to_bytes());
        }
        self.0.deliver(&head, length);
    }
}
