//! What a guest has mounted over its root filesystem.
//!
//! Code disks lie on the *shelf*: one read-only disk with a partition, or *bay*, for each. Adding a
//! partition costs a restored guest far less than finding a new device does, and takes no slot.

use std::net::SocketAddrV4;

use serde::{Deserialize, Serialize};

use crate::ByteSize;
use crate::copy::Owner;

/// Bay N starts at N times this. They are numbered from 1, as partitions are.
pub const BAY: ByteSize = ByteSize::gib(1024);

/// The name of the one virtio-fs filesystem.
pub const SHARES_TAG: &str = "shares";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mounts {
    /// Each comes after those that it lies within.
    pub list: Vec<Mount>,
    /// The shelf's slot, if the list has a disk.
    pub shelf: Option<String>,
    /// The slot of virtio-fs, if the list has a share.
    pub shares: Option<String>,
    /// The slots of the raw disks.
    pub drives: Vec<String>,
    /// The workload's `USER[:GROUP]`, who owns the drives, and what has no other owner.
    pub user: String,
    /// Whether some disk outlives the VM even if its own does not, and so must be written out.
    pub outlive: bool,
    pub read_only_root: bool,
    pub shm_size: Option<ByteSize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// An absolute path, made if it is missing.
    pub target: String,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Tmpfs(Tmpfs),
    Disk {
        bay: u8,
        format: Format,
        /// If it is writable, the name of the folder on the VM's own disk that takes the changes.
        changes: Option<String>,
    },
    /// An ext4 disk, which is made to fill its device. A read-only one has a branch to itself.
    Volume {
        slot: String,
        writable: bool,
        /// Whether a new one starts with what the image has at the mount point.
        seed: bool,
    },
    /// A folder or a file of the host. The root of virtio-fs has it under this number.
    Share {
        number: usize,
        writable: bool,
    },
    Remote(Remote),
    /// A read-only file that is only in RAM.
    File(Vec<u8>, Owner),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Erofs,
    Ext4,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tmpfs {
    /// Without one, half of the guest's RAM.
    pub size: Option<ByteSize>,
    /// Without one, 1777.
    pub mode: Option<u16>,
    pub uid: u32,
    pub gid: u32,
    pub read_only: bool,
    pub exec: bool,
    pub suid: bool,
    pub dev: bool,
}

/// A folder that another VM serves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remote {
    pub server: SocketAddrV4,
    /// The server allows writes or not by this.
    pub key: String,
    pub writable: bool,
}

/// The agent's program serves a folder to other VMs when it is given these words, and then a port,
/// the folder, a key for reading and one for writing.
pub const SERVE_FOLDER: [&str; 2] = ["/proc/1/exe", "serve-folder"];
