//! The labels that make a VM part of a stack.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use firesteel_compose::Need;
use firesteel_engine::{Record, VmSpec};
use serde::{Deserialize, Serialize};

use crate::Stack;

const PROJECT: &str = "firesteel.project";
const SERVICE: &str = "firesteel.service";
const ROLE: &str = "firesteel.role";
/// No service of a file has a colon in its name.
pub const VOLUME_SERVICE: &str = "volume:";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Role {
    /// A fork of one VM has its labels too, and by this is no member.
    pub(crate) name: String,
    pub project: String,
    pub service: String,
    /// From 1. A VM of `compose run` has 0.
    pub number: usize,
    pub files: Vec<PathBuf>,
    pub(crate) needs: BTreeMap<String, Need>,
    pub(crate) grace: Duration,
    /// Those that it uses, and that are the stack's own.
    pub(crate) networks: BTreeSet<String>,
    pub(crate) volumes: BTreeSet<String>,
    /// The mount points whose volumes have no name in the file.
    pub(crate) anonymous: BTreeSet<String>,
    /// Of all its settings.
    pub(crate) digest: String,
}

pub struct Member {
    pub vm: Record,
    pub role: Role,
}

impl Role {
    pub(crate) fn of(spec: &VmSpec) -> Option<Self> {
        serde_json::from_str(spec.labels.get(ROLE)?)
            .ok()
            .filter(|role: &Self| spec.name.as_ref() == Some(&role.name))
    }

    pub(crate) fn labels(&self, vm: &Option<String>) -> Result<BTreeMap<String, String>> {
        let role = Self { name: vm.clone().unwrap_or_default(), ..self.clone() };
        let labels = [
            (PROJECT, self.project.clone()),
            (SERVICE, self.service.clone()),
            (ROLE, serde_json::to_string(&role)?),
        ];
        Ok(labels.map(|(key, value)| (key.into(), value)).into())
    }

    /// Whether it only serves a volume to others.
    pub fn is_helper(&self) -> bool {
        self.service.starts_with(VOLUME_SERVICE)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        (&self.service, self.number) == (&other.service, other.number)
    }

    pub(crate) fn needs(&self, other: &Self) -> bool {
        other.number > 0 && self.needs.contains_key(&other.service)
    }

    pub(crate) fn vm_name(&self) -> String {
        match self.service.strip_prefix(VOLUME_SERVICE) {
            Some(volume) => format!("{}-volume-{volume}", self.project),
            None if self.number == 0 => {
                format!("{}-{}-run-{}", self.project, self.service, crate::random_hex::<3>())
            }
            None => format!("{}-{}-{}", self.project, self.service, self.number),
        }
    }
}

/// Those of `vms` that are in any stack, by project, service and number.
pub fn members(vms: Vec<Record>) -> Vec<Member> {
    let mut all = Vec::from_iter(
        vms.into_iter().filter_map(|vm| Some(Member { role: Role::of(&vm.spec)?, vm })),
    );
    all.sort_by_cached_key(|Member { role, .. }| {
        (role.project.clone(), role.service.clone(), role.number)
    });
    all
}

impl Stack<'_> {
    pub(crate) fn among(&self, vms: Vec<Record>) -> Vec<Member> {
        members(vms).into_iter().filter(|member| member.role.project == self.name).collect()
    }

    /// The VMs of these services, or without any all.
    pub fn members(&self, services: &[String]) -> Result<Vec<Member>> {
        let mut all = self.among(self.engine.list()?);
        for name in services {
            ensure!(
                all.iter().any(|it| it.role.service == *name),
                "the stack {} has no VM of a service {name}",
                self.name
            );
        }
        all.retain(|it| services.is_empty() || services.contains(&it.role.service));
        Ok(all)
    }

    pub fn member(&self, service: &String, number: usize) -> Result<Member> {
        let found = self
            .members(std::slice::from_ref(service))?
            .into_iter()
            .find(|it| it.role.number == number);
        found.with_context(|| format!("the service {service} has no VM {number}"))
    }
}
