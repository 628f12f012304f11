//! Snapshots and copies of several VMs at once.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Engine;
use crate::calls::{Call, CopyOptions, Description, Group, MOST_COPIES};
use crate::mounts::{HostPaths, Share, copy_path};
use crate::record::Status;
use crate::snapshot::Source;

impl Engine {
    pub fn describe_group(&self, group: &Group) -> Result<Vec<Source>> {
        self.call(Call::DescribeGroup(group.clone()))
    }

    /// Saves the VMs as of one instant. They carry on.
    pub fn create_group_snapshot(&self, vms: Vec<String>, name: &str) -> Result<()> {
        self.call(Call::CreateGroupSnapshot { vms, name: name.into() })
    }

    pub fn remove_group_snapshot(&self, name: &str) -> Result<()> {
        self.call(Call::RemoveGroupSnapshot(name.into()))
    }

    /// Starts a copy of the group for each of `names`: all of them, or none. `options` is given such a
    /// name and one of the `members`. Those that had stopped are copied, and stay stopped.
    pub fn fork_group(
        &self,
        (group, members): (Group, &[Source]),
        names: &[String],
        options: impl Fn(&str, &Source) -> Result<CopyOptions>,
    ) -> Result<()> {
        anyhow::ensure!(
            names.len() * members.len() <= MOST_COPIES,
            "one fork makes at most {MOST_COPIES} VMs"
        );
        let describe =
            |it: &Source| Description { spec: it.spec.clone(), has_memory: true, running: None };
        let tools = members
            .iter()
            .map(|it| self.tools_to_start(&describe(it), false))
            .collect::<Result<_>>()?;
        let (mut copies, mut paths) = (Vec::new(), BTreeSet::new());
        for name in names {
            let mut copy =
                members.iter().map(|member| options(name, member)).collect::<Result<Vec<_>>>()?;
            // Members that share a path share its copy, and those that only read it too.
            let is_copied = copy.iter().any(|it| it.mounts.host_paths == Some(HostPaths::Copy));
            let written =
                BTreeSet::from_iter(members.iter().flat_map(|it| it.spec.mounts.writable_paths()));
            for (options, member) in copy.iter_mut().zip(members).filter(|_| is_copied) {
                options.mounts.host_paths = Some(HostPaths::Share);
                for share in &member.spec.mounts.shares {
                    let Some(top) = written.iter().find(|top| share.source.starts_with(top)) else {
                        continue;
                    };
                    let source = copy_path(top, name)
                        .join(share.source.strip_prefix(top)?)
                        .components()
                        .collect();
                    options.mounts.shares.push(Share { source, ..share.clone() });
                    paths.insert((top.to_path_buf(), copy_path(top, name)));
                }
            }
            copies.push(copy);
        }
        let mut running = Vec::new();
        if let (Group::Vms(vms), false) = (&group, paths.is_empty()) {
            let all = self.list()?.into_iter().filter(|vm| vm.status == Status::Running);
            running.extend(all.map(|vm| vm.name().to_owned()).filter(|name| vms.contains(name)));
        }
        self.with_copies(&running, paths, || {
            copies.iter().flatten().try_for_each(|options| self.grant_new(&options.mounts))?;
            self.call(Call::ForkGroup { group, copies, tools })
        })
    }
}
