//! What a keeper tells its VMM, and what the VMM reports. Every file arrives already open.
//!
//! The first message is a [`Machine`]; each later one is a [`Command`]. The VMM runs for as long as
//! the socket stays open. Nothing that it reports is trusted.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::ByteSize;
use crate::channel::Handle;
use crate::net::Mac;

pub const MAX_VCPUS: u8 = 32;
/// How much memory a running machine can gain. Until it does, this costs only address space.
pub const MOST_ADDED: ByteSize = ByteSize::gib(64);

/// The reasons in a [`Report::Stopped`] for a guest that has chosen to stop.
pub const POWERED_OFF: &str = "it powered off";
pub const RESET: &str = "it reset itself";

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

/// A token bucket. It gains `tokens` in each `period`, and holds those of `depth`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub tokens: u64,
    pub period: Duration,
    pub depth: Duration,
    /// These are spent first, and never come back.
    pub bonus: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub bytes: Option<Bucket>,
    pub requests: Option<Bucket>,
}

impl From<Rate> for Limit {
    fn from(rate: Rate) -> Self {
        let (period, depth) = (Duration::from_secs(1), Duration::from_millis(100));
        let bucket = |tokens| (tokens > 0).then_some(Bucket { tokens, period, depth, bonus: 0 });
        Self { bytes: bucket(rate.bytes.0), requests: bucket(rate.requests) }
    }
}

/// Answered with [`Report::Done`] once the machine is built. Unless it has fittings, it then runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Machine {
    pub kvm: Handle,
    pub shape: Shape,
    pub origin: Origin,
    /// Devices by slot. A restored machine needs all that it had, and may gain more.
    pub devices: Vec<(u8, Device)>,
    pub fittings: Option<Fittings>,
}

/// For a guest with a kernel of its own and no agent. Its machine has a console and a keyboard, and
/// lists only the slots that are filled.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fittings {
    pub console_input: Handle,
    /// What does not fit into this, or into the limit, is dropped.
    pub console_output: Handle,
    pub console_limit: Option<Bucket>,
    /// Whether each core has two of the vCPUs.
    pub pairs_vcpus: bool,
    /// Whether to ask for transparent huge pages.
    pub huge_pages: bool,
    /// How much memory it can gain.
    pub room: ByteSize,
    /// Whether the guest can cause a [`Report::Booted`].
    pub boot_timer: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Origin {
    Boot {
        kernel: Handle,
        initramfs: Option<Handle>,
        command_line: String,
    },
    Restore {
        state: Handle,
        /// RAM layers, lowest first.
        memory: Vec<Handle>,
        /// Whether to change the VM generation ID, which makes Linux reseed its random generator.
        /// That is late and costly, so it is for guests that are given no entropy another way.
        new_generation: bool,
        /// If the lowest layer is hollow: `/dev/userfaultfd`, and a socket to its supplier.
        paging: Option<(Handle, Handle)>,
    },
    /// From a [`Dump`].
    Load {
        state: Handle,
        /// Without it, the RAM is left empty, and is the subject of a [`Report::Mapped`].
        memory: Option<Handle>,
        /// How far the guest's clock goes forward.
        skipped: Duration,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Device {
    Vsock {
        /// A host port, and the socket that the guest's first connection to it is joined to.
        listener: Option<(u32, Handle)>,
    },
    /// The same, for a guest that can call any port of the host. Each call is a [`Report::Call`].
    OpenVsock {
        guest_address: u32,
    },
    Rng,
    Balloon(BalloonTraits),
    /// The device that adds memory, in blocks of this size.
    Mem(ByteSize),
    /// A network card that is plugged in for good.
    Card {
        tap: Handle,
        mac: Option<Mac>,
        mtu: Option<u16>,
        /// What the guest sends to this address goes to the stack, with this socket to its gateway.
        sideline: Option<(Ipv4Addr, Handle)>,
    },
    /// Memory that is a file of the user's.
    PmemFile {
        file: Handle,
        writable: bool,
    },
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
        /// A socket to that of the lowest layer, if it is hollow.
        supplier: Option<Handle>,
    },
    /// A disk that is a file of the user's.
    Drive {
        /// The file, or a socket to a process that has it.
        file: Handle,
        writable: bool,
        /// Whether a restore goes on though the file has changed since the save.
        may_differ: bool,
        traits: DiskTraits,
    },
    /// virtio-fs, over a socket to the file server.
    Shares(Handle),
}

/// What a disk tells the guest of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskTraits {
    pub flushes: bool,
    pub discards: bool,
    pub block_size: Option<u32>,
    /// As in the configuration space (virtio 1.2, 5.2.4).
    pub topology: Option<[u8; 8]>,
    pub serial: Option<String>,
}

impl Default for DiskTraits {
    fn default() -> Self {
        Self { flushes: true, discards: true, block_size: None, topology: None, serial: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BalloonTraits {
    pub statistics: bool,
    pub reports_free_pages: bool,
    /// Whether a guest that runs out of memory takes some back.
    pub yields: bool,
}

impl Default for BalloonTraits {
    fn default() -> Self {
        Self { statistics: true, reports_free_pages: true, yields: false }
    }
}

/// The two ports that name a vsock connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

/// What a device has counted or been told, by name.
pub type Figures = Vec<(String, u64)>;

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
    /// Begins a layer of the RAM that has changed, while the guest runs on. A save abandons it.
    BeginShedding(NewLayer),
    /// Moves a few MiB into that layer. Answered with [`Report::Sealed`] once it is final.
    Shed,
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
    /// Limits one queue of the device in a slot, or each. A restored machine has no limits.
    Throttle {
        slot: u8,
        queue: Option<u8>,
        limit: Limit,
    },
    /// Asks for a [`Report::MemoryInUse`] when that comes true. It has no answer.
    WatchMemory,
    /// It has no answer.
    AddBalloon,
    /// Writes a [`GuestMemory`] frame to the socket when the guest has given one, and closes it.
    GuestMemory(Handle),
    /// Has the balloon ask for the guest's statistics so often. It has no answer.
    PollBalloon(Duration),
    /// Follows a [`Report::Call`]. Without a socket, the call is refused. It has no answer.
    Accept(Ports, Option<Handle>),
    /// Gives the drive in a slot another file, and says whether that is writable.
    SwapDrive(u8, Handle, bool),
    /// Answered with [`Report::Figures`].
    Figures(u8),
    CtrlAltDel,
    Dump(Dump),
}

/// Like [`Save`], for a paused machine whose RAM goes to one plain file, each byte at its own offset.
#[derive(Debug, Serialize, Deserialize)]
pub struct Dump {
    pub pagemap: Handle,
    pub state: Handle,
    /// It has the size of the RAM and its room, and may hold anything.
    pub memory: Handle,
    pub pages: Pages,
    /// Whether to remember the pages, for a later dump of [`Pages::Changed`].
    pub remember: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pages {
    /// Zeros become holes.
    All,
    /// Those written since the machine started. The rest of the file stays as it is.
    Written,
    /// The same, less those that have not changed since the last dump.
    Changed,
}

/// Saves the machine as of one instant. It then carries on as it was, paused or running.
#[derive(Debug, Serialize, Deserialize)]
pub struct Save {
    /// An empty file for the state of the vCPUs and devices.
    pub state: Handle,
    pub layer: NewLayer,
    /// For each layered disk.
    pub tops: Vec<Tops>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewLayer {
    /// The VMM's own `/proc/PID/pagemap`.
    pub pagemap: Handle,
    /// An empty file for a layer of the RAM that changed since the last save or restore.
    pub memory: Handle,
    /// The same file, read-only. A layer that the VMM can still write has to be copied.
    pub saved_memory: Handle,
    /// How many of the RAM layers, from the lowest, stay. The new one takes in the others.
    pub keep: usize,
    /// The most runs that the layer may have. Clean pages are copied to join the nearest ones.
    pub most_runs: usize,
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
    /// The RAM lies at these addresses of the VMM, which waits for a `()` before it touches any.
    Mapped(Range<u64>),
    /// The guest is calling a vsock port of the host.
    Call(Ports),
    /// The guest says that it has booted. It is sent once.
    Booted,
    Figures {
        /// Whether the guest's driver has started the device.
        is_live: bool,
        figures: Figures,
    },
    /// The guest has stopped for good. `console` is the end of its serial output.
    Stopped {
        reason: String,
        console: String,
    },
}
