//! The flags that `restore` and `fork` share.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use firesteel_engine::{
    CopyOptions, DiskChange, HostPaths, MountChanges, MountSpec, Original, Update,
};
use firesteel_proto::ByteSize;

use crate::jailer_flag::JailerFlag;
use crate::labels::Labels;
use crate::mount_flags::{DISK_FORM, DiskFlag};
use crate::network_flags::{OwnFlags, PolicyFlags};
use crate::rate_flags::RateFlags;
use crate::storage_flags::StorageFlags;

#[derive(clap::Args)]
pub struct CopyFlags {
    /// A name for the new VM [default: its id]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// The number of vCPUs, up to the original's --max-cpus [default: as saved]
    #[arg(long, value_name = "COUNT")]
    cpus: Option<u8>,
    /// RAM, up to 64g over what the original booted with [default: as saved]
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Remove the new VM and its disk when it stops
    #[arg(long)]
    rm: bool,
    /// Boot from the saved disk and start the command anew, leaving the saved memory unused
    #[arg(long)]
    cold: bool,
    /// Mount a code disk before any process runs, in place of one that the original has there
    #[arg(long, value_name = DISK_FORM)]
    code_disk: Vec<DiskFlag>,
    #[command(flatten)]
    storage: StorageFlags,
    #[command(flatten)]
    host_paths: HostPathsFlag,
    #[command(flatten)]
    network: OwnFlags,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    rates: RateFlags,
    #[command(flatten)]
    jailer: JailerFlag,
}

#[derive(clap::Args)]
pub struct HostPathsFlag {
    /// What it gets of the shared folders and drives that the original can write
    #[arg(long, value_name = "CHOICE")]
    host_paths: Option<Choice>,
}

impl HostPathsFlag {
    pub fn get(&self) -> Option<HostPaths> {
        self.host_paths.map(|choice| match choice {
            Choice::Share => HostPaths::Share,
            Choice::Ro => HostPaths::ReadOnly,
            Choice::Copy => HostPaths::Copy,
        })
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Choice {
    /// The same ones
    Share,
    /// The same ones, read-only
    Ro,
    /// Copies, made beside them as PATH.NAME, which stay until you remove them
    Copy,
}

impl CopyFlags {
    pub fn start(self, original: Original, count: usize) -> Result<ExitCode> {
        let disks = self.code_disk.iter().map(|flag| flag.store().map(DiskChange::Put));
        let MountSpec { volumes, shares, drives, tmpfs, .. } = self.storage.spec()?;
        ensure!(tmpfs.is_empty(), "a copy cannot gain a tmpfs");
        let host_paths = self.host_paths.get();
        let options = CopyOptions {
            mounts: MountChanges { host_paths, volumes, shares, drives },
            labels: self.labels.map(),
            kin: None,
            name: self.name,
            remove: self.rm,
            cold: self.cold,
            jailer: self.jailer.get(),
            network: self.network.changes()?,
            update: Update {
                policy: self.policy.changes(),
                vcpus: self.cpus,
                memory: self.memory,
                disks: disks.collect::<Result<_>>()?,
                rates: self.rates.changes(),
                ..Update::default()
            },
        };
        let ids = crate::engine()?.fork(original, count, options)?;
        io::stdout()
            .write_all(String::from_iter(ids.iter().map(|id| format!("{id}\n"))).as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}
