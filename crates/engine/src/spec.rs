//! What a VM is to be. Every front end converts its own input to this, once.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use firesteel_image::{Digest, Image, Settings};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::Invalid;
use firesteel_proto::agent::{Process, Stdin, WindowSize};
use firesteel_proto::vmm::{MAX_VCPUS, Rate};
use serde::{Deserialize, Serialize};

use crate::care::{HealthChanges, HealthCheck, Restart};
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
    #[serde(default)]
    pub restart: Restart,
    #[serde(default)]
    pub health: Option<HealthCheck>,
    #[serde(default)]
    pub sysctls: BTreeMap<String, String>,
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// Laid over those that it has.
    pub labels: BTreeMap<String, String>,
    /// Likewise, for the processes that start from now on.
    pub env: BTreeMap<String, String>,
}

impl Update {
    pub fn is_empty(&self) -> bool {
        let Self { vcpus, memory, balloon, rates, policy, disks, labels, env } = self;
        let keeps_size = vcpus.is_none() && memory.or(*balloon).is_none();
        let keeps_network = *rates == RateChanges::default() && policy.is_empty();
        keeps_size && keeps_network && disks.is_empty() && labels.is_empty() && env.is_empty()
    }

    pub fn applied_to(&self, spec: &VmSpec) -> Result<VmSpec> {
        let vcpus = self.vcpus.unwrap_or(spec.vcpus);
        let mut spec = VmSpec {
            vcpus,
            max_vcpus: spec.max_vcpus.map(|most| most.max(vcpus)),
            memory: self.memory.unwrap_or(spec.memory),
            balloon: self.balloon.unwrap_or(spec.balloon),
            rates: self.rates.applied_to(spec.rates),
            ..spec.clone()
        };
        spec.labels.extend(self.labels.clone());
        spec.command.env.extend(self.env.clone());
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
    /// Soft and hard, by Docker's names.
    #[serde(default)]
    pub ulimits: BTreeMap<String, [u64; 2]>,
}

impl VmSpec {
    pub const DEFAULT_MEMORY: ByteSize = ByteSize::mib(256);
    pub const DEFAULT_DISK: ByteSize = ByteSize::gib(16);
    /// The guest's kernel keeps data for each vCPU that may come, and every start pays for that.
    pub const DEFAULT_MAX_VCPUS: u8 = 4;

    /// A small VM with no command.
    pub fn bare(image: ImageRef) -> Self {
        let (name, hostname, labels, kernel, max_vcpus, balloon, command) = Default::default();
        let (remove, cold, passing, jailer, rates, network, mounts, restart, health, sysctls) =
            Default::default();
        let (vcpus, memory, disk) = (1, Self::DEFAULT_MEMORY, Self::DEFAULT_DISK);
        let stop_signal = rustix::process::Signal::TERM.as_raw();
        Self {
            name,
            hostname,
            labels,
            image,
            kernel,
            vcpus,
            max_vcpus,
            memory,
            balloon,
            disk,
            command,
            stop_signal,
            remove,
            cold,
            passing,
            jailer,
            rates,
            network,
            mounts,
            restart,
            health,
            sysctls,
        }
    }

    /// With the command, the stop signal and the health check of the image that a user calls `name`.
    pub fn of_image(
        name: &str,
        Image { id, settings }: &Image,
        health: &HealthChanges,
    ) -> Result<Self> {
        let bare = Self::bare(ImageRef { name: name.into(), id: *id });
        let signal = settings
            .stop_signal
            .as_deref()
            .map_or(Ok(bare.stop_signal), firesteel_proto::signal::parse);
        Ok(Self {
            stop_signal: signal
                .map_err(anyhow::Error::msg)
                .context("the image's stop signal is unusable")?,
            command: Command::of_image(settings, None, None),
            health: health.over(settings.healthcheck.as_ref())?,
            ..bare
        })
    }

    /// All of this machine's CPUs up to `most`, and room for real work. A VM takes only the memory that it touches.
    pub fn roomy(most: u8) -> (u8, ByteSize) {
        let vcpus =
            std::thread::available_parallelism().map_or(1, |count| count.get().min(most.into()));
        let info = rustix::system::sysinfo();
        let half = (info.totalram * u64::from(info.mem_unit) / 2) >> 30;
        (vcpus as u8, ByteSize::gib(half.clamp(1, (2 * vcpus as u64).max(4))))
    }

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
        ensure!(
            !self.remove || self.restart == Restart::No,
            "a VM cannot be both removed and restarted when it stops"
        );
        self.health.iter().try_for_each(HealthCheck::check)?;
        for name in self.sysctls.keys() {
            ensure!(
                name.split(['.', '/']).all(|part| !part.is_empty()),
                "{name:?} is no name of a sysctl"
            );
        }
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
        Invalid.saying(format_args!(
            "{name:?} is not a valid {what}; use up to {LONGEST_NAME} letters, digits, `_`, `.` and `-`, \
             starting with a letter or a digit"
        ))
    );
    Ok(())
}

impl Command {
    /// An `entrypoint` drops the image's command too.
    pub fn of_image(
        image: &Settings,
        entrypoint: Option<&[String]>,
        words: Option<&[String]>,
    ) -> Self {
        let usual = if entrypoint.is_some() { &[] } else { &image.cmd[..] };
        let variables = image.env.iter().filter_map(|entry| entry.split_once('='));
        Self {
            argv: [entrypoint.unwrap_or(&image.entrypoint), words.unwrap_or(usual)].concat(),
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            workdir: image
                .working_dir
                .as_ref()
                .map(|path| format!("/{}", path.trim_start_matches('/'))),
            user: image.user.clone(),
            ..Self::default()
        }
    }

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
            limits: self
                .ulimits
                .iter()
                .filter_map(|(name, limits)| Some((crate::spelling::resource(name).ok()?, *limits)))
                .collect(),
        }
    }
}
