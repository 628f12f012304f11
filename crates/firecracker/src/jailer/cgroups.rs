//! The cgroups that the jailer's caller asks for, of either version.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;

#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    /// A value for a file of the machine's cgroup, such as `cpuset.cpus=0`
    #[arg(long, value_name = "FILE=VALUE", value_parser = setting)]
    cgroup: Vec<(String, String)>,
    /// The kind of hierarchy
    #[arg(long, default_value = "1", value_parser = ["1", "2"])]
    cgroup_version: String,
    /// The machine's cgroup is PATH/ID; the default is the name of the exec file
    #[arg(long, value_name = "PATH", value_parser = relative)]
    parent_cgroup: Option<PathBuf>,
}

fn setting(text: &str) -> Result<(String, String)> {
    let parts = text
        .split_once('=')
        .filter(|(file, value)| file.contains('.') && !file.contains('/') && !value.is_empty());
    parts
        .map(|(file, value)| (file.into(), value.into()))
        .context("it must be CONTROLLER.NAME=VALUE")
}

fn relative(text: &str) -> Result<PathBuf> {
    ensure!(
        Path::new(text).components().all(|it| matches!(it, Component::Normal(_))),
        "it must be relative, with no `.` or `..`"
    );
    Ok(text.into())
}

fn write(path: PathBuf, value: &str) -> Result<()> {
    Ok(fs::OpenOptions::new().write(true).open(path)?.write_all(value.as_bytes())?)
}

impl Flags {
    pub fn join(&self, usual_parent: &Path, id: &str) -> Result<()> {
        let (is_unified, mounts) =
            (self.cgroup_version == "2", fs::read_to_string("/proc/mounts")?);
        let hierarchy = |controller: &str| {
            let serves = |fields: &Vec<&str>| match fields[2..] {
                ["cgroup2", ..] => is_unified,
                ["cgroup", options, ..] => {
                    !is_unified && options.split(',').any(|it| it == controller)
                }
                _ => false,
            };
            let mount = mounts.lines().map(|line| Vec::from_iter(line.split(' '))).find(serves);
            mount.map(|fields| PathBuf::from(fields[1])).with_context(|| {
                format!(
                    "no hierarchy of --cgroup-version {} is mounted with {controller}",
                    self.cgroup_version
                )
            })
        };
        let (parent, mut groups) =
            (self.parent_cgroup.as_deref().unwrap_or(usual_parent), BTreeSet::new());
        if is_unified && self.cgroup.is_empty() {
            groups.extend(Some(hierarchy("any controller")?.join(parent)).filter(|it| it.exists()));
        }
        for (file, value) in &self.cgroup {
            let controller = file.split('.').next().unwrap_or(file);
            let mut group = hierarchy(controller)?;
            for name in &parent.join(id) {
                if is_unified && controller != "cgroup" {
                    write(group.join("cgroup.subtree_control"), &format!("+{controller}"))?;
                }
                group.push(name);
                fs::create_dir_all(&group)?;
                // In version 1, a new cpuset has neither CPUs nor memory, and takes no process.
                for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|_| !is_unified) {
                    if fs::read_to_string(group.join(file)).is_ok_and(|it| it.trim().is_empty()) {
                        write(group.join(file), &fs::read_to_string(group.with_file_name(file))?)?;
                    }
                }
            }
            write(group.join(file), value)?;
            groups.insert(group);
        }
        groups.into_iter().try_for_each(|group| write(group.join("cgroup.procs"), "0"))
    }
}
