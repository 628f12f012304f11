//! What a caller may do.

use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use firesteel_engine::{Jailer, NetMode, VmSpec, spelling};
use firesteel_net::policy::Policy;
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::{Forbidden, Quota};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// Lists and inspects.
    Read,
    /// Makes sandboxes and snapshots, and uses them.
    Run,
    /// Changes images, volumes, templates, pools and stacks.
    Manage,
    /// Publishes ports on the server's own addresses.
    Ports,
    /// Reads the figures of the whole host.
    Metrics,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    pub scopes: Vec<Scope>,
    /// The most that its VMs, pulls and clones may reach.
    pub policy: Policy,
    pub folders: Vec<Folder>,
    /// Counted over its tenant, like `max_storage`.
    pub max_sandboxes: Option<usize>,
    pub max_storage: Option<ByteSize>,
    /// For each VM, like `max_memory`.
    pub max_cpus: Option<u8>,
    pub max_memory: Option<ByteSize>,
}

/// A folder of the host that may be shared with VMs, and all below it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Folder {
    pub path: PathBuf,
    pub writable: bool,
}

impl Scope {
    pub const ALL: [Self; 5] = [Self::Read, Self::Run, Self::Manage, Self::Ports, Self::Metrics];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl FromStr for Scope {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|it| it.name() == text)
            .context("a scope is read, run, manage, ports or metrics")
    }
}

impl FromStr for Folder {
    type Err = anyhow::Error;

    /// `PATH[:ro]`
    fn from_str(text: &str) -> Result<Self> {
        let path = text.strip_suffix(":ro").unwrap_or(text);
        let found =
            spelling::shareable(path.as_ref()).with_context(|| format!("cannot share {path}"))?;
        Ok(Self { path: found, writable: path == text })
    }
}

pub(crate) fn narrow(policy: &mut Policy, widest: &Policy) -> Result<()> {
    Ok(policy.confine(widest).map_err(|error| {
        Forbidden.saying(format_args!("this caller's policy is narrower: {error}"))
    })?)
}

impl Grant {
    pub fn require(&self, scope: Scope) -> Result<()> {
        let allows = |own: &Scope| {
            *own == scope || scope == Scope::Read && matches!(own, Scope::Run | Scope::Manage)
        };
        ensure!(
            self.scopes.iter().any(allows),
            Forbidden.saying(format_args!("the token lacks the scope `{}`", scope.name()))
        );
        Ok(())
    }

    /// The path is judged as it is written. One with a link in it is refused when it is opened.
    pub(crate) fn check_path(&self, path: &Path, writable: bool) -> Result<()> {
        let is_plain = path.components().all(|part| part != Component::ParentDir);
        let has = |it: &Folder| path.starts_with(&it.path) && (it.writable || !writable);
        let (path, verb) = (path.display(), if writable { "write" } else { "read" });
        ensure!(
            is_plain && self.folders.iter().any(has),
            Forbidden.saying(format_args!("{path} is in no folder that this caller may {verb}"))
        );
        Ok(())
    }

    pub(crate) fn confine(&self, spec: &mut VmSpec, widest: &Policy) -> Result<()> {
        let network = &mut spec.network;
        for (is_asked, what) in [
            (spec.kernel.is_some(), "a kernel of its own"),
            (spec.jailer != Jailer::On, "a VM without a jail"),
            (!matches!(network.mode, NetMode::Auto | NetMode::None), "a TAP device"),
            (!network.dns.is_empty(), "name servers of its own"),
            (network.vsock.is_some(), "a socket on the host"),
        ] {
            ensure!(
                !is_asked,
                Forbidden.saying(format_args!("no caller of a server can have {what}"))
            );
        }
        if !network.ports.is_empty() {
            self.require(Scope::Ports)
                .context("cannot publish a port, though a preview URL needs none")?;
        }
        if network.mode != NetMode::None {
            narrow(&mut network.policy, widest)?;
        }
        self.check_size(spec)
    }

    pub(crate) fn check_size(&self, spec: &VmSpec) -> Result<()> {
        if let Some(most) = self.max_cpus.filter(|&most| spec.vcpus > most) {
            bail!(Quota.saying(format_args!("the token allows a VM at most {most} vCPUs")));
        }
        if let Some(most) = self.max_memory.filter(|&most| spec.memory > most) {
            bail!(Quota.saying(format_args!("the token allows a VM at most {most} of memory")));
        }
        Ok(())
    }
}
