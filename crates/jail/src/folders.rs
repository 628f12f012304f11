//! A jail that has some of the user's folders in it, and keeps the user's identity.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use landlock::{ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{fchdir, getegid, geteuid};
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::enter::{self, NO_WALLS, unshare};
use crate::filter::Filter;
use crate::prisoner::namespaces_are_restricted;

/// Like [`crate::enter`], for a process that [`crate::Prisoner::spawn_as_user`] has started. It opens
/// each path, which must have no link in it, and can then reach nothing else. Those marked `true` can
/// be changed. The working folder becomes `/proc/self/fd`, since Linux has calls that take no
/// descriptor. Root keeps what it takes to give files their owners.
pub fn enter_with(paths: &[(&Path, bool)], filter: Filter) -> Result<Vec<OwnedFd>> {
    let (uid, gid) = (geteuid(), getegid());
    if !uid.is_root() && !namespaces_are_restricted() && unshare(UnshareFlags::NEWUSER) {
        let map = |id: u32| format!("{id} {id} 1");
        let (uids, gids) = (map(uid.as_raw()), map(gid.as_raw()));
        for (file, text) in [("setgroups", "deny"), ("uid_map", &uids), ("gid_map", &gids)] {
            fs::write(format!("/proc/self/{file}"), text).context("cannot map the user")?;
        }
    }
    let mounts = unshare(UnshareFlags::NEWNS);
    let open = |path: &Path, resolve| {
        let fd = openat2(CWD, path, OFlags::PATH, Mode::empty(), resolve)?;
        // From the top of a mount that is in no place, `..` leads nowhere.
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE;
        if mounts { open_tree(fd, "", flags | OpenTreeFlags::AT_EMPTY_PATH) } else { Ok(fd) }
    };
    let open_folder = |(path, _): &(&Path, bool)| {
        open(path, ResolveFlags::NO_SYMLINKS)
            .with_context(|| format!("cannot share {}", path.display()))
    };
    let folders = paths.iter().map(open_folder).collect::<Result<Vec<_>>>()?;
    let descriptors = open("/proc/self/fd".as_ref(), ResolveFlags::empty())?;
    let empty_root = mounts && enter::leave_the_filesystem().is_ok();
    fchdir(&descriptors)?;
    // Its mount would go with it.
    std::mem::forget(descriptors);

    let owning = CapabilitySet::CHOWN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    enter::renounce(if uid.is_root() { owning } else { CapabilitySet::empty() })?;
    // Before Linux 5.19, Landlock lets no file move to another folder.
    let exactly = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    if !empty_root || exactly.handle_access(AccessFs::Refer).is_ok() {
        let never =
            AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
        let rules = folders.iter().zip(paths).map(|(folder, (_, writable))| {
            let rights = if *writable { AccessFs::from_all } else { AccessFs::from_read };
            PathBeneath::new(folder, rights(ABI::V6) & !never)
        });
        ensure!(enter::deny_all_but(rules)? || empty_root, NO_WALLS);
    }
    enter::install(filter).map(|()| folders)
}
