//! TAP devices, which put a guest's frames through the host's own kernel.
//!
//! All that is set up here lives only as long as a descriptor does, so no crash leaves any of it.

#![allow(unsafe_code, reason = "rustix has none of the TUN device's ioctls")]

mod firewall;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, anyhow, ensure};
use firesteel_proto::net::{TapAddress, mac};
use ipnet::Ipv4Net;
use netlink_bindings::{rt_addr, rt_link};
use netlink_socket2::NetlinkSocket;
use rustix::net::{AddressFamily, SocketType, netdevice};
use rustix::thread::{CapabilitySet, capabilities};

pub use self::firewall::{Firewall, check_policy};
use crate::VIRTIO_HEADER;
use crate::policy::Policy;

/// Each VM has four addresses of it: the host's is the second, and the guest's the third.
pub const POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 190, 0, 0), 16);
const PLACES: u32 = 1 << 14;
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

/// What goes with a device of firesteel's own.
pub struct Tap {
    pub address: TapAddress,
    pub firewall: Firewall,
}

/// Opens a device by `TUNSETIFF`, with the offloads that the card has. With `CAP_NET_ADMIN`, one that is
/// missing is made.
pub fn attach(name: &str, flags: libc::c_int) -> io::Result<OwnedFd> {
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    // SAFETY: `ifreq` is plain data, for which zero is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let room = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
    room.zip(name.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
    request.ifr_ifru.ifru_flags =
        (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | flags) as _;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
    let (fd, header) = (file.as_raw_fd(), VIRTIO_HEADER as libc::c_int);
    // SAFETY: the first call takes an `ifreq`, the second reads an int, and the third takes a number.
    let failed = unsafe {
        libc::ioctl(fd, libc::TUNSETIFF, &mut request) < 0
            || libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &header) < 0
            || libc::ioctl(fd, libc::TUNSETOFFLOAD, offloads) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(file.into()) }
}

fn index_of(name: &str) -> io::Result<u32> {
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    Ok(netdevice::name_to_index(socket, name)?)
}

/// Opens a device that the user has made.
pub fn open(name: &str) -> Result<OwnedFd> {
    let hint = || format!("`ip tuntap add {name} mode tap user USER` makes it");
    index_of(name).map_err(|_| anyhow!("there is no network device {name}; {}", hint()))?;
    attach(name, 0).map_err(|error| match error.kind() {
        ErrorKind::ResourceBusy => anyhow!("the TAP device {name} is in use"),
        ErrorKind::InvalidInput => anyhow!("{name} is not a TAP device of one queue; {}", hint()),
        _ => anyhow!("cannot open the TAP device {name}: {error}; {}", hint()),
    })
}

impl Tap {
    /// Makes a device under `policy`. The guest gets the first free address from `wanted` on, of
    /// which only the last 16 bits count.
    pub fn create(wanted: Ipv4Addr, policy: &Policy) -> Result<(Self, OwnedFd)> {
        ensure!(
            capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN),
            "`--net tap` needs root (CAP_NET_ADMIN); without that flag, the network needs none"
        );
        let mut places = (0..PLACES).map(|step| (wanted.to_bits() / 4 + step) % PLACES);
        // The device's name is the claim on its addresses.
        let (place, name, device) = loop {
            let place = places.next().context("every address for TAP devices is in use")?;
            let name = format!("firesteel{place}");
            match attach(&name, libc::IFF_TUN_EXCL) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                other => break (place, name, other.context("cannot create a TAP device")?),
            }
        };
        let [host, guest] =
            [1, 2].map(|n| Ipv4Addr::from_bits(POOL.addr().to_bits() + 4 * place + n));
        let index = index_of(&name)?;
        let firewall = Firewall::raise(&name, index, guest, policy)
            .context("cannot set up nftables, which `--net tap` needs")?;
        configure(&name, index, host).with_context(|| format!("cannot set up {name}"))?;
        let address = Some(Ipv4Net::new_assert(guest, 30));
        let address = TapAddress { mac: mac(guest.to_bits()), address, router: Some(host) };
        Ok((Self { address, firewall }, device))
    }
}

fn configure(name: &str, index: u32, host: Ipv4Addr) -> Result<()> {
    if fs::read(FORWARDING)?.starts_with(b"0") {
        fs::write(FORWARDING, "1").context("cannot turn IP forwarding on")?;
    }
    // Or the host would keep waking the guest with IPv6's greetings. Not every kernel has IPv6.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");

    let (mut socket, up) = (NetlinkSocket::new(), libc::IFF_UP as u32);
    let header = rt_addr::Ifaddrmsg {
        ifa_family: libc::AF_INET as u8,
        ifa_prefixlen: 30,
        ifa_index: index,
        ..Default::default()
    };
    let mut address = rt_addr::Request::new().set_create().op_newaddr_do(&header);
    address.encode().push_local(host.into());
    socket.request(&address)?.recv_ack()?;

    let header = rt_link::Ifinfomsg {
        ifi_index: index as i32,
        ifi_flags: up,
        ifi_change: up,
        ..Default::default()
    };
    let mut link = rt_link::Request::new().op_setlink_do(&header);
    link.encode().push_address(&mac(host.to_bits()));
    Ok(socket.request(&link)?.recv_ack()?)
}
