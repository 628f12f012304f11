//! What callers ask of sandboxes, in the words of the API, and what that comes to for the engine.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use firesteel_engine::{
    CodeDisk, Command, DiskChange, HealthChanges, MountChanges, PolicyChanges, Share, Update,
    VmSpec, VolumeMount,
};
use firesteel_image::Image;
use firesteel_net::policy::{Policy, Rule};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::Invalid;
use firesteel_proto::copy::IDLE;
use firesteel_proto::mounts::Format;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Lifetime;

const MOST_LABELS: usize = 64 << 10;

/// It has one of `image`, `dockerfile`, `template` and `snapshot`.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSandbox {
    /// It is pulled if it is missing.
    pub image: Option<String>,
    /// Its text. It has no files to copy.
    pub dockerfile: Option<String>,
    pub template: Option<String>,
    pub snapshot: Option<String>,
    pub name: Option<String>,
    /// The sandbox stops when this ends. By default it idles, and does not run the image's own command.
    pub command: Option<Vec<String>>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub disk_mib: Option<u32>,
    #[schema(maximum = 32)]
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
    pub labels: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    /// Variables that are in no listing, copy or log.
    pub secrets: BTreeMap<String, String>,
    pub network: Option<Network>,
    pub code_disks: Vec<DiskMount>,
    pub volumes: Vec<SandboxVolume>,
    pub shares: Vec<SandboxShare>,
    /// In a cluster, it is saved to the store this often, and wakes from there if its node is lost.
    #[schema(minimum = 1)]
    pub failover_seconds: Option<u32>,
    pub lifetime: Lifetime,
}

/// What it does not name stays.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Change {
    #[schema(maximum = 32)]
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
    /// Laid over those that it has, like `env`.
    pub labels: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub network: Option<Network>,
    /// Each is attached, or takes the place of the one at its path.
    pub code_disks: Vec<DiskMount>,
    /// The paths of code disks.
    pub detach: Vec<String>,
    pub lifetime: Option<Lifetime>,
}

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Forking {
    /// By default 1.
    #[schema(minimum = 1, maximum = 4096)]
    pub count: Option<usize>,
    /// Several copies get `-1`, `-2` and so on after it.
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub lifetime: Lifetime,
}

/// A whole egress policy. With no allowances of its own, it has all that the token does.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// It reaches nothing, and looks up no name.
    pub offline: bool,
    pub allow_only: Vec<String>,
    pub allow_private: Vec<String>,
    pub deny: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DiskMount {
    /// As `POST /v1/disks` has given it.
    pub disk: String,
    pub path: String,
    #[serde(default)]
    pub writable: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxVolume {
    /// It is made if it is missing. Without a name, it is the sandbox's own, and goes with it.
    pub name: Option<String>,
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxShare {
    /// A path of the server, within a folder that the operator has listed, and with no link in it.
    pub source: String,
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
}

pub fn mib(count: u32) -> ByteSize {
    ByteSize::mib(count.into())
}

/// A VM that waits for commands.
pub fn idle_spec(name: &str, image: &Image) -> Result<VmSpec> {
    let unchecked = HealthChanges { test: vec!["NONE".into()], ..HealthChanges::default() };
    let spec = VmSpec::of_image(name, image, &unchecked)?;
    let command = Command { argv: IDLE.map(String::from).into(), ..spec.command };
    Ok(VmSpec { command, ..VmSpec::bare(spec.image) })
}

pub fn checked_labels(labels: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    let size: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    ensure!(
        labels.keys().all(|key| !key.starts_with("firesteel.")),
        Invalid.saying("labels that start with `firesteel.` are firesteel's own")
    );
    ensure!(size <= MOST_LABELS, Invalid.saying("labels can have at most 64 KiB together"));
    Ok(labels.clone())
}

impl Network {
    pub fn of(policy: &Policy) -> Self {
        let (offline, texts) =
            (policy.is_closed(), |rules: &[Rule]| rules.iter().map(ToString::to_string).collect());
        let allow_only = if offline { Vec::new() } else { texts(&policy.allow_only) };
        Self {
            offline,
            allow_only,
            allow_private: texts(&policy.allow_private),
            deny: texts(&policy.deny),
        }
    }

    fn changes(&self) -> Result<PolicyChanges> {
        let rule =
            |text: &String| text.parse().map_err(|error| Invalid.saying(format_args!("{error:#}")));
        let parse = |rules: &[String]| rules.iter().map(rule).collect::<Result<Vec<Rule>, _>>();
        let mut added = Policy {
            allow_only: parse(&self.allow_only)?,
            allow_private: parse(&self.allow_private)?,
            deny: parse(&self.deny)?,
        };
        added.check()?;
        if self.offline {
            ensure!(
                added.allow_only.is_empty() && added.allow_private.is_empty(),
                Invalid.saying("an offline sandbox can have no allowances")
            );
            added.extend(&Policy::closed());
        }
        Ok(PolicyChanges { reset: true, added })
    }
}

impl DiskMount {
    pub fn of(disk: &CodeDisk) -> Self {
        let format = if disk.format == Format::Ext4 { "ext4" } else { "erofs" };
        Self {
            disk: format!("{format}-{}", disk.id.hex()),
            path: disk.target.clone(),
            writable: disk.writable,
        }
    }

    fn change(&self) -> Result<DiskChange> {
        let (format, hex) = match self.disk.split_once('-') {
            Some(("ext4", hex)) => (Format::Ext4, hex),
            Some(("erofs", hex)) => (Format::Erofs, hex),
            _ => (Format::Erofs, ""),
        };
        let id = format!("sha256:{hex}")
            .parse()
            .map_err(|_| Invalid.saying(format_args!("{:?} is no id of a code disk", self.disk)))?;
        Ok(DiskChange::Put(CodeDisk {
            source: self.disk.clone(),
            id,
            format,
            target: self.path.clone(),
            writable: self.writable,
        }))
    }
}

fn update(
    labels: &BTreeMap<String, String>,
    env: &BTreeMap<String, String>,
    network: &Option<Network>,
    disks: &[DiskMount],
) -> Result<Update> {
    Ok(Update {
        labels: checked_labels(labels)?,
        env: env.clone(),
        policy: network.as_ref().map(Network::changes).transpose()?.unwrap_or_default(),
        disks: disks.iter().map(DiskMount::change).collect::<Result<_>>()?,
        ..Update::default()
    })
}

impl Change {
    pub fn update(&self) -> Result<Update> {
        let mut update = update(&self.labels, &self.env, &self.network, &self.code_disks)?;
        update.disks.splice(..0, self.detach.iter().cloned().map(DiskChange::Detach));
        Ok(Update { vcpus: self.cpus, memory: self.memory_mib.map(mib), ..update })
    }
}

impl NewSandbox {
    pub(crate) fn update(&self) -> Result<Update> {
        let mut update = update(&self.labels, &self.env, &self.network, &self.code_disks)?;
        update.labels.extend(self.failover_label()?);
        Ok(Update { vcpus: self.cpus, memory: self.memory_mib.map(mib), ..update })
    }

    pub(crate) fn mounts(&self) -> MountChanges {
        let volume = |it: &SandboxVolume| VolumeMount {
            name: it.name.clone(),
            target: it.path.clone(),
            writable: !it.read_only,
            seed: true,
        };
        let share = |it: &SandboxShare| Share {
            source: it.source.clone().into(),
            target: it.path.clone(),
            writable: !it.read_only,
        };
        MountChanges {
            volumes: self.volumes.iter().map(volume).collect(),
            shares: self.shares.iter().map(share).collect(),
            ..MountChanges::default()
        }
    }
}
