//! What a VM is to be. Every front end converts its own input to this, once.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use firesteel_image::Digest;
use firesteel_proto::ByteSize;
use firesteel_proto::agent::{Process, Stdin, WindowSize};
use firesteel_proto::vmm::{MAX_VCPUS, Rate};
use serde::{Deserialize, Serialize};

use crate::mounts::{DiskChange, MountSpec};
use crate::network::{NetMode, NetSpec, PolicyChanges};

const MEMORY: [ByteSize; 2] = [ByteSize::mib(64), ByteSize::gib(1024)];
const DISK: [ByteSize; 2] = [ByteSize::mib(16), ByteSize::gib(1024)];
/// Linux's limit on a hostname. A VM's name has it too.
const LONGEST_NAME: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmSpec {
    /// Without one, the VM is named by its id.
    pub name: Option<String>,
    /// Without one, it is the VM's id.
    pub hostname: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub image: ImageRef,
    /// The absolute path of a kernel other than firesteel's own.
    pub kernel: Option<PathBuf>,
    pub vcpus: u8,
    /// How many vCPUs it can be given while it runs. Without it, [`Self::DEFAULT_MAX_VCPUS`].
    pub max_vcpus: Option<u8>,
    pub memory: ByteSize,
    /// The part of `memory` that the guest is to leave unused.
    pub balloon: ByteSize,
    pub disk: ByteSize,
    pub command: Command,
    pub stop_signal: i32,
    /// Whether the VM and its disk are removed when it stops.
    pub remove: bool,
    /// Whether it boots afresh, with no cached snapshot.
    pub cold: bool,
    /// Whether its image is used just this once, and so is not worth a cached snapshot.
    #[serde(default)]
    pub passing: bool,
    /// A copy never takes this from its snapshot.
    #[serde(default)]
    pub jailer: Jailer,
    #[serde(default)]
    pub rates: Rates,
    #[serde(default)]
    pub network: NetSpec,
    #[serde(default)]
    pub mounts: MountSpec,
}

/// How fast a guest may work its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub disk: Rate,
    pub rng: Rate,
    /// For each direction.
    #[serde(default)]
    pub net: Rate,
}

/// A change to [`Rates`]. What it does not name stays, and zero lifts a limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RateChanges {
    pub disk_bytes: Option<ByteSize>,
    pub disk_requests: Option<u64>,
    pub rng_bytes: Option<ByteSize>,
    pub net_bytes: Option<ByteSize>,
    pub net_frames: Option<u64>,
}

impl RateChanges {
    pub fn applied_to(&self, mut rates: Rates) -> Rates {
        rates.disk.bytes = self.disk_bytes.unwrap_or(rates.disk.bytes);
        rates.disk.requests = self.disk_requests.unwrap_or(rates.disk.requests);
        rates.rng.bytes = self.rng_bytes.unwrap_or(rates.rng.bytes);
        rates.net.bytes = self.net_bytes.unwrap_or(rates.net.bytes);
        rates.net.requests = self.net_frames.unwrap_or(rates.net.requests);
        rates
    }
}

/// Whether a VM's VMM is confined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Jailer {
    #[default]
    On,
    /// For debugging.
    Off,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRef {
    /// What the user called it.
    pub name: String,
    pub id: Digest,
}

/// A change to a VM's size, rates, policy or code disks. What it does not name stays.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Update {
    pub vcpus: Option<u8>,
    pub memory: Option<ByteSize>,
    pub balloon: Option<ByteSize>,
    pub rates: RateChanges,
    pub policy: PolicyChanges,
    pub disks: Vec<DiskChange>,
}

impl Update {
    pub(crate) fn applied_to(&self, spec: &VmSpec) -> Result<VmSpec> {
        let vcpus = self.vcpus.unwrap_or(spec.vcpus);
        let mut spec = VmSpec {
            vcpus,
            max_vcpus: spec.max_vcpus.map(|most| most.max(vcpus)),
            memory: self.memory.unwrap_or(spec.memory),
            balloon: self.balloon.unwrap_or(spec.balloon),
            rates: self.rates.applied_to(spec.rates),
            ..spec.clone()
        };
        self.policy.apply(&mut spec.network.policy);
        self.disks.iter().try_for_each(|change| spec.mounts.apply(change))?;
        spec.check().map(|()| spec)
    }
}

/// A process to start in a VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub terminal: bool,
    /// Whether stdin is kept open for a client to write to.
    pub stdin: bool,
    pub timeout: Option<Duration>,
}

impl VmSpec {
    pub const DEFAULT_MEMORY: ByteSize = ByteSize::mib(256);
    pub const DEFAULT_DISK: ByteSize = ByteSize::gib(16);
    /// The guest's kernel keeps data for each vCPU that may come, and every start pays for that.
    pub const DEFAULT_MAX_VCPUS: u8 = 4;

    /// How many vCPUs it has room for when it next boots.
    pub fn most_vcpus(&self) -> u8 {
        self.max_vcpus.unwrap_or(Self::DEFAULT_MAX_VCPUS).max(self.vcpus)
    }

    /// Its memory in whole huge pages.
    pub(crate) fn whole_memory(&self) -> ByteSize {
        ByteSize(self.memory.0.next_multiple_of(ByteSize::mib(2).0))
    }

    pub fn check(&self) -> Result<()> {
        let vcpus = self.vcpus;
        ensure!((1..=MAX_VCPUS).contains(&vcpus), "a VM has 1 to {MAX_VCPUS} vCPUs, not {vcpus}");
        for (what, size, [least, most]) in
            [("memory", self.memory, MEMORY), ("disk", self.disk, DISK)]
        {
            ensure!(size >= least, "{size} is too little {what}; a VM needs at least {least}");
            ensure!(size <= most, "{size} is too much {what}; a VM can have at most {most}");
        }
        let most = self.max_vcpus.unwrap_or(vcpus);
        ensure!(
            (vcpus..=MAX_VCPUS).contains(&most),
            "a VM of {vcpus} vCPUs can have room for {vcpus} to {MAX_VCPUS}, not {most}"
        );
        let (balloon, memory, least) = (self.balloon, self.memory, MEMORY[0]);
        ensure!(
            balloon.0 <= memory.0 - least.0,
            "a balloon of {balloon} leaves too little of {memory}; a VM needs at least {least}"
        );
        self.name.as_deref().map_or(Ok(()), |name| check_name("name", name))?;
        self.hostname.as_deref().map_or(Ok(()), |name| check_name("hostname", name))?;
        ensure!(
            self.network.mode != NetMode::None || self.rates.net == Rate::default(),
            "a VM with `--net none` has no network to limit"
        );
        self.network.check()?;
        self.mounts.check()?;
        self.command.check()
    }
}

/// Docker's rule for names, which also makes them safe as file names and in `/etc/hosts`.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(allowed)
            && name.len() <= LONGEST_NAME,
        "{name:?} is not a valid {what}; use up to {LONGEST_NAME} letters, digits, `_`, `.` and `-`, \
         starting with a letter or a digit"
    );
    Ok(())
}

impl Command {
    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.argv.is_empty(),
            "the image has no command of its own; give one after its name"
        );
        if let Some(workdir) = &self.workdir {
            ensure!(
                workdir.starts_with('/'),
                "the working folder {workdir:?} is not an absolute path"
            );
        }
        Ok(())
    }

    /// The process for the agent, with the variables that Docker adds where they are missing.
    pub fn process(&self, hostname: &str, window: WindowSize) -> Process {
        let path = ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        let mut env = BTreeMap::from([path, ("HOSTNAME", hostname)]);
        env.extend(self.terminal.then_some(("TERM", "xterm")));
        env.extend(self.env.iter().map(|(name, value)| (&**name, &**value)));
        Process {
            argv: self.argv.iter().map(|argument| argument.clone().into()).collect(),
            env: env.iter().map(|(name, value)| format!("{name}={value}").into()).collect(),
            workdir: self.workdir.clone().unwrap_or_else(|| "/".into()),
            user: self.user.clone().unwrap_or_default(),
            terminal: self.terminal.then_some(window),
            stdin: if self.stdin { Stdin::Frames } else { Stdin::Nothing },
            timeout: self.timeout,
        }
    }
}
