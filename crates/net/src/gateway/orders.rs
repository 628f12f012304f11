//! What a keeper tells its gateway, and what it hears back.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use firesteel_proto::channel::Handle;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::{Refusal, Resolved};
use crate::policy::Policy;
use crate::port::{Publish, Published};

/// Answered with [`News::Listening`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The socket to the guest's stack, if it has one.
    pub stack: Option<Handle>,
    /// Where callers of published ports are sent.
    pub guest: Ipv4Addr,
    pub policy: Policy,
    pub resolved: Vec<Resolved>,
    /// Name servers in place of the host's.
    pub servers: Vec<SocketAddr>,
    /// Connections to the switches of the VM's private networks, for looking names up.
    pub directories: Vec<(Ipv4Net, Handle)>,
    pub ports: Vec<Publish>,
    /// The ports that the VM had before. It gets them again where it can.
    pub earlier: Vec<Published>,
    pub vsock: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Answered with [`News::Done`], once the connections that it forbids have been cut.
    Policy(Policy),
    /// Replaces one of [`Settings::directories`]. It has no answer.
    Directory(Ipv4Net, Handle),
    /// Answered with [`News::Report`].
    Report,
    /// Sends on what the stack has sent, and stops listening. Answered with [`News::Report`].
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    Listening(Vec<Published>),
    /// The gateway's last message.
    Failed(String),
    Done,
    Report(Report),
    /// It comes unasked: a caller wants this vsock port of the guest.
    Vsock(u32, Handle),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Oldest first.
    pub refusals: Vec<Refusal>,
    pub resolved: Vec<Resolved>,
}
