//! Firecracker's jailer: a root, cgroups, limits and a user for the process that serves the API. The VMM
//! enters firesteel's own jail from there.

mod cgroups;

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use fs_err::os::unix::fs::{OpenOptionsExt, lchown};
use rustix::fs::{CWD, FileType, Mode, OFlags, makedev, mknodat};
use rustix::mount::{
    MountPropagationFlags, UnmountFlags, mount_bind_recursive, mount_change, unmount,
};
use rustix::process::{Resource, Rlimit, chdir, pivot_root, setrlimit, setsid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use rustix::time::ClockId;

use crate::serve::now;

const FOLDERS: [&str; 4] = ["/", "/dev", "/dev/net", "/run"];
/// From the kernel's `admin-guide/devices.txt`.
const DEVICES: [(&str, u32, u32); 3] =
    [("/dev/kvm", 10, 232), ("/dev/net/tun", 10, 200), ("/dev/urandom", 1, 9)];
const USERFAULTFD: &str = "/dev/userfaultfd";
const USUAL_DESCRIPTORS: u64 = 2048;

/// Stand in for Firecracker's jailer
#[derive(clap::Parser)]
#[command(name = "Jailer", version = "v1.17.0")]
pub struct Flags {
    /// The machine's name, and that of its folder
    #[arg(long, value_parser = crate::instance_id)]
    id: String,
    /// firesteel's binary, or a link to it
    #[arg(long, value_name = "PATH")]
    exec_file: PathBuf,
    /// The user to become
    #[arg(long)]
    uid: u32,
    /// The group to become
    #[arg(long)]
    gid: u32,
    /// The new root is PATH/NAME-OF-THE-EXEC-FILE/ID/root
    #[arg(long, value_name = "PATH", default_value = "/srv/jailer")]
    chroot_base_dir: PathBuf,
    /// A network namespace to join
    #[arg(long, value_name = "PATH")]
    netns: Option<PathBuf>,
    /// Go into the background, without standard streams
    #[arg(long)]
    daemonize: bool,
    /// Run in a new PID namespace
    #[arg(long)]
    new_pid_ns: bool,
    /// `fsize=BYTES` or `no-file=COUNT`
    #[arg(long, value_name = "NAME=VALUE", value_parser = limit)]
    resource_limit: Vec<(Resource, u64)>,
    #[command(flatten)]
    cgroups: cgroups::Flags,
    /// Flags for `firecracker`
    #[arg(last = true)]
    flags: Vec<OsString>,
}

fn limit(text: &str) -> Result<(Resource, u64)> {
    match text.split_once('=') {
        Some(("fsize", value)) => Ok((Resource::Fsize, value.parse()?)),
        Some(("no-file", value)) => Ok((Resource::Nofile, value.parse()?)),
        _ => anyhow::bail!("a limit is fsize=BYTES or no-file=COUNT"),
    }
}

/// Gives the child's id to the parent.
#[allow(unsafe_code, reason = "std cannot fork")]
fn fork() -> io::Result<Option<u32>> {
    // SAFETY: this process has one thread.
    let id = u32::try_from(unsafe { libc::fork() }).map_err(|_| io::Error::last_os_error())?;
    Ok(Some(id).filter(|&id| id > 0))
}

/// A file that nothing has been put in the way of. An earlier run's user could write the root.
fn create_anew(path: &Path, mode: u32) -> io::Result<fs::File> {
    let _ = fs::remove_file(path);
    fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(path)
}

pub fn run(flags: Flags) -> Result<()> {
    let started = now(ClockId::Monotonic);
    ensure!(
        rustix::process::geteuid().is_root(),
        "the jailer must be run by root; `firecracker` alone jails its VMM too"
    );
    firesteel_jail::close_the_rest()?;
    let name = flags.exec_file.file_name().context("--exec-file names no file")?;
    let mut source = fs::File::open(&flags.exec_file)?;
    let root = fs::canonicalize(&flags.chroot_base_dir)?.join(name).join(&flags.id).join("root");
    fs::create_dir_all(&root)?;
    let mut copy = create_anew(&root.join(name), 0o700)?;
    io::copy(source.file_mut(), copy.file_mut()).context("cannot copy the --exec-file")?;
    std::os::unix::fs::fchown(copy.into_file(), Some(flags.uid), Some(flags.gid))?;
    if let Some(path) = &flags.netns {
        let joined = move_into_link_name_space(
            fs::File::open(path)?.as_fd(),
            Some(LinkNameSpaceType::Network),
        );
        joined.with_context(|| format!("cannot join the network namespace {}", path.display()))?;
    }
    // Once lowered, a limit may not be raised again.
    let usual = (!flags.resource_limit.iter().any(|it| it.0 == Resource::Nofile))
        .then_some((Resource::Nofile, USUAL_DESCRIPTORS));
    for &(resource, most) in flags.resource_limit.iter().chain(&usual) {
        setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })
            .with_context(|| format!("cannot set the limit {resource:?}"))?;
    }
    flags.cgroups.join(name.as_ref(), &flags.id)?;

    let (proc, null) = (
        rustix::fs::open("/proc", OFlags::PATH, Mode::empty())?,
        File::options().read(true).write(true).open("/dev/null")?,
    );
    enter(&root, flags.uid, flags.gid)
        .with_context(|| format!("cannot make {} the root", root.display()))?;
    let program = Path::new("/").join(name);
    let mut pid_file = create_anew(&program.with_added_extension("pid"), 0o644)?;
    let spent = now(ClockId::ProcessCPUTime);
    if flags.daemonize && fork()?.is_some() {
        return Ok(());
    }
    if flags.daemonize {
        setsid()?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
    }
    if !flags.new_pid_ns {
        write!(pid_file, "{}", process::id())?;
    } else if !firesteel_jail::unshare(UnshareFlags::NEWPID) {
        anyhow::bail!("cannot make a PID namespace");
    } else if let Some(child) = fork()? {
        return Ok(write!(pid_file, "{child}")?);
    }
    let mut command = Command::new(&program);
    // The name decides what the binary does.
    command.arg0(if name.as_encoded_bytes().starts_with(b"firecracker") {
        &program
    } else {
        Path::new("/firecracker")
    });
    command.args(["--id", &flags.id, "--proc-descriptor", &proc.as_raw_fd().to_string()]);
    for (flag, time) in [
        ("--start-time-us", started),
        ("--start-time-cpu-us", now(ClockId::ProcessCPUTime)),
        ("--parent-cpu-time-us", spent),
    ] {
        command.args([flag, &time.as_micros().to_string()]);
    }
    Err(command.args(&flags.flags).env_clear().uid(flags.uid).gid(flags.gid).exec())
        .context("cannot run the --exec-file")
}

/// Makes `root` the only filesystem of a new mount namespace, and furnishes it.
fn enter(root: &Path, uid: u32, gid: u32) -> Result<()> {
    let faults = std::fs::metadata(USERFAULTFD).ok().map(|it| (USERFAULTFD, it.rdev()));
    ensure!(firesteel_jail::unshare(UnshareFlags::NEWNS), "cannot make a mount namespace");
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount_bind_recursive(root, root)?;
    chdir(root)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    for folder in FOLDERS {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        lchown(folder, Some(uid), Some(gid))?;
    }
    for (path, number) in
        DEVICES.map(|(path, major, minor)| (path, makedev(major, minor))).into_iter().chain(faults)
    {
        let _ = fs::remove_file(path);
        mknodat(CWD, path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number)
            .with_context(|| format!("cannot make {path}"))?;
        lchown(path, Some(uid), Some(gid))?;
    }
    Ok(())
}
