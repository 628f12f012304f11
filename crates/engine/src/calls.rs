//! What a client asks of the place where VMs run. Each call has a socket to itself.
//!
//! The answer is one [`Answer`]. Where a call attaches to a process, the socket then carries the
//! agent's `Input` and `Output` frames.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use firesteel_host::Outside;
use firesteel_image::Digest;
use firesteel_proto::agent::{Failure, FailureKind, WindowSize};
use firesteel_proto::channel::Handle;
use firesteel_proto::{ByteSize, frame};
use ipnet::Ipv4Net;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::migration::{Departure, Offer, Ticket};
use crate::mounts::MountChanges;
use crate::network::NetChanges;
use crate::record::VmId;
use crate::spec::{Jailer, Update, VmSpec, check_name};
use crate::state::State;
use crate::storage::parcel::StoredKind;
use crate::timings::Timings;

pub const MOST_COPIES: usize = 4096;

/// The folders, as the serving side sees them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub state: PathBuf,
    pub images: PathBuf,
    pub outside: Outside,
    pub tenancy: firesteel_host::Tenancy,
    /// Tells this firesteel from every other, since cached snapshots hold its agent and devices.
    pub build: String,
}

impl Place {
    pub fn state(&self) -> State {
        State(self.state.clone())
    }
}

/// What a VM needs if it cannot carry on from saved memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tools {
    pub kernel: Option<KernelRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelRef {
    /// As the keeper sees it.
    pub path: PathBuf,
    /// Different whenever the kernel's bytes may be.
    pub id: String,
}

impl Tools {
    /// For a VM that is to carry on from saved memory.
    pub fn none() -> Self {
        Self { kernel: None }
    }
}

/// For a new keeper. Answered with [`Started`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub place: Place,
    pub tools: Tools,
    pub subject: Subject,
    /// The size of the client's terminal, if the client stays attached to the workload.
    pub attach: Option<WindowSize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Subject {
    New(Box<VmSpec>),
    /// A VM that is not running. With `cold`, one that is asleep boots from its disk.
    Existing {
        vm: String,
        cold: bool,
    },
    /// A VM whose restart has fallen due, unless that has been called off.
    Again(String),
    /// A sleeping VM from another host, in this folder. It is taken once its machine is built.
    Arrival(PathBuf),
    /// A new VM from the snapshot in a folder. With [`Kin`], it is first answered once it is on its
    /// networks, and then waits for one more frame.
    Copy {
        folder: PathBuf,
        origin: String,
        options: Box<CopyOptions>,
    },
}

/// How a restored or forked VM differs from the one that was saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CopyOptions {
    pub name: Option<String>,
    /// Laid over those of the original.
    pub labels: BTreeMap<String, String>,
    pub remove: bool,
    /// Boots from the disk, and leaves the saved memory unused.
    pub cold: bool,
    /// Applied before any of its processes runs.
    pub update: Update,
    pub jailer: Jailer,
    pub network: NetChanges,
    pub mounts: MountChanges,
    pub kin: Option<Kin>,
}

/// For a copy that is made with its peers: the new names of their networks and volumes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Kin {
    pub networks: BTreeMap<String, String>,
    pub volumes: BTreeMap<String, String>,
}

/// VMs as of one instant.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Group {
    Vms(Vec<String>),
    Snapshot(String),
}

impl CopyOptions {
    /// The names of so many copies.
    pub fn names(&self, count: usize) -> Result<Vec<Option<String>>> {
        ensure!(
            (1..=MOST_COPIES).contains(&count),
            "one fork makes 1 to {MOST_COPIES} copies, not {count}"
        );
        let numbered = |number| {
            let Some(name) = &self.name else { return Ok(None) };
            let name = if count == 1 { name.clone() } else { format!("{name}-{number}") };
            check_name("name", &name).map(|()| Some(name))
        };
        (1..=count).map(numbered).collect()
    }
}

/// A VM or a snapshot, as one who is to start it needs to know it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    pub spec: VmSpec,
    pub has_memory: bool,
    /// Its name, if it is a VM that is running.
    pub running: Option<String>,
}

/// Something that is to go to the store, or come from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transfer {
    pub kind: StoredKind,
    /// Its name on this host, and in the store.
    pub local: String,
    pub stored: String,
}

/// A volume to copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum VolumeSource {
    Named(String),
    /// That which a VM has at a mount point. It may have no name.
    Mounted {
        vm: String,
        target: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    pub id: VmId,
    pub timings: Timings,
}

/// Everything but a launch. It is sent after the [`Place`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    List,
    Record(String),
    Inspect(String),
    /// Answered with a [`Description`].
    Describe(Original),
    Create(Box<VmSpec>),
    Remove {
        vm: String,
        force: bool,
    },
    /// A [`Self::Remove`] with `force` that does not wait for KVM to take the machine apart.
    Discard(String),
    /// Sends the stop signal, and kills the workload after `grace`. With `keep`, the VM stays even
    /// if it was to be removed.
    Stop {
        vm: String,
        grace: Duration,
        keep: bool,
    },
    Signal {
        vm: String,
        signal: i32,
    },
    Wait(String),
    Pause(String),
    Resume(String),
    Sleep(String),
    Wake(String),
    Update {
        vm: String,
        update: Update,
    },
    /// Answered with the VM's record. The socket then leads to its workload.
    Attach(String),
    /// Answered with the VM's record. The socket then leads to its agent. With `visit`, a stopped
    /// VM is booted for as long as the socket stays open, without its workload.
    Agent {
        vm: String,
        visit: Option<Tools>,
    },
    /// Answered with nothing. The socket then carries the workload's output.
    Logs {
        vm: String,
        follow: bool,
        since: Option<SystemTime>,
    },
    /// Answered with the VM's record, once it has a verdict on its health or is not running.
    AwaitHealth(String),
    /// Answered with the [`crate::Source`] of each.
    DescribeGroup(Group),
    CreateGroupSnapshot {
        vms: Vec<String>,
        name: String,
    },
    RemoveGroupSnapshot(String),
    /// Each copy has options and tools for each member, in the order of [`Self::DescribeGroup`].
    ForkGroup {
        group: Group,
        copies: Vec<Vec<CopyOptions>>,
        tools: Vec<Tools>,
    },
    CreateSnapshot {
        vm: String,
        name: String,
    },
    Snapshots,
    RemoveSnapshot(String),
    Fork {
        original: Original,
        count: usize,
        options: Box<CopyOptions>,
        tools: Tools,
    },
    Rollback {
        vm: String,
        snapshot: String,
    },
    /// Answered with the VM's spec. The socket then leads to the agent of a passing copy of it.
    Double {
        vm: String,
        tools: Tools,
    },
    /// Answered with the snapshot's manifest. Its machine then comes as a process's output would.
    Export(String),
    /// Answered three times: when the name is free, when the machine has been sent as a process's
    /// input would be, and when one more frame has said that the image is in the store.
    Import {
        name: String,
        manifest: Box<crate::snapshot::Manifest>,
    },
    CreateNetwork {
        name: String,
        subnet: Option<Ipv4Net>,
    },
    Networks,
    RemoveNetwork(String),
    /// Answered with whether the cache has this code disk. If not, its pages are sent, then whether
    /// they were still the same, and it is answered again.
    StoreDisk(Digest),
    /// Answered with the VM's record. Its frames then come as a process's output would.
    Capture(String),
    /// Answered with the VM's record. The socket is then silent for as long as the VM has its keeper.
    Watch(String),
    /// One without a value is removed. Answered with the names of all that it then has.
    ChangeSecrets {
        vm: String,
        changes: BTreeMap<String, Option<String>>,
    },
    Headroom,
    CreateVolume {
        name: String,
        size: ByteSize,
    },
    Volumes,
    RemoveVolume(String),
    GrowVolume {
        name: String,
        size: ByteSize,
    },
    CloneVolume {
        source: VolumeSource,
        name: String,
    },
    /// Answered with nothing. Its pages then come as a process's output would.
    ExportVolume(VolumeSource),
    /// Answered when the name is free. The rest is as for [`Self::StoreDisk`].
    ImportVolume(String),
    DiskUsage,
    /// Answered with the layers that a VMM's jail has there.
    TryJail,
    /// Deletes the cached snapshots of one image, or all cached snapshots and code disks.
    ClearCache(Option<Digest>),
    Push {
        what: Transfer,
        luggage: String,
        replace: bool,
    },
    Pull {
        what: Transfer,
        lazy: bool,
    },
    Stored(Option<StoredKind>),
    FindStored(StoredKind, String),
    RemoveStored {
        kind: StoredKind,
        name: String,
        force: bool,
    },
    PruneStore(Option<Duration>),
    Stow {
        vm: String,
        luggage: String,
    },
    Recall {
        id: String,
        tools: Tools,
    },
    Revoke {
        id: String,
        turn: String,
    },
    Renew {
        vm: String,
        period: Duration,
    },
    Offer(String),
    /// Answered with a [`Ticket`]. The socket then carries the VM.
    Arrive {
        offer: Box<Offer>,
        tools: Tools,
    },
    /// Answered with nothing. The VM then comes as a process's output would, and the target's
    /// answers are to be sent back.
    Depart {
        offered: Box<crate::Record>,
        departure: Departure,
    },
    Departure(String),
    /// Answered with whether the VM has been taken.
    Settle {
        ticket: Ticket,
        wake: Option<String>,
    },
    Conclude {
        vm: String,
        ticket: Ticket,
        taken: bool,
    },
    Forget(Ticket),
}

/// What copies are made of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Original {
    Vm(String),
    Snapshot(String),
    VmOrSnapshot(String),
}

/// For a running keeper, on its control socket.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Ends the VM, and writes out only the disks that outlive it. Answered like [`Self::Wait`].
    Destroy,
    /// Answered like [`Self::Wait`].
    Stop {
        grace: Duration,
        keep: bool,
    },
    /// Answered with the VM's status, once it has stopped or fallen asleep.
    Wait,
    Signal(i32),
    Pause,
    Resume,
    /// Answered like [`Self::Wait`].
    Sleep,
    /// A [`Self::Sleep`] that merges no layers, since another host has them.
    Leave,
    /// Seals some more of what has changed. Answered with the layers that it has linked into the
    /// folder, once that is all.
    Shed {
        folder: Handle,
        path: PathBuf,
    },
    EnforceLease(crate::lease::Deadline),
    /// Joins the socket to the workload. It has no answer.
    Attach(Handle),
    /// Joins the socket to the agent. It has no answer.
    Agent(Handle),
    Update(Box<Update>),
    /// Counts the socket among those of [`Self::Wait`]. It has no answer.
    Watch(Handle),
    /// Has the guest's figures for its memory written to the socket. It has no answer.
    GuestMemory(Handle),
    /// Has its refusals and then its traffic written to the socket. It has no answer.
    Network(Handle),
    /// Has its frames sent to the socket. It has no answer.
    Capture(Handle),
    /// Saves the VM and links its layers into the folder. Answered with those layers.
    Snapshot {
        folder: Handle,
        path: PathBuf,
    },
    /// The same, in step with other keepers. It answers with nothing when the workload is frozen, when
    /// the vCPUs stand still, and when it has saved, and each time waits for a frame.
    SnapshotInStep {
        folder: Handle,
        path: PathBuf,
    },
    /// Links the layers of the volume at a mount point, as of now, into the folder. Answered with them.
    CaptureVolume {
        target: String,
        folder: Handle,
        path: PathBuf,
    },
    GrowVolume {
        target: String,
        size: ByteSize,
    },
}

pub type Answer<T> = Result<T, Failure>;

pub fn failure(error: &anyhow::Error) -> Failure {
    let kind = error.downcast_ref().map_or(FailureKind::Other, |known: &Failure| known.kind);
    Failure { kind, message: format!("{error:#}") }
}

/// A caller that has gone needs no answer, so this cannot fail.
pub fn answer<T: Serialize>(socket: &UnixStream, result: Result<T>) {
    let _ = frame::send(socket, &result.map_err(|error| failure(&error)));
}

pub fn receive_answer<T: DeserializeOwned>(socket: impl Read) -> Result<T> {
    Ok(frame::receive::<Answer<T>>(socket)
        .context("the VM's keeper went away without an answer")??)
}
