//! Keeps what is mounted over the root filesystem as the host wants it.

use std::ffi::CString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, bail};
use firesteel_proto::copy::Owner;
use firesteel_proto::mounts::{Content, Format, Mount, Mounts, SHARES_TAG, Tmpfs};
use rustix::fs::{CWD, FileType, fstat};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags,
};

use crate::accounts::{Accounts, User};
use crate::boot::{self, DATA_ONLY};
use crate::rootfs::{self, Disk, path_of};
use crate::shelf::Shelf;
use crate::volume::Volume;
use crate::{devices, drives, ext4, remote};

/// How much of a shared file the guest reads ahead, in KiB: the most that one request holds.
const READ_AHEAD: &str = "1024";

#[derive(Default)]
pub struct Table {
    list: Vec<Mount>,
    shelf: Option<Shelf>,
    volumes: Vec<Volume>,
    has_shares: bool,
    has_drives: bool,
    /// Whether some disk must be written out even if the VM's own need not.
    pub outlive: bool,
    /// A writable view of a root that is read-only, in which mount points are made.
    writable_root: Option<OwnedFd>,
}

impl Table {
    /// Mounts all that a workload starts with. A read-only root still gets its `workdir`.
    pub fn furnish(&mut self, disk: &Disk, wanted: &Mounts, workdir: &str) -> Result<()> {
        if let Some(size) = wanted.shm_size {
            mount::mount_remount("/dev/shm", DATA_ONLY, CString::new(format!("size={}", size.0))?)
                .context("cannot set the size of /dev/shm")?;
        }
        for slot in &wanted.drives {
            drives::add(slot, &disk.dev(), &user(wanted)?).context("cannot add a drive")?;
            self.has_drives = true;
        }
        self.change(disk, wanted)?;
        if wanted.read_only_root {
            // Starting the process tells of a failure.
            let _ = fs::create_dir_all(workdir);
            self.writable_root = Some(view_of("/")?);
            mount::mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, c"")
                .context("cannot make the root filesystem read-only")?;
        }
        Ok(())
    }

    /// Each mount is changed whole or not at all.
    pub fn change(&mut self, disk: &Disk, wanted: &Mounts) -> Result<()> {
        self.outlive = wanted.outlive;
        let is_wanted = |old: &Mount| wanted.list.iter().any(|new| new.target == old.target);
        while let Some(at) = self.list.iter().rposition(|old| !is_wanted(old)) {
            let target = &self.list[at].target;
            match mount::unmount(target, UnmountFlags::empty()) {
                Err(Errno::BUSY) => bail!("{target} is busy: a process has a file or folder open"),
                // The workload has unmounted it.
                Ok(()) | Err(Errno::INVAL | Errno::NOENT) => drop(self.list.remove(at)),
                Err(errno) => bail!("cannot unmount {target}: {errno}"),
            }
        }
        for new in &wanted.list {
            if !self.list.contains(new) {
                let old = self.list.iter().position(|old| old.target == new.target);
                self.mount(disk, new, wanted, old.is_some())
                    .with_context(|| format!("cannot mount {}", new.target))?;
                match old {
                    Some(at) => self.list[at] = new.clone(),
                    None => self.list.push(new.clone()),
                }
            }
        }
        Ok(())
    }

    pub fn release(&mut self, bay: u8) -> Result<()> {
        self.shelf.as_mut().map_or(Ok(()), |shelf| shelf.release(bay))
    }

    pub fn volume(&self, slot: &str) -> Result<&Volume> {
        self.volumes.iter().find(|volume| volume.slot == slot).context("the volume is not mounted")
    }

    /// Leaves the volumes and drives so that the host can kill the VM. No write follows.
    pub fn seal(&self) -> Result<()> {
        if self.has_drives {
            rustix::fs::sync();
        }
        let frozen = Vec::from_iter(self.volumes.iter().map(|volume| ext4::freeze(&volume.top)));
        frozen.into_iter().collect::<io::Result<()>>().context("cannot write out a volume")
    }

    fn mount(&mut self, disk: &Disk, new: &Mount, wanted: &Mounts, replaces: bool) -> Result<()> {
        let target = &*new.target;
        let (path, writable) = match &new.content {
            Content::Tmpfs(settings) => return self.put(tmpfs(settings)?, target, replaces),
            Content::Disk { bay, format, changes } => {
                let tree = self.open_code(disk, wanted, *bay, *format, changes.as_deref())?;
                return self.put(tree, target, replaces);
            }
            Content::Share { writable, .. } if replaces => {
                // While a file is open for writing this fails, and the host refuses the writes.
                let _ = set_writable(target, *writable);
                return Ok(());
            }
            Content::Share { number, writable } => {
                (format!("{}/{number}", self.shares(disk, wanted)?), *writable)
            }
            Content::Remote(remote) => {
                let place = format!("{}/remote/{}", disk.outside(), self.list.len());
                remote::mount(remote, &place)?;
                (place + "/0", remote.writable)
            }
            Content::File(content, Owner { uid, gid, mode }) => {
                let path = format!("{}/file-{}", disk.outside(), self.list.len());
                fs::write(&path, content)?;
                chown(&path, Some(*uid), Some(*gid))?;
                fs::set_permissions(&path, fs::Permissions::from_mode((*mode).into()))?;
                (path, false)
            }
            Content::Volume { slot, writable, seed } => {
                let volume = self.volumes.push_mut(Volume::mount(slot, disk)?);
                (volume.data(disk, seed.then_some(target), || user(wanted))?, *writable)
            }
        };
        self.put(view_of(&path)?, target, replaces)?;
        if writable { Ok(()) } else { Ok(set_writable(target, false)?) }
    }

    /// The path of the root of virtio-fs.
    fn shares(&mut self, disk: &Disk, wanted: &Mounts) -> Result<String> {
        let place = disk.outside() + "/shares";
        if !self.has_shares {
            devices::bind(wanted.shares.as_deref().context("it has no file server")?)?;
            boot::mount(SHARES_TAG, &place, "virtiofs", MountFlags::NODEV, c"")?;
            let user = user(wanted)?;
            // The server takes this for the owner of the host user's files.
            chown(&place, Some(user.uid), Some(user.gid))?;
            let minor = rustix::fs::minor(fs::metadata(&place)?.dev());
            boot::write(&format!("/sys/class/bdi/0:{minor}/read_ahead_kb"), READ_AHEAD)?;
            self.has_shares = true;
        }
        Ok(place)
    }

    /// Gives a mount that is in no place yet.
    fn open_code(
        &mut self,
        disk: &Disk,
        wanted: &Mounts,
        bay: u8,
        format: Format,
        changes: Option<&str>,
    ) -> Result<OwnedFd> {
        let shelf = match &mut self.shelf {
            Some(shelf) => shelf,
            none => none.insert(Shelf::open(
                wanted.shelf.as_deref().context("it has no shelf")?,
                &disk.dev(),
            )?),
        };
        let kind = if format == Format::Erofs { "erofs" } else { "ext4" };
        let options = [("source", shelf.device(bay)?), ("ro", String::new())];
        let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NODEV;
        let tree = create(kind, options, attributes)
            .with_context(|| format!("Linux does not take the disk as {kind}"))?;
        changes.map_or(Ok(tree.try_clone()?), |name| overlay(disk, &tree, name))
    }

    fn put(&self, tree: OwnedFd, target: &str, replaces: bool) -> Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        if replaces {
            // No lookup ever finds the bare mount point, and open files keep the old tree.
            mount::move_mount(tree, "", CWD, target, flags | MoveMountFlags::MOVE_MOUNT_BENEATH)?;
            return Ok(mount::unmount(target, UnmountFlags::DETACH)?);
        }
        let is_folder = FileType::from_raw_mode(fstat(&tree)?.st_mode) == FileType::Directory;
        match (make_point(target, is_folder), &self.writable_root) {
            (Err(error), Some(root)) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
                make_point(&(path_of(root) + target), is_folder)?;
            }
            (made, _) => made?,
        }
        Ok(mount::move_mount(tree, "", CWD, target, flags)?)
    }
}

fn user(wanted: &Mounts) -> Result<User> {
    Accounts::read()?.resolve(&wanted.user)
}

/// Gives a mount of what is at `path`, which is in no place yet.
fn view_of(path: &str) -> rustix::io::Result<OwnedFd> {
    mount::open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
}

pub fn set_writable(target: &str, writable: bool) -> rustix::io::Result<()> {
    let mut flags = MountFlags::BIND | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, !writable);
    mount::mount_remount(target, flags, c"")
}

pub fn make_point(path: &str, is_folder: bool) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() == is_folder => Ok(()),
        Ok(_) => {
            Err(io::Error::other(if is_folder { "it is no folder" } else { "it is a folder" }))
        }
        Err(_) if is_folder => fs::create_dir_all(path),
        Err(_) => {
            Path::new(path).parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::File::create(path).map(drop)
        }
    }
}

/// An option with an empty value is a flag.
fn create<'a>(
    kind: &str,
    options: impl IntoIterator<Item = (&'a str, String)>,
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (name, value) in options {
        match &*value {
            "" => mount::fsconfig_set_flag(&context, name)?,
            value => mount::fsconfig_set_string(&context, name, value)?,
        }
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn tmpfs(
    &Tmpfs { size, mode, uid, gid, read_only, exec, suid, dev }: &Tmpfs,
) -> io::Result<OwnedFd> {
    let mut options =
        vec![("source", "tmpfs".into()), ("uid", uid.to_string()), ("gid", gid.to_string())];
    options.extend(size.map(|size| ("size", size.0.to_string())));
    options.extend(mode.map(|mode| ("mode", format!("{mode:o}"))));
    let mut attributes = MountAttrFlags::empty();
    attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, read_only);
    attributes.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, !exec);
    attributes.set(MountAttrFlags::MOUNT_ATTR_NOSUID, !suid);
    attributes.set(MountAttrFlags::MOUNT_ATTR_NODEV, !dev);
    create("tmpfs", options, attributes)
}

/// Makes `lower` writable, with its changes in a folder of the VM's own disk.
fn overlay(disk: &Disk, lower: &OwnedFd, name: &str) -> Result<OwnedFd> {
    // Overlayfs takes only mounts that have a place.
    let (place, folder) = (disk.outside() + "/lower", format!("{}/code/{name}", disk.path()));
    fs::create_dir_all(&place)?;
    rootfs::make_upper(&path_of(lower), &folder)?;
    mount::move_mount(lower, "", CWD, &place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    let options = [
        ("source", "overlay".into()),
        ("lowerdir", place.clone()),
        ("upperdir", format!("{folder}/upper")),
        ("workdir", format!("{folder}/work")),
        ("xino", "on".into()),
        // With this, Linux refuses a second overlay on the same changes.
        ("index", "on".into()),
    ];
    let tree = create("overlay", options, MountAttrFlags::MOUNT_ATTR_NODEV);
    mount::unmount(&place, UnmountFlags::DETACH)?;
    match tree {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            bail!("a process still has files open from when this disk was last there")
        }
        tree => Ok(tree?),
    }
}
