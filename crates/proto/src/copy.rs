//! Copying files, and other errands: the host starts the agent's own program as one more process.
//!
//! That process reads one [`Errand`] frame from stdin, which is the connection. A tar then follows
//! there or comes on stdout. It says on stderr why it failed. These messages count towards
//! [`crate::agent::VERSION`].

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

pub const ARGV: [&str; 2] = ["/proc/1/exe", "copy"];
/// A workload that does nothing until it is stopped. By this path, any user can start it.
pub const IDLE: [&str; 2] = ["/proc/self/exe", "idle"];
/// A process that ends at once.
pub const NOTHING: [&str; 2] = ["/proc/self/exe", "nothing"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    /// Writes a tar of `path`, which has `name` there. With `follow`, a link stands for its target.
    Pack {
        path: Vec<u8>,
        name: Vec<u8>,
        follow: bool,
    },
    /// With `owner`, as `USER[:GROUP]`, all that is made belongs to that user.
    Unpack {
        path: Vec<u8>,
        cargo: Cargo,
        owner: Option<String>,
    },
    /// Mounts each file or folder in one more place, which is made if it is missing.
    Bind(Vec<Bind>),
    /// Listens on a socket at this path, and says so with one byte. It then writes each caller's
    /// messages, in the framing of an SSH agent, after a 32-bit number for that caller. For each it
    /// reads an answer, or an empty message to hang up.
    SshAgent(String),
    /// Mounts the ext4 filesystem on `device`, and unpacks a tar there. With `init`, the agent
    /// becomes its /sbin/init, and runs that process when the disk is booted by itself.
    Fill {
        device: String,
        init: Option<crate::agent::Process>,
    },
    Files(crate::files::Task),
    /// Connects to this TCP port of the guest, and says so with a [`crate::files::Verdict`]. It then
    /// joins that connection to its streams, until either ends.
    Dial(u16),
    Code(crate::code::Order),
    /// Answers with a [`crate::files::Verdict`] of [`Load`].
    Load,
}

/// What a guest is using, by its own account. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// Of all of its CPUs, over a tenth of a second.
    pub cpu_percent: u64,
    pub memory_total: u64,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub disk_total: u64,
    pub disk_used: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bind {
    pub source: String,
    pub target: String,
    pub writable: bool,
    /// What `source` is to have first.
    pub owner: Option<Owner>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
}

/// What a tar holds, which decides where it goes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cargo {
    /// A file or a folder as `.`, and what is below that. In a folder, it gets this name.
    Named(Vec<u8>),
    /// A folder as `.`, whose content is merged into the destination.
    Content,
    /// Any entries, for a folder that exists.
    Archive,
}

/// One message to or from an SSH agent, with its length (draft-miller-ssh-agent, section 3).
pub fn read_agent_message(mut input: impl Read) -> io::Result<Vec<u8>> {
    /// OpenSSH's own limit.
    const LONGEST: u32 = 256 << 10;
    let mut head = [0; 4];
    input.read_exact(&mut head)?;
    let length = Some(u32::from_be_bytes(head)).filter(|&length| length <= LONGEST);
    let mut message = head.to_vec();
    message.resize(4 + length.ok_or(io::ErrorKind::InvalidData)? as usize, 0);
    input.read_exact(&mut message[4..]).map(|()| message)
}
