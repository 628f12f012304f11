//! What the host says to the guest agent, and what it answers.
//!
//! Each connection carries one [`Request`]. The agent answers with [`Output`] frames and closes.
//! While a process runs, the host sends it [`Input`] frames on the same connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ByteSize;
use crate::frame::Bytes;
use crate::mounts::Mounts;
use crate::net::Addresses;
use crate::vmm::Size;

/// A snapshot holds the agent that ran when it was made. Any change to the encoding of a message
/// here raises this, and a snapshot of another version can then be started only from its disk.
pub const VERSION: u32 = 3;

/// The vsock port that the agent listens on.
pub const PORT: u32 = 1;

/// The most bytes that one `Stdin`, `Stdout` or `Stderr` frame carries.
pub const CHUNK: usize = 128 << 10;

/// Stdin bytes that may be on their way before [`Output::StdinTaken`] makes room for more. The
/// agent can always hold this much, so a process that reads nothing never delays a signal.
pub const STDIN_WINDOW: usize = 4 * CHUNK;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Finishes the work that the kernel has put off, ahead of a snapshot that is to be restored
    /// many times. Answered with [`Output::Done`].
    Settle,
    /// Mounts the root filesystem and does all the set-up that is the same for every VM of this
    /// image. Runs no code from the image. Answered with [`Output::Done`].
    Prime(Root),
    /// Takes on `identity`, then starts the VM's workload. When that process ends, so does every
    /// other, and [`Output::Exited`] is the last thing that the guest says.
    Run {
        identity: Identity,
        process: Process,
        /// Whether the disk outlives the VM, so that it must be written out before `Exited`.
        keep_disk: bool,
    },
    /// Starts one more process beside the workload. If its connection is lost, it carries on with
    /// its stdin closed and its output dropped. While the guest is frozen, it waits.
    Exec(Process),
    /// Ends an [`Input::Freeze`], and makes this connection the workload's. Answered with
    /// [`Output::Started`].
    Thaw {
        /// Given after a restore, and taken on before any process runs.
        identity: Option<Identity>,
        keep_disk: bool,
    },
    /// Brings up the device in a slot, named as in [`Root`]. Answered with [`Output::Done`].
    Bind(String),
    /// Answered with [`Output::Done`] if the guest can give up this much memory.
    Spare(ByteSize),
    /// Binds `slots`, and is answered with [`Output::Done`] once the guest has taken on `size`.
    Resize { slots: Vec<String>, size: Size },
    /// Answered with what has changed over the image, as an OCI layer in [`Output::Stdout`] frames,
    /// and then [`Output::Exited`]. The agent does nothing else meanwhile, so this is for a copy of
    /// a VM that is frozen or has not started its workload.
    Changes,
    /// The same, once all that execs have left running has been killed. What was made only to
    /// mount something at these paths is left out.
    Harvest(Vec<String>),
    /// Changes what is mounted to this. Answered with [`Output::Done`].
    Mount(Mounts),
    /// Answered with [`Output::Done`] if nothing uses this bay of the shelf. It can then be refilled.
    Release(u8),
    /// Writes out all that is waiting to be written. Answered with [`Output::Done`].
    Sync,
    /// Writes out the volume in a slot, and answers with [`Output::Done`]. The volume then stands
    /// still, and so does the agent, until the connection closes.
    Hold(String),
    /// Answered with [`Output::Done`] once the volume in a slot has grown with its device.
    Grow { slot: String, size: ByteSize },
}

/// The devices that make up the root filesystem, and the network cards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Root {
    /// Slots that have been filled since the kernel booted, as names under
    /// `/sys/bus/platform/devices`. The first is the EROFS image on virtio-pmem, the second the
    /// writable ext4 disk on virtio-blk.
    pub slots: [String; 2],
    /// The slot of a card on a TAP device. It comes up with the VM's [`Addresses`].
    pub tap_card: Option<String>,
    /// The slot of a card on the user-mode stack, where every guest has the same addresses.
    pub stack_card: Option<String>,
}

/// What makes a restored guest unlike every other copy of its snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub entropy: [u8; 32],
    /// The wall clock, as time since the Unix epoch.
    pub now: Duration,
    pub hostname: String,
    /// 32 lower-case hexadecimal digits.
    pub machine_id: String,
    /// The VM's own lines of /etc/hosts.
    pub hosts: String,
    /// The text of /etc/resolv.conf.
    pub resolver: String,
    pub addresses: Addresses,
    pub mounts: Mounts,
    /// Whether the VMs on its private networks were saved with it, so that its connections carry on.
    pub keeps_peers: bool,
    /// Set before the workload starts, each by its path below /proc/sys.
    pub sysctls: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// The program and its arguments. A program without a slash is looked up in `env`'s PATH.
    pub argv: Vec<Vec<u8>>,
    /// `NAME=value` entries, each name once. The agent adds HOME where it is missing.
    pub env: Vec<Vec<u8>>,
    /// An absolute path, made if it is missing.
    pub workdir: String,
    /// `USER[:GROUP]` by name or number, resolved in the image's own files. Empty means root.
    pub user: String,
    /// A terminal of this size, in place of pipes.
    pub terminal: Option<WindowSize>,
    pub stdin: Stdin,
    /// After this long, the process and all that it started are killed.
    pub timeout: Option<Duration>,
    /// Linux's number for a resource, and its soft and hard limit.
    pub limits: Vec<(u32, [u64; 2])>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stdin {
    /// `/dev/null`, or a terminal that stays silent.
    #[default]
    Nothing,
    /// What comes in [`Input::Stdin`].
    Frames,
    /// The connection itself, which does not block. The host waits for [`Output::Started`], and
    /// from then on sends plain bytes and no [`Input`]. That saves two copies of each.
    Connection,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input<'a> {
    Stdin(#[serde(borrow)] Bytes<'a>),
    CloseStdin,
    /// A Linux signal number, for the process itself.
    Signal(i32),
    Resize(WindowSize),
    /// From the keeper, on the workload's connection: stops every process but the agent. Answered
    /// with [`Output::Frozen`], after which the connection closes and the guest can be saved.
    Freeze,
    /// From a client to the keeper: it is leaving on purpose, so stdin stays open.
    Detach,
    /// Kills the process and all that it has started.
    Kill,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Output<'a> {
    Done,
    /// The process has been executed. It comes before any of its output.
    Started,
    Stdout(#[serde(borrow)] Bytes<'a>),
    Stderr(#[serde(borrow)] Bytes<'a>),
    /// This many stdin bytes have left the window. Once the process has closed its stdin, no more
    /// room is made.
    StdinTaken(u32),
    /// The process has ended and all of its output has been sent.
    Exited(Exit),
    Failed(Failure),
    /// All that the workload wrote before it froze has been sent.
    Frozen,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The exit status, or 128 plus the number of the signal that ended the process.
    pub code: u8,
    pub timed_out: bool,
    /// The guest's kernel killed the process, or one that it started, for lack of memory.
    pub out_of_memory: bool,
    /// For a [`Request::Exec`].
    pub usage: Option<Usage>,
}

/// What a process and all that it started had used when it ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub duration: Duration,
    pub cpu_time: Duration,
    /// In bytes, with the page cache that it filled.
    pub peak_memory: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    CommandNotFound,
    CommandNotExecutable,
    Other,
    Missing,
    Taken,
    /// It would work on the same thing at another time.
    WrongState,
    Forbidden,
    Quota,
    /// The host has no room for now.
    Capacity,
    Invalid,
    MissingTemplate,
}

impl FailureKind {
    /// Docker's exit code for this kind of failure.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::CommandNotExecutable => 126,
            Self::CommandNotFound => 127,
            _ => 125,
        }
    }

    pub fn saying(self, message: impl ToString) -> Failure {
        Failure { kind: self, message: message.to_string() }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
