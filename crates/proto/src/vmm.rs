//! What a keeper tells its VMM, and what the VMM reports. Every file arrives already open.
//!
//! The first message is a [`Machine`]; each later one is a [`Command`]. The VMM runs for as long as
//! the socket stays open. Nothing that it reports is trusted.

use std::ops::Range;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::ByteSize;
use crate::channel::Handle;

pub const MAX_VCPUS: u8 = 32;
/// How much memory a running machine can gain. Until it does, this costs only address space.
pub const MOST_ADDED: ByteSize = ByteSize::gib(64);

/// The most that a machine's saved state takes. Nearly all is for the names in shared folders.
pub const LARGEST_STATE: ByteSize = ByteSize::mib(272);

/// Places for virtio devices. Every machine has all of them, so that any can be filled later.
pub const SLOTS: u8 = 42;
/// The first slots, which have an interrupt line each. The others share lines.
pub const CORE_SLOTS: u8 = 8;
/// The VMM fills these two itself, when they are first needed and at each restore after that.
pub const BALLOON_SLOT: u8 = 4;
pub const MEM_SLOT: u8 = 5;
/// The network cards. The guest numbers them in this order.
pub const TAP_SLOT: u8 = 6;
pub const STACK_SLOT: u8 = 7;
/// For drives, and then volumes. The guest numbers its disks in this order.
pub const DISK_SLOTS: Range<u8> = 8..40;
pub const SHELF_SLOT: u8 = 40;
pub const SHARES_SLOT: u8 = 41;

/// The part of a machine that is fixed when it boots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u8,
    /// The guest knows of this many, but KVM is asked for each only when it is needed.
    pub max_vcpus: u8,
    pub memory: ByteSize,
    /// The part of `memory` that comes on top of what the user asked for.
    pub overhead: ByteSize,
}

/// The part of a machine that can change while it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    /// Memory beyond the shape's, in steps of 2 MiB.
    pub added: ByteSize,
    /// Memory that the guest is to leave unused.
    pub balloon: ByteSize,
}

/// The most that a device moves in a second. Zero sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub bytes: ByteSize,
    pub requests: u64,
}

/// Answered with [`Report::Done`] once the machine runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Machine {
    pub kvm: Handle,
    pub shape: Shape,
    pub origin: Origin,
    /// Devices by slot. A restored machine needs all that it had, and may gain more.
    pub devices: Vec<(u8, Device)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Origin {
    Boot {
        kernel: Handle,
        initramfs: Handle,
        command_line: String,
    },
    Restore {
        state: Handle,
        /// RAM layers, lowest first.
        memory: Vec<Handle>,
        /// Whether to change the VM generation ID, which makes Linux reseed its random generator.
        /// That is late and costly, so it is for guests that are given no entropy another way.
        new_generation: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Device {
    Vsock {
        /// A host port, and the socket that the guest's first connection to it is joined to.
        listener: Option<(u32, Handle)>,
    },
    Rng,
    /// A network card for [`Cable::Tap`]. Until it is plugged in, it drops what the guest sends.
    TapCard,
    /// The same for the other cables, with the user-mode stack behind it.
    StackCard,
    /// One read-only disk that holds many, each in its bay. Each is a single sealed layer.
    Shelf(Vec<(u8, Handle)>),
    /// Read-only memory: the extents, end to end.
    Pmem {
        files: Vec<Handle>,
        extents: Vec<Extent>,
    },
    Block {
        size: ByteSize,
        /// Sealed layers, lowest first.
        below: Vec<Handle>,
        top: Handle,
        /// Whether the guest's flushes reach the host's disk.
        durable: bool,
    },
    /// A disk that is a file of the user's.
    Drive {
        /// The file, or a socket to a process that has it.
        file: Handle,
        writable: bool,
        /// Whether a restore goes on though the file has changed since the save.
        may_differ: bool,
    },
    /// virtio-fs, over a socket to the file server.
    Shares(Handle),
}

/// What a network card leads to. None of them blocks.
#[derive(Debug, Serialize, Deserialize)]
pub enum Cable {
    /// Its frames start with virtio's header of 12 bytes. `firewall` is only to be kept open.
    Tap { device: Handle, firewall: Option<Handle> },
    /// A stream socket. Unless it is `listening`, it speaks only when spoken to.
    Gateway { socket: Handle, listening: bool },
    /// A socket of frames like a TAP's. It replaces any earlier one for the subnet.
    Switch { socket: Handle, subnet: Ipv4Net },
}

/// What the guest's cards have moved since the VMM started, headers included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub received: ByteSize,
    pub sent: ByteSize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    /// An index into the device's files.
    pub file: usize,
    pub offset: u64,
    pub length: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Joins `socket` to a vsock port of the guest. It has no answer: a refusal closes the socket.
    Connect {
        port: u32,
        socket: Handle,
        /// Whether the socket is first told `OK PORT`, as in Firecracker's handshake.
        greet: bool,
    },
    /// It has no answer.
    Plug(Cable),
    /// Writes a [`Traffic`] frame to the socket, and closes it.
    Traffic(Handle),
    /// Sends the socket a pcap stream of the guest's frames, as a process's output would come.
    Capture(Handle),
    /// Closes the socket once the guest has closed its TCP connections to the outside, and all that
    /// it has sent has left the VMM.
    Drain(Handle),
    Pause,
    Resume,
    Save(Save),
    /// Does to one disk what a save would, and gives it `size`, which is no less than it has.
    Seal {
        tops: Tops,
        size: ByteSize,
    },
    /// Replaces the sealed layers of the disk in a slot with others that read the same.
    Restack(u8, Vec<Handle>),
    /// Fills or empties a bay of the shelf, which is added if the machine has none.
    Shelve(u8, Option<Handle>),
    /// Offers the guest a new size. The answer does not wait for the guest to take it.
    Resize(Size),
    /// Limits each queue of the device in a slot. A restored machine has no limits.
    Throttle {
        slot: u8,
        rate: Rate,
    },
    /// Asks for a [`Report::MemoryInUse`] when that comes true. It has no answer.
    WatchMemory,
    /// It has no answer.
    AddBalloon,
    /// Writes a [`GuestMemory`] frame to the socket when the guest has given one, and closes it.
    GuestMemory(Handle),
}

/// Saves the machine as of one instant. It then carries on as it was, paused or running.
#[derive(Debug, Serialize, Deserialize)]
pub struct Save {
    /// The VMM's own `/proc/PID/pagemap`.
    pub pagemap: Handle,
    /// An empty file for the state of the vCPUs and devices.
    pub state: Handle,
    /// An empty file for a layer of the RAM that changed since the last save or restore.
    pub memory: Handle,
    /// The same file, read-only. A layer that the VMM can still write has to be copied.
    pub saved_memory: Handle,
    /// How many of the RAM layers, from the lowest, stay. The new one takes in the others.
    pub keep: usize,
    /// The most runs that the layer may have. Clean pages are copied to join the nearest ones.
    pub most_runs: usize,
    /// For each layered disk.
    pub tops: Vec<Tops>,
}

/// What sealing a disk takes. They are used only if the disk has changed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tops {
    pub slot: u8,
    /// Its top layer, read-only.
    pub old: Handle,
    /// An empty file.
    pub new: Handle,
}

/// The guest's own figures, as in its `/proc/meminfo`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestMemory {
    pub total: ByteSize,
    pub free: ByteSize,
    /// What is free, or can be freed without swapping.
    pub available: ByteSize,
    /// Files and tmpfs.
    pub caches: ByteSize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The answer to the last message that has one.
    Done,
    /// The answer to a save or a seal: the slots of the disks whose old top is now synced and final.
    Sealed(Vec<u8>),
    Refused(String),
    /// The host could not read or write a disk, and the guest was told so. It is sent once.
    DiskError(String),
    /// The guest has taken enough memory for free page reporting to be worth its cost.
    MemoryInUse,
    /// The guest has stopped for good. `console` is the end of its serial output.
    Stopped {
        reason: String,
        console: String,
    },
}
