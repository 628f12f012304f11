//! What becomes of a VM's volumes and host paths in a copy of it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Drive, MountSpec, Share, VolumeMount};

/// What a copy gets of the host paths that its original can write.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostPaths {
    Share,
    ReadOnly,
    /// A copy of each, at its [`copy_path`].
    Copy,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MountChanges {
    pub host_paths: Option<HostPaths>,
    /// Each is added, or takes the place of the original's at its mount point.
    pub volumes: Vec<VolumeMount>,
    pub shares: Vec<Share>,
    /// None, or one in place of each of the original's.
    pub drives: Vec<Drive>,
}

/// Beside the original, and named after the VM too.
pub fn copy_path(path: &Path, vm: &str) -> PathBuf {
    path.with_added_extension(vm)
}

impl MountChanges {
    /// The host paths that `original` can write, and that this does not replace.
    pub(crate) fn inherited(&self, original: &MountSpec) -> Vec<PathBuf> {
        let mut kept = original.clone();
        kept.shares.retain(|old| self.shares.iter().all(|new| new.target != old.target));
        kept.drives.retain(|_| self.drives.is_empty());
        let mut paths = Vec::from_iter(
            kept.writable_paths().filter(|path| path.is_absolute()).map(PathBuf::from),
        );
        paths.sort();
        paths.dedup();
        paths
    }
}

impl MountSpec {
    /// The mounts of the copy called `name`, which carries on from saved memory if `is_warm`.
    pub(crate) fn for_copy(
        mut self,
        changes: MountChanges,
        name: Option<&str>,
        is_warm: bool,
    ) -> Result<Self> {
        self.volumes.iter_mut().for_each(|volume| volume.name = None);
        let shares = self.shares.iter_mut().map(|share| (&mut share.source, &mut share.writable));
        let drives = self.drives.iter_mut().map(|drive| (&mut drive.source, &mut drive.writable));
        for (source, writable) in shares.chain(drives).filter(|(_, writable)| **writable) {
            match changes.host_paths {
                Some(HostPaths::ReadOnly) => *writable = false,
                Some(HostPaths::Copy) => {
                    *source = copy_path(source, name.context("the copy has no name")?)
                }
                Some(HostPaths::Share) | None => {}
            }
        }
        for new in changes.volumes {
            let Ok(index) = self.volume_at(&new.target) else {
                self.volumes.push(new);
                continue;
            };
            ensure!(
                !is_warm,
                "the saved processes are using a volume at {}; `--cold` starts them anew",
                new.target
            );
            self.volumes[index] = new;
        }
        for new in changes.shares {
            match self.shares.iter_mut().find(|old| old.target == new.target) {
                Some(old) => *old = new,
                None => self.shares.push(new),
            }
        }
        if !changes.drives.is_empty() {
            let count = self.drives.len();
            ensure!(
                changes.drives.len() == count,
                "the original has {count} drives; give one in place of each, or none"
            );
            self.drives = changes.drives;
        }
        let shared = matches!(changes.host_paths, Some(HostPaths::Share | HostPaths::ReadOnly));
        self.drives.iter_mut().for_each(|drive| drive.shared = shared);
        Ok(self)
    }

    /// Drops all that names something of a host.
    pub(crate) fn forget_host(&mut self) {
        self.disks.iter_mut().for_each(|disk| disk.source.clear());
        self.volumes.iter_mut().for_each(|volume| volume.name = None);
        self.shares.iter_mut().for_each(|share| share.source.clear());
        self.drives.iter_mut().for_each(|drive| drive.source.clear());
        self.remotes.iter_mut().for_each(|(_, remote)| remote.key.clear());
    }
}
