//! What is stored about a VM.

use std::fmt;
use std::time::SystemTime;

use firesteel_proto::agent::{Exit, Failure, FailureKind, Identity, Output};
use firesteel_proto::random;
use serde::{Deserialize, Serialize};

use crate::calls::{KernelRef, Tools};
use crate::care::{Health, Restart, Restarts};
use crate::folder::Document;
use crate::layers::{FileName, Layers};
use crate::network::NetMode;
use crate::network::Reach;
use crate::spec::VmSpec;
use crate::state::random_hex;

/// The exit code of a process that was killed.
pub const KILLED: u8 = 137;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmId(String);

impl VmId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A number that is as random as the id.
    pub(crate) fn number(&self) -> u32 {
        crc32fast::hash(self.0.as_bytes())
    }
}

impl fmt::Display for VmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub id: VmId,
    pub created: SystemTime,
    pub spec: VmSpec,
    pub status: Status,
    /// When the status last changed.
    pub since: SystemTime,
    /// The snapshot or VM that it is a copy of.
    pub origin: Option<String>,
    #[serde(default)]
    pub reach: Reach,
    /// When its workload last began.
    #[serde(default)]
    pub started: Option<SystemTime>,
    /// That of its workload while there is one, if it has a check.
    #[serde(default)]
    pub health: Option<Health>,
    #[serde(default)]
    pub restarts: Restarts,
    /// For a restart that no client has asked for.
    #[serde(default)]
    pub(crate) kernel: Option<KernelRef>,
    /// What came with it from another host, for whoever looks after it here.
    #[serde(default)]
    pub luggage: Option<String>,
    /// They are found anew at each look, and mean nothing in the file.
    #[serde(default)]
    pub remarks: Remarks,
    pub(crate) machine_id: String,
    pub(crate) layers: Layers,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Remarks {
    /// Why it is paused, if nobody has asked for that.
    pub held: Option<String>,
    /// The server that may have taken it.
    pub moving_to: Option<String>,
    /// Whether it is asleep in the store too, where any host can wake it.
    pub is_stowed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Created,
    Running,
    /// Its processes are frozen and its vCPUs stand still.
    Paused,
    /// It has no process and no RAM, and carries on when it is woken.
    Asleep,
    Stopped(Ending),
}

/// How a VM's workload ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub code: u8,
    pub timed_out: bool,
    pub out_of_memory: bool,
    /// What went wrong with the VM itself, if anything did.
    pub error: Option<String>,
}

impl Ending {
    pub(crate) fn killed() -> Self {
        Self { code: KILLED, timed_out: false, out_of_memory: false, error: None }
    }

    /// The last frame for a client that is attached to the workload.
    pub(crate) fn output(&self) -> Output<'static> {
        let &Self { code, timed_out, out_of_memory, .. } = self;
        match self.error.clone() {
            Some(message) => Output::Failed(Failure { kind: FailureKind::Other, message }),
            None => Output::Exited(Exit { code, timed_out, out_of_memory, usage: None }),
        }
    }

    pub(crate) fn failed(code: u8, error: impl Into<String>) -> Self {
        Self { code, timed_out: false, out_of_memory: false, error: Some(error.into()) }
    }
}

impl Status {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Asleep => "asleep",
            Self::Stopped(_) => "stopped",
        }
    }
}

impl From<Exit> for Ending {
    fn from(exit: Exit) -> Self {
        Self {
            code: exit.code,
            timed_out: exit.timed_out,
            out_of_memory: exit.out_of_memory,
            error: None,
        }
    }
}

impl Document for Record {
    const FILE: &str = "vm.json";
    const FORMAT: u32 = 1;
}

impl Record {
    pub(crate) fn new(spec: VmSpec) -> Self {
        let now = SystemTime::now();
        let (id, machine_id) = (VmId(random_hex(12)), random_hex(32));
        Self {
            id,
            created: now,
            spec,
            status: Status::Created,
            since: now,
            origin: None,
            reach: Reach::default(),
            started: None,
            health: None,
            restarts: Restarts::default(),
            kernel: None,
            luggage: None,
            remarks: Remarks::default(),
            machine_id,
            layers: Layers::default(),
        }
    }

    pub fn name(&self) -> &str {
        self.spec.name.as_deref().unwrap_or(self.id.as_str())
    }

    /// What finds this VM at once, and never another that has taken its name.
    pub fn handle(&self) -> String {
        format!("{}@{}", self.name(), self.id)
    }

    pub fn hostname(&self) -> &str {
        self.spec.hostname.as_deref().unwrap_or(self.id.as_str())
    }

    /// Whether the VM has a keeper and a VMM.
    pub fn is_live(&self) -> bool {
        matches!(self.status, Status::Running | Status::Paused)
    }

    /// Whether its workload is running, or will carry on when it is resumed or woken.
    pub fn has_processes(&self) -> bool {
        self.is_live() || self.status == Status::Asleep
    }

    /// What the guest is to take on, as of now.
    pub(crate) fn identity(&self) -> anyhow::Result<Identity> {
        let (network, addresses) = (&self.spec.network, self.reach.addresses());
        Ok(Identity {
            hosts: network.hosts_file(self.hostname(), &addresses),
            resolver: network.resolver_file(),
            addresses,
            mounts: self
                .spec
                .mounts
                .in_guest(&self.layers.code, self.spec.command.user.as_deref())?,
            keeps_peers: false,
            sysctls: self
                .spec
                .sysctls
                .iter()
                .map(|(name, value)| {
                    (
                        if name.contains('/') { name.clone() } else { name.replace('.', "/") },
                        value.clone(),
                    )
                })
                .collect(),
            entropy: random(),
            now: SystemTime::UNIX_EPOCH.elapsed()?,
            hostname: self.hostname().into(),
            machine_id: self.machine_id.clone(),
        })
    }

    /// Whether its files must survive a power cut.
    pub(crate) fn is_durable(&self) -> bool {
        !self.spec.remove || !self.is_live()
    }

    pub(crate) fn set_status(&mut self, status: Status) {
        (self.status, self.since) = (status, SystemTime::now());
        if !self.has_processes() {
            self.health = None;
        }
    }

    /// Notes that a keeper has taken it on.
    pub(crate) fn set_running(&mut self, tools: &Tools) {
        self.set_status(Status::Running);
        self.started.get_or_insert(self.since);
        self.health = self.spec.health.as_ref().map(|_| self.health.clone().unwrap_or_default());
        self.kernel = tools.kernel.clone().filter(|_| self.spec.restart != Restart::No);
    }

    /// Refuses a VM that has something of this host's.
    pub(crate) fn check_movable(&self) -> anyhow::Result<()> {
        let VmSpec { mounts, network, kernel, .. } = &self.spec;
        let ties = [
            (!mounts.shares.is_empty() || !mounts.remotes.is_empty(), "a shared folder"),
            (!mounts.drives.is_empty(), "a drive"),
            (!network.networks.is_empty(), "a private network"),
            (matches!(network.mode, NetMode::Own(_)), "a TAP device of yours"),
            (network.vsock.is_some(), "a socket on the host"),
            (kernel.is_some(), "a kernel of its own"),
        ];
        ties.into_iter().find(|tie| tie.0).map_or(Ok(()), |(_, what)| Err(self.tied_by(what)))
    }

    fn tied_by(&self, what: &str) -> anyhow::Error {
        let name = self.name();
        FailureKind::WrongState
            .saying(format_args!("the VM {name} has {what}, and so cannot leave this host"))
            .into()
    }

    /// A named volume can move with its VM, but cannot be wherever that wakes.
    pub fn check_stowable(&self) -> anyhow::Result<()> {
        let has_volume = self.spec.mounts.volumes.iter().any(|it| it.name.is_some());
        if has_volume { Err(self.tied_by("a named volume")) } else { self.check_movable() }
    }

    /// With these sealed layers, and nothing that holds only on this host.
    pub(crate) fn for_elsewhere(&self, layers: Layers) -> Self {
        let (reach, kernel, luggage, remarks) = Default::default();
        let mut restarts = self.restarts;
        restarts.due = None;
        Self { layers, reach, kernel, luggage, remarks, restarts, ..self.clone() }
    }

    /// Its layers, less each disk's last two, which may be a top and a spare.
    pub(crate) fn surely_sealed(&self) -> Vec<FileName> {
        self.layers.sealed().sealed().all().cloned().collect()
    }

    /// Whether it is running, or will be again without being asked.
    pub fn goes_on(&self) -> bool {
        self.has_processes() || self.restarts.is_pending()
    }
}
