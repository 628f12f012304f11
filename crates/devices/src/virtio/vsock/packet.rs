//! The vsock packet header (virtio 1.2, section 5.10.6).

pub use firesteel_proto::vmm::Ports;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;
/// Guests can all have the same address, since no two share a vsock network.
pub const GUEST_CID: u64 = 3;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// Flags of [`SHUTDOWN`]: the sender will receive no more, and will send no more.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

pub fn token(ports: Ports) -> u64 {
    u64::from(ports.host) << 32 | u64::from(ports.guest)
}

pub fn ports_of(token: u64) -> Ports {
    Ports { host: (token >> 32) as u32, guest: token as u32 }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub src_cid: U64,
    pub dst_cid: U64,
    pub src_port: U32,
    pub dst_port: U32,
    pub len: U32,
    pub kind: U16,
    pub op: U16,
    pub flags: U32,
    pub buf_alloc: U32,
    pub fwd_cnt: U32,
}

impl Header {
    pub fn to_guest(address: u64, ports: Ports, op: u16) -> Self {
        Self {
            src_cid: HOST_CID.into(),
            dst_cid: address.into(),
            src_port: ports.host.into(),
            dst_port: ports.guest.into(),
            kind: STREAM.into(),
            op: op.into(),
            ..Self::new_zeroed()
        }
    }
}
