//! Snapshots, forks and rollbacks of a whole stack.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_engine::{CopyOptions, Group, HostPaths, Kin, Source};
use firesteel_net::port::{Ports, Publish};

use crate::Stack;
use crate::member::{Member, Role};

/// What a network or a volume of the project `old` is called in `new`.
fn renamed(name: &str, old: &str, new: &str) -> String {
    if old == new {
        name.into()
    } else {
        format!("{new}_{}", name.strip_prefix(&format!("{old}_")).unwrap_or(name))
    }
}

fn role_of(source: &Source) -> Result<Role> {
    Role::of(&source.spec).with_context(|| format!("the VM {} was in no stack", source.name))
}

fn volumes_of(source: &Source) -> impl Iterator<Item = &String> {
    source.spec.mounts.volumes.iter().flat_map(|volume| &volume.name)
}

/// A copy for `project` has all to itself, even what is external to its original. It has the ports of
/// the one of `earlier` that it takes the place of, or under the same name its own, and otherwise free ones.
fn options(
    project: &str,
    source: &Source,
    host_paths: Option<HostPaths>,
    earlier: &[Member],
) -> Result<CopyOptions> {
    let old = role_of(source)?;
    let (rename, is_same) = (
        |name: &String| (name.clone(), renamed(name, &old.project, project)),
        old.project == project,
    );
    let kin = Kin {
        networks: source.spec.network.networks.iter().map(rename).collect(),
        volumes: volumes_of(source).map(rename).collect(),
    };
    let mut role = Role { project: project.into(), ..old.clone() };
    if !is_same {
        (role.networks, role.volumes) =
            (kin.networks.values().cloned().collect(), kin.volumes.values().cloned().collect());
    }
    let name = Some(if is_same { source.name.clone() } else { role.vm_name() });
    let mut options =
        CopyOptions { labels: role.labels(&name)?, name, kin: Some(kin), ..CopyOptions::default() };
    options.mounts.host_paths = host_paths;
    let had = earlier
        .iter()
        .find(|it| it.role.is(&role))
        .map(|it| &it.vm.reach.ports)
        .or(is_same.then_some(&source.standing.ports));
    for port in had.iter().flat_map(|_| &source.spec.network.ports) {
        let own = had
            .into_iter()
            .flatten()
            .find(|it| (it.guest, it.protocol) == (port.guest, port.protocol));
        options.network.ports.push(match own {
            _ if is_same && port.host.is_some() => *port,
            Some(own) => {
                Publish { address: own.address, host: Some(Ports::one(own.host)), ..*port }
            }
            None => Publish { address: std::net::Ipv4Addr::LOCALHOST.into(), host: None, ..*port },
        });
    }
    Ok(options)
}

impl Stack<'_> {
    /// Those of `compose run` are left out.
    fn vm_names(&self) -> Result<Vec<String>> {
        let members = self.members(&[])?.into_iter().filter(|it| it.role.number > 0);
        let names = Vec::from_iter(members.map(|it| it.vm.name().to_owned()));
        ensure!(!names.is_empty(), "the stack {} has no VMs; `compose up` makes them", self.name);
        Ok(names)
    }

    pub fn snapshot(&self, name: &str) -> Result<()> {
        self.engine.create_group_snapshot(self.vm_names()?, name)
    }

    /// Starts a copy for each of `projects`: all of them, or none.
    pub fn fork(&self, projects: &[String], host_paths: Option<HostPaths>) -> Result<()> {
        self.copy(Group::Vms(self.vm_names()?), projects, host_paths, &[])
    }

    /// Makes this stack, which has no VMs, from a snapshot.
    pub fn restore(&self, snapshot: &str, host_paths: Option<HostPaths>) -> Result<()> {
        self.copy(
            Group::Snapshot(snapshot.into()),
            std::slice::from_ref(&self.name),
            host_paths,
            &[],
        )
    }

    fn copy(
        &self,
        group: Group,
        projects: &[String],
        host_paths: Option<HostPaths>,
        earlier: &[Member],
    ) -> Result<()> {
        projects.iter().try_for_each(|name| firesteel_compose::check_project_name(name))?;
        let (sources, all) =
            (self.engine.describe_group(&group)?, crate::members(self.engine.list()?));
        if let Some(Member { role, .. }) =
            all.iter().find(|it| projects.contains(&it.role.project) && it.role.number > 0)
        {
            bail!(
                "there is a stack {0} already; `compose -p {0} down -v` removes it",
                role.project
            );
        }
        self.engine.fork_group((group, &sources), projects, |project, source| {
            options(project, source, host_paths, earlier)
        })
    }

    /// Puts the stack and its volumes back to a snapshot. Gives the name of a new one, of what that replaced.
    pub fn rollback(&self, snapshot: &str) -> Result<String> {
        let (group, mut members) = (Group::Snapshot(snapshot.into()), self.members(&[])?);
        members.retain(|it| it.role.number > 0);
        let (sources, mut replaced) = (self.engine.describe_group(&group)?, BTreeSet::new());
        for source in &sources {
            let old = role_of(source)?.project;
            replaced.extend(volumes_of(source).map(|name| renamed(name, &old, &self.name)));
            let is_written = |path| {
                members
                    .iter()
                    .flat_map(|it| &it.vm.spec.mounts.shares)
                    .any(|it| it.writable && it.source == path)
            };
            if let Some(share) = source
                .spec
                .mounts
                .shares
                .iter()
                .find(|it| it.writable && !is_written(it.source.clone()))
            {
                bail!(
                    "the snapshot is of a stack that can write {}, which this one cannot",
                    share.source.display()
                );
            }
        }
        let mut volumes = self.engine.volumes()?;
        volumes.retain(|it| replaced.contains(&it.name));
        for volume in &volumes {
            let is_own = |name: &String| members.iter().any(|it| it.vm.name() == name);
            ensure!(
                !volume.vms.is_empty() && volume.vms.iter().all(is_own),
                "the volume {} would be replaced, and is not this stack's alone",
                volume.name
            );
        }
        let undo = format!("{:.40}-undo-{}", self.name, crate::random_hex::<3>());
        self.snapshot(&undo)?;
        let replace = || {
            members.iter().try_for_each(|it| self.engine.remove(it.vm.name(), true))?;
            volumes.iter().try_for_each(|it| self.engine.remove_volume(&it.name))?;
            self.copy(group, std::slice::from_ref(&self.name), Some(HostPaths::Share), &members)
        };
        replace().map_err(|error| {
            anyhow!("{error:#}; `compose restore {undo}` brings back what the stack was")
        })?;
        Ok(undo)
    }
}
