//! Starting copies, and copying the user's folders and drives for them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Engine;
use crate::calls::{Call, CopyOptions, Description, Original};
use crate::mounts::{HostPaths, MountChanges, copy_path};
use crate::record::VmId;
use crate::state::random_hex;

impl Engine {
    /// Starts `count` copies of a VM or a snapshot: all of them, or none.
    pub fn fork(
        &self,
        original: Original,
        count: usize,
        mut options: CopyOptions,
    ) -> Result<Vec<VmId>> {
        let found: Description = self.call(Call::Describe(original.clone()))?;
        let (tools, new) = (self.tools_to_start(&found, options.cold)?, &options.mounts);
        self.grant_new(new)?;
        let mut paths = new.inherited(&found.spec.mounts);
        paths.retain(|_| new.host_paths == Some(HostPaths::Copy));
        if paths.is_empty() {
            return self.call(Call::Fork { original, count, options: options.into(), tools });
        }

        options.name.get_or_insert_with(|| format!("copy-{}", random_hex(6)));
        let names = options.names(count)?;
        let pairs = names
            .iter()
            .flatten()
            .flat_map(|name| paths.iter().map(|path| (path.clone(), copy_path(path, name))));
        let start = || self.call(Call::Fork { original, count, options: options.into(), tools });
        self.with_copies(found.running.as_slice(), pairs, start)
    }

    pub(super) fn grant_new(&self, new: &MountChanges) -> Result<()> {
        let shares = new.shares.iter().map(|share| (&share.source, share.writable));
        let drives = new.drives.iter().map(|drive| (&drive.source, drive.writable));
        shares.chain(drives).try_for_each(|(path, writable)| self.grant(path, writable))
    }

    /// Copies each path to its partner and calls `start`. The `running` VMs stand still meanwhile, so
    /// that the copies' files are those that their memory goes with.
    pub(super) fn with_copies<T>(
        &self,
        running: &[String],
        paths: impl IntoIterator<Item = (PathBuf, PathBuf)>,
        start: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let paths = Vec::from_iter(paths);
        let is_own = matches!(self.way, super::Way::Here(_)) && self.guard.is_none();
        ensure!(
            is_own || paths.is_empty(),
            "a server does not copy host paths; choose `share` or `ro`"
        );
        let mut made = Vec::new();
        let copy = |(path, copy): (PathBuf, PathBuf)| {
            let copied = copy_tree(&path, &copy, &mut made);
            copied
                .with_context(|| format!("cannot copy {} to {}", path.display(), copy.display()))?;
            self.grant(&copy, true)
        };
        let paused = running.iter().try_for_each(|vm| self.pause(vm));
        let started =
            paused.and_then(|()| paths.into_iter().try_for_each(copy)).and_then(|()| start());
        if started.is_err() {
            made.iter().for_each(|copy| {
                drop(std::fs::remove_dir_all(copy).or_else(|_| std::fs::remove_file(copy)))
            });
        }
        let resumed = Vec::from_iter(running.iter().map(|vm| self.resume(vm)));
        started.and_then(|result| resumed.into_iter().collect::<Result<()>>().map(|()| result))
    }
}

/// `cp` keeps holes, times and attributes, and shares blocks where the filesystem can.
fn copy_tree(from: &Path, to: &Path, made: &mut Vec<PathBuf>) -> Result<()> {
    let found = from.symlink_metadata()?;
    ensure!(found.is_dir() || found.is_file(), "it is neither a file nor a folder");
    // The name is ours only if this succeeds.
    if found.is_dir() {
        std::fs::create_dir(to)?
    } else {
        drop(std::fs::File::create_new(to)?)
    }
    made.push(to.into());
    let copied = Command::new("cp").args(["-aT", "--reflink=auto"]).args([from, to]).output();
    let copied = copied.context("cannot run cp")?;
    ensure!(
        copied.status.success(),
        "{}",
        crate::vmm::printable(String::from_utf8_lossy(&copied.stderr).trim())
    );
    Ok(())
}
