//! The network cards. What every VM has alike is set up before the snapshot.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use firesteel_proto::agent::Root;
use firesteel_proto::net::{Addresses, GATEWAY, GATEWAY_V6, GUEST, GUEST_V6, Mac};
use ipnet::IpNet;
use netlink_bindings::inet_diag::{self, ReqV2, TcpState};
use netlink_bindings::traits::{NetlinkRequest, Protocol};
use netlink_bindings::{rt_addr, rt_link, rt_route};
use netlink_socket2::NetlinkSocket;
use rustix::net::{AddressFamily, SocketType, netdevice};

use crate::{boot, devices};

/// Without these, IPv6 would send greetings for seconds after every restore.
const QUIET: [(&str, &str); 2] = [("addr_gen_mode", "1"), ("accept_ra", "0")];
const SOCK_DESTROY: u16 = 21;

pub struct Cards {
    netlink: NetlinkSocket,
    /// Interface indices, or 0.
    tap: u32,
    stack: u32,
    /// Those that were last given.
    addresses: Addresses,
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

/// Brings up the card in `slot`, which the kernel gives the next free `name`, and gives its index.
fn find(slot: &str, name: &str) -> Result<u32> {
    devices::bind(slot)?;
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    let index =
        netdevice::name_to_index(socket, name).context("the kernel has no virtio-net driver")?;
    if has_ipv6() {
        for (setting, value) in QUIET {
            boot::write(&format!("/proc/sys/net/ipv6/conf/{name}/{setting}"), value)?;
        }
    }
    Ok(index)
}

fn has_ipv6() -> bool {
    std::path::Path::new("/proc/sys/net/ipv6").exists()
}

impl Cards {
    pub fn bring_up(root: &Root) -> Result<Self> {
        let tap = root.tap_card.as_ref().map_or(Ok(0), |slot| find(slot, "eth0"))?;
        let name = if tap == 0 { "eth0" } else { "eth1" };
        let stack = root.stack_card.as_ref().map_or(Ok(0), |slot| find(slot, name))?;
        let mut cards =
            Self { netlink: NetlinkSocket::new(), tap, stack, addresses: Addresses::default() };
        if tap != 0 {
            cards.set_link(tap, libc::IFF_UP, None)?;
        }
        if stack != 0 {
            cards.set_link(stack, libc::IFF_UP | libc::IFF_NOARP, None)?;
            cards.set_address(stack, GUEST.into(), true)?;
            if tap == 0 {
                cards.set_router(stack, GATEWAY.into())?;
            }
            if has_ipv6() {
                cards.set_address(stack, GUEST_V6.into(), true)?;
                cards.set_router(stack, GATEWAY_V6.into())?;
            }
        }
        Ok(cards)
    }

    /// Takes on the VM's own addresses, and ends the connections that it had from its earlier ones.
    pub fn assume(&mut self, new: &Addresses, keeps_peers: bool) -> Result<()> {
        let old = std::mem::replace(&mut self.addresses, new.clone());
        if old != *new {
            let (tap, stack) = (self.tap, self.stack);
            let each = |addresses: &Addresses| {
                let on_tap =
                    addresses.tap.and_then(|tap| tap.address).map(|address| (tap, address));
                Vec::from_iter(
                    addresses.private.iter().map(|&address| (stack, address)).chain(on_tap),
                )
            };
            for (card, address) in each(&old) {
                // The workload may have removed it already.
                let _ = self.set_address(card, address.into(), false);
            }
            new.tap.map_or(Ok(()), |own| self.set_link(tap, 0, Some(own.mac)))?;
            for (card, address) in each(new) {
                self.set_address(card, address.into(), true)?;
            }
            let router = new.tap.and_then(|own| own.router);
            router.map_or(Ok(()), |router| self.set_router(tap, router.into()))?;
        }
        // Only now, or the resets would come from the original's address.
        if old.iter().next().is_some() && !keeps_peers {
            // A kernel that cannot do this leaves the connections to time out.
            let _ = self.end_connections(&old);
        }
        Ok(())
    }

    fn ask(&mut self, request: &impl NetlinkRequest) -> Result<()> {
        Ok(self.netlink.request(request)?.recv_ack()?)
    }

    fn set_link(&mut self, card: u32, flags: libc::c_int, mac: Option<Mac>) -> Result<()> {
        let header = rt_link::Ifinfomsg {
            ifi_index: card as i32,
            ifi_flags: flags as u32,
            ifi_change: flags as u32,
            ..Default::default()
        };
        let mut request = rt_link::Request::new().op_setlink_do(&header);
        mac.into_iter().for_each(|mac| drop(request.encode().push_address(&mac)));
        self.ask(&request).context("cannot bring a card up")
    }

    fn set_address(&mut self, card: u32, address: IpNet, wanted: bool) -> Result<()> {
        let header = rt_addr::Ifaddrmsg {
            ifa_family: family(address.addr()),
            ifa_prefixlen: address.prefix_len(),
            ifa_flags: libc::IFA_F_NODAD as u8,
            ifa_index: card,
            ..Default::default()
        };
        let result = if wanted {
            let mut request = rt_addr::Request::new().set_change().op_newaddr_do(&header);
            request.encode().push_local(address.addr());
            self.ask(&request)
        } else {
            let mut request = rt_addr::Request::new().op_deladdr_do(&header);
            request.encode().push_local(address.addr());
            self.ask(&request)
        };
        result.with_context(|| format!("cannot take the address {address}"))
    }

    fn set_router(&mut self, card: u32, router: IpAddr) -> Result<()> {
        let header = rt_route::Rtmsg {
            rtm_family: family(router),
            rtm_table: libc::RT_TABLE_MAIN,
            rtm_protocol: libc::RTPROT_BOOT,
            rtm_type: libc::RTN_UNICAST,
            ..Default::default()
        };
        let mut request = rt_route::Request::new().set_change().op_newroute_do(&header);
        request.encode().push_oif(card).push_gateway(router);
        self.ask(&request).with_context(|| format!("cannot route through {router}"))
    }

    /// Those within the guest stay, if their address does.
    fn end_connections(&mut self, old: &Addresses) -> Result<()> {
        for family in [libc::AF_INET, libc::AF_INET6] {
            let address = |bytes: [u8; 16]| match family {
                libc::AF_INET => Some(Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3])),
                _ => Ipv6Addr::from(bytes).to_ipv4_mapped(),
            };
            let wanted = ReqV2 {
                family: family as u8,
                protocol: libc::IPPROTO_TCP as u8,
                states: !(1 << TcpState::Listen as u32 | 1 << TcpState::TimeWait as u32),
                ..Default::default()
            };
            let dump = inet_diag::Request::new().op_tcp_diag_dump(&wanted);
            let (mut replies, mut doomed) = (self.netlink.request(&dump)?, Vec::new());
            while let Some((inet_diag::Msg { sockid, .. }, _)) = replies.recv().transpose()? {
                let among =
                    |all: &Addresses, bytes| all.iter().any(|own| Some(own) == address(bytes));
                let stays = [sockid.src, sockid.dst].iter().all(|&end| among(&self.addresses, end));
                if among(old, sockid.src) && !stays {
                    doomed.push(Destroy(ReqV2 { sockid, ..wanted.clone() }));
                }
            }
            // One may have ended by itself meanwhile.
            doomed.iter().for_each(|request| drop(self.ask(request)));
        }
        Ok(())
    }
}

/// The request of sock_diag that aborts a socket.
struct Destroy(ReqV2);

impl NetlinkRequest for Destroy {
    type ReplyType<'buf> = ();

    fn protocol(&self) -> Protocol {
        Protocol::Raw { protonum: libc::NETLINK_SOCK_DIAG as u16, request_type: SOCK_DESTROY }
    }

    fn flags(&self) -> u16 {
        0
    }

    fn payload(&self) -> &[u8] {
        self.0.as_slice()
    }

    fn decode_reply(_: &[u8]) {}
}
