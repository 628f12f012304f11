//! What VMs and snapshots are, and what they take of the host.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use firesteel_proto::ByteSize;
use firesteel_proto::vmm::{GuestMemory, Traffic};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::Service;
use super::networks::ask_about_network;
use super::update::guest_memory;
use crate::folder::Folder;
use crate::record::Record;
use crate::roles;
use crate::snapshot::{Manifest, Snapshot};
use crate::state::Area;
use crate::vm::Vm;

#[derive(Debug, Serialize, Deserialize)]
pub struct Details {
    pub record: Record,
    pub files: Room,
    /// While it is running or paused.
    pub usage: Option<Usage>,
    /// While it is running. The guest can say what it likes.
    pub guest_memory: Option<GuestMemory>,
    /// While it is running or paused.
    pub traffic: Option<Traffic>,
}

/// What a live VM takes of the host, as the host counts it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub keeper_pid: i32,
    pub vmm_pid: i32,
    pub cpu_time: Duration,
    /// RAM that no other VM shares.
    pub private_memory: ByteSize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotDetails {
    pub name: String,
    pub manifest: Manifest,
    pub files: Room,
}

/// Room on the host's disk.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Room {
    pub size: ByteSize,
    /// The part that nothing else shares, and so what removal would free.
    pub unique: ByteSize,
}

/// How many there are of each kind, and the room that they take together.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DiskUsage {
    pub vms: (usize, Room),
    pub snapshots: (usize, Room),
    pub volumes: (usize, Room),
    pub cache: (usize, Room),
}

/// What is free where the VMs run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Headroom {
    pub memory: ByteSize,
    pub disk: ByteSize,
}

/// Counts each file once, however many of `folders` have it. Those that vanish count as empty.
pub(super) fn room<F: std::borrow::Borrow<Folder>>(folders: impl IntoIterator<Item = F>) -> Room {
    let mut files = HashMap::new();
    for folder in folders {
        let folder = folder.borrow();
        for file in folder.names().into_iter().flatten().flat_map(|name| folder.stat(&name)) {
            let (_, elsewhere) =
                files.entry(file.st_ino).or_insert((file.st_blocks as u64 * 512, file.st_nlink));
            *elsewhere = elsewhere.saturating_sub(1);
        }
    }
    let unique =
        files.values().filter(|(_, elsewhere)| *elsewhere == 0).map(|(size, _)| size).sum();
    Room { size: ByteSize(files.values().map(|(size, _)| size).sum()), unique: ByteSize(unique) }
}

/// `None` if the processes have ended meanwhile.
fn usage(keeper: Pid) -> Option<Usage> {
    let keeper_pid = keeper.as_raw_pid();
    let read = |pid: i32, file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let children = read(keeper_pid, &format!("task/{keeper_pid}/children"))?;
    // The others are switches and file servers.
    let is_vmm = |&pid: &i32| read(pid, "cmdline").is_some_and(|line| line.contains(roles::VMM));
    let vmm_pid = children.split_whitespace().flat_map(str::parse).find(is_vmm)?;
    let (mut ticks, mut kibibytes) = (0, 0);
    for pid in [keeper_pid, vmm_pid] {
        // proc_pid_stat(5): utime and stime are the 12th and 13th fields after the name.
        let stat = read(pid, "stat")?;
        ticks += stat
            .rsplit_once(") ")?
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .flat_map(str::parse::<u64>)
            .sum::<u64>();
        let status = read(pid, "status")?;
        kibibytes +=
            status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse::<u64>().ok()?;
    }
    let cpu_time = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    Some(Usage { keeper_pid, vmm_pid, cpu_time, private_memory: ByteSize(kibibytes << 10) })
}

impl Service {
    pub(super) fn list(&self) -> Result<Vec<Record>> {
        self.state.sweep()?;
        crate::migration::target::sweep(&self.state)?;
        firesteel_jail::sweep();
        Vm::all(&self.state)
    }

    pub(super) fn headroom(&self) -> Result<Headroom> {
        let info = fs_err::read_to_string("/proc/meminfo")?;
        let free =
            info.split_once("MemAvailable:").and_then(|(_, rest)| rest.split_whitespace().next());
        let disk = rustix::fs::fstatvfs(self.state.open_area(Area::Vms)?.as_file())?;
        Ok(Headroom {
            memory: ByteSize(free.unwrap_or_default().parse::<u64>()? << 10),
            disk: ByteSize(disk.f_bavail * disk.f_frsize),
        })
    }

    pub(super) fn inspect(&self, name: &str) -> Result<Details> {
        let mut vm = Vm::find(&self.state, name)?;
        Ok(Details {
            traffic: ask_about_network(&mut vm),
            files: room([&vm.folder]),
            usage: vm.keeper()?.and_then(usage),
            guest_memory: guest_memory(&vm),
            record: vm.record,
        })
    }

    pub(super) fn snapshots(&self) -> Result<Vec<SnapshotDetails>> {
        let mut all = Vec::new();
        for name in self.state.names(Area::Snapshots)? {
            if let Some(Snapshot { folder, manifest }) = Snapshot::lookup(&self.state, &name)? {
                all.push(SnapshotDetails { name, manifest, files: room([folder]) });
            }
        }
        all.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.manifest.created));
        Ok(all)
    }

    pub(super) fn disk_usage(&self) -> Result<DiskUsage> {
        self.list()?;
        let measure = |area| {
            let mut names = self.state.names(area)?;
            names.retain(|name| !name.starts_with('.'));
            anyhow::Ok((
                names.len(),
                room(names.iter().flat_map(|name| self.state.open(area, name)).flatten()),
            ))
        };
        Ok(DiskUsage {
            vms: measure(Area::Vms)?,
            snapshots: measure(Area::Snapshots)?,
            volumes: measure(Area::Volumes)?,
            cache: measure(Area::Cache)?,
        })
    }
}
