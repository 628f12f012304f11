//! Builds the workload's root filesystem, and moves PID 1 into it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::PathBuf;

use anyhow::{Context, Result};
use firesteel_proto::agent::Root;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, mount_bind, mount_move};
use rustix::process::{chdir, chroot, fchdir};

use crate::boot::{DATA_ONLY, mount};
use crate::{devices, ext4, identity};

/// Character devices, with their numbers from the kernel's `devices.txt`.
const NODES: [(&str, u32, u32); 8] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
    ("fuse", 10, 229),
    ("net/tun", 10, 200),
];

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The writable ext4 disk under the overlay, the image below it, and the root that the VM booted with.
pub struct Disk(File, File, File);

/// A path to an open folder, which may be outside the root.
pub fn path_of(folder: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", folder.as_raw_fd())
}

impl Disk {
    /// Paths to the overlay's upper and lower folders, which are outside the root.
    pub fn layers(&self) -> [PathBuf; 2] {
        [(&self.0, "upper"), (&self.1, ".")]
            .map(|(mount, name)| PathBuf::from(path_of(mount)).join(name))
    }

    pub fn path(&self) -> String {
        path_of(&self.0)
    }

    pub fn outside(&self) -> String {
        path_of(&self.2)
    }

    pub fn dev(&self) -> String {
        self.outside() + "/dev"
    }

    pub fn image(&self) -> &File {
        &self.1
    }

    /// No write follows.
    pub fn seal(&self) -> Result<()> {
        ext4::freeze(&self.0).context("cannot write out the VM's disk")
    }
}

/// Mounts the image under the writable disk and makes that the root, furnished as a container's.
pub fn enter(root: &Root) -> Result<Disk> {
    root.slots.iter().try_for_each(|slot| devices::bind(slot))?;
    devices::wait_for_disk("/dev/vda")?;
    // Either of these chores would wake up later, in every VM that is restored from here.
    let no_chores = c"noinit_itable,no_prefetch_block_bitmaps";
    mount("/dev/vda", "/disk", "ext4", MountFlags::NOATIME, no_chores)?;
    devices::wait_for_disk("/dev/pmem0")?;
    mount("/dev/pmem0", "/image", "erofs", MountFlags::RDONLY, c"dax=always")?;
    make_upper("/image", "/disk").context("cannot prepare the writable disk")?;
    // `xino` gives every file the same device number, as on one filesystem.
    let layers = c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,xino=on";
    mount("overlay", "/new", "overlay", MountFlags::NOATIME, layers)?;
    mount("tmpfs", "/etc", "tmpfs", DATA_ONLY, c"mode=755")?;
    let (disk, image, outside) = (File::open("/disk")?, File::open("/image")?, File::open("/")?);

    switch_root("/new").context("cannot enter the root filesystem")?;
    for name in ["proc", "sys"] {
        let target = format!("/{name}");
        make_folder(&target)
            .and_then(|()| Ok(mount_move(name, &target)?))
            .with_context(|| format!("cannot mount {target}"))?;
    }
    make_dev().context("cannot set up /dev")?;
    make_etc().context("cannot set up /etc")?;
    chdir("/")?;
    // What stayed dirty would be written again by every VM that is restored from here.
    rustix::fs::syncfs(&disk).context("cannot write to the VM's disk")?;
    Ok(Disk(disk, image, outside))
}

/// Prepares `folder` for the changes to `lower`. An overlay's root has the upper one's owner and mode.
pub fn make_upper(lower: &str, folder: &str) -> io::Result<()> {
    let [upper, work] = ["upper", "work"].map(|name| format!("{folder}/{name}"));
    if !fs::exists(&work)? {
        let lower = fs::metadata(lower)?;
        fs::create_dir_all(&upper)?;
        chown(&upper, Some(lower.uid()), Some(lower.gid()))?;
        fs::set_permissions(&upper, lower.permissions())?;
        fs::create_dir(work)?;
    }
    Ok(())
}

/// Makes `new` the root. The working folder stays in the old one, so relative paths still reach it,
/// while the image's absolute symlinks now resolve within the image.
pub fn switch_root(new: &str) -> io::Result<()> {
    let old = File::open("/")?;
    chdir(new)?;
    // The kernel refuses user namespaces to a process whose root is not the top mount on `/`.
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(fchdir(old)?)
}

/// Removes what the image has at `path`, unless it is of the `wanted` kind. Says if it is.
fn keep_if(path: &str, wanted: fn(&fs::Metadata) -> bool) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(found) if wanted(&found) => return Ok(true),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path)?,
        Ok(_) => fs::remove_file(path)?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    Ok(false)
}

fn make_folder(path: &str) -> io::Result<()> {
    if keep_if(path, fs::Metadata::is_dir)? { Ok(()) } else { fs::create_dir(path) }
}

fn make_dev() -> Result<()> {
    make_folder("/dev")?;
    mount("tmpfs", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755,size=65536k")?;
    fs::create_dir("/dev/net")?;
    for (name, major, minor) in NODES {
        let path = format!("/dev/{name}");
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    }
    furnish_dev(DATA_ONLY)
}

/// Adds to /dev all that is no device node.
pub fn furnish_dev(shm: MountFlags) -> Result<()> {
    for (name, target) in LINKS {
        symlink(target, format!("/dev/{name}"))?;
    }
    let terminals = c"newinstance,ptmxmode=0666,mode=0620,gid=5";
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals)?;
    mount("shm", "/dev/shm", "tmpfs", shm, c"mode=1777")?;
    mount("mqueue", "/dev/mqueue", "mqueue", DATA_ONLY, c"")
}

/// Covers the files that differ from VM to VM with files in RAM, so that a start writes to no disk.
fn make_etc() -> Result<()> {
    // A symlink to a folder will do here.
    if !fs::metadata("/etc").is_ok_and(|found| found.is_dir()) {
        make_folder("/etc")?;
    }
    for target in identity::FILES {
        let source = &target[1..];
        let cover = || -> io::Result<()> {
            File::create(source)?;
            if !keep_if(target, fs::Metadata::is_file)? {
                File::create(target)?;
            }
            Ok(mount_bind(source, target)?)
        };
        cover().with_context(|| format!("cannot mount {target}"))?;
    }
    if !keep_if("/etc/mtab", fs::Metadata::is_symlink)? {
        symlink("/proc/mounts", "/etc/mtab")?;
    }
    Ok(())
}
