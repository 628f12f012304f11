//! PID 1 of the emulated host: it starts processes and relays their streams over virtio-serial.

use std::convert::Infallible;
use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use firesteel_proto::emulated::{DOOR, EXPOSED, IMAGES, ROOT, Report, SCRATCH, STATE, Spawn};
use firesteel_proto::mux::{Mux, Side};
use rustix::event::{Timespec, epoll};
use rustix::mount::{MountFlags, UnmountFlags, mount_move, unmount};
use rustix::process::Pid;
use rustix::system::{RebootCommand, reboot};
use rustix::time::{ClockId, clock_settime};

use crate::boot::{self, DATA_ONLY, mount};
use crate::children::{self, Children};
use crate::{devices, rootfs};

const PORT: &str = "/dev/vport0p1";
const DISK: &str = "/disk";

/// Shared files never change, so their pages and names are cached for good. 9p caches neither
/// listings nor missing names, so new files are seen at once.
const SHARE: &CStr = c"trans=virtio,version=9p2000.L,access=any,cache=loose,msize=512000";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Home,
    Once,
}

pub fn serve(mode: Mode) -> Result<Infallible> {
    let children = Children::watch().context("cannot watch for ended processes")?;
    let disk = set_up(mode)?;
    let Err(end) =
        open_port().and_then(|port| relay(Mux::new(port, Side::Inner)?, &children, mode));
    if end.downcast_ref().map(io::Error::kind) != Some(ErrorKind::UnexpectedEof) {
        eprintln!("firesteel-guest: {end:#}");
    }
    children::kill_all();
    children::wait_for_all();
    rustix::fs::sync();
    unmount(disk, UnmountFlags::empty()).context("cannot unmount the disk")?;
    // QEMU exits in place of restarting.
    reboot(RebootCommand::Restart)?;
    bail!("the machine did not stop")
}

/// Gives the path of the disk.
fn set_up(mode: Mode) -> Result<&'static str> {
    // A VM's RAM is mapped whole and touched in part.
    boot::write("/proc/sys/vm/overcommit_memory", "1")?;
    let everyone = Permissions::from_mode(0o666);
    fs::set_permissions("/dev/kvm", everyone).context("QEMU's CPU offers no AMD-V")?;
    // As on any distribution.
    fs::set_permissions("/dev/net/tun", Permissions::from_mode(0o666))?;
    // A jail cannot pivot out of the initramfs, so even a machine with no image needs a new root.
    match mode {
        Mode::Home => {
            fs::set_permissions("/dev/userfaultfd", Permissions::from_mode(0o666))?;
            mount("tmpfs", ROOT, "tmpfs", MountFlags::empty(), c"mode=755")?
        }
        Mode::Once => share(ROOT)?,
    }
    for path in ["/dev", "/proc", "/sys"] {
        let target = format!("{ROOT}{path}");
        fs::create_dir_all(&target)?;
        mount_move(path, &target).with_context(|| format!("cannot move {path}"))?;
    }
    rootfs::switch_root(ROOT).and_then(|()| std::env::set_current_dir("/"))?;
    fs::remove_file("/dev/ptmx")?;
    rootfs::furnish_dev(MountFlags::NOSUID)?;
    let disk = match mode {
        Mode::Home => {
            mount("tmpfs", "/tmp", "tmpfs", DATA_ONLY, c"")?;
            [IMAGES, EXPOSED].into_iter().try_for_each(share)?;
            DISK
        }
        Mode::Once => mount("tmpfs", "/run", "tmpfs", MountFlags::NOSUID, c"").map(|()| SCRATCH)?,
    };
    devices::wait_for_disk("/dev/vda")?;
    mount("/dev/vda", disk, "ext4", MountFlags::NOATIME, c"discard,no_prefetch_block_bitmaps")?;
    if mode == Mode::Once {
        fs::set_permissions(SCRATCH, Permissions::from_mode(0o1777))?;
    }
    Ok(disk)
}

/// A share's tag is its path.
fn share(path: &str) -> Result<()> {
    mount(path, path, "9p", MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, SHARE)
}

/// A new port reads as hung up until QEMU has said that its other end is there.
fn open_port() -> Result<OwnedFd> {
    let port = devices::wait_for(PORT, || File::options().read(true).write(true).open(PORT).ok())?;
    let changes = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let flags = epoll::EventFlags::OUT | epoll::EventFlags::ET;
    epoll::add(&changes, &port, epoll::EventData::new_u64(0), flags)?;
    let mut event = [std::mem::MaybeUninit::uninit()];
    let patience = Timespec { tv_sec: 10, tv_nsec: 0 };
    while let ([event], _) = epoll::wait(&changes, &mut event, Some(&patience))? {
        if { event.flags }.contains(epoll::EventFlags::OUT) {
            return Ok(port.into());
        }
    }
    bail!("nobody is at the other end of {PORT}")
}

fn relay(mut mux: Mux, children: &Children, mode: Mode) -> Result<Infallible> {
    let mut latest = None;
    let door = (mode == Mode::Home).then(|| UnixListener::bind(DOOR)).transpose()?;
    if door.is_some() {
        fs::set_permissions(DOOR, Permissions::from_mode(0o666))?;
    }
    let watched =
        Vec::from_iter([children.as_fd()].into_iter().chain(door.iter().map(AsFd::as_fd)));
    mux.send(&Report::Ready)?;
    loop {
        let ready = mux.wait(&watched, None)?;
        if let Some(door) = door.as_ref().filter(|_| ready[1]) {
            let id = mux.open(door.accept()?.0)?;
            mux.send(&Report::Caller(id))?;
        }
        if ready[0] {
            let mut exit = None;
            let any_left =
                children.reap(|pid, code| exit = exit.or((latest == Some(pid)).then_some(code)));
            if let Some(code) = exit.filter(|_| mode == Mode::Once) {
                children::kill_all();
                mux.send(&Report::Exited(code))?;
            }
            if !any_left {
                mux.send(&Report::Idle)?;
            }
        }
        while let Some(order) = mux.receive()? {
            let spawned = spawn(order, &mut mux, mode).map(|pid| latest = Some(pid));
            mux.send(&Report::Spawned(spawned.map_err(|error| format!("{error:#}"))))?;
        }
    }
}

fn spawn(Spawn { command, streams, now }: Spawn, mux: &mut Mux, mode: Mode) -> Result<Pid> {
    // The real machine may have slept. A small difference is only the message's own delay.
    if SystemTime::UNIX_EPOCH.elapsed()?.abs_diff(now) > Duration::from_millis(250) {
        clock_settime(ClockId::Realtime, now.try_into()?)?;
    }
    if mode == Mode::Home {
        fs::create_dir_all(STATE)
            .and_then(|()| chown(STATE, Some(command.uid), Some(command.gid)))
            .context("cannot create the state folder")?;
        // Delegates every cgroup to the user.
        fs::set_permissions("/sys/fs/cgroup", Permissions::from_mode(0o755))?;
        for file in ["", "cgroup.procs", "cgroup.subtree_control"] {
            chown(format!("/sys/fs/cgroup/{file}"), Some(command.uid), Some(command.gid))?;
        }
    }
    for (path, target) in &command.links {
        link(path.as_ref(), target).with_context(|| format!("cannot link {}", path.display()))?;
    }

    let mut ours = Vec::new();
    let [stdin, stdout, stderr] = streams.map(|id| -> io::Result<Stdio> {
        let Some(id) = id else { return Ok(Stdio::null()) };
        let (near, far) = UnixStream::pair()?;
        ours.push((id, near));
        Ok(OwnedFd::from(far).into())
    });
    let (name, args) = command.argv.split_first().context("no command was given")?;
    let mut process = process::Command::new(&command.program);
    process.arg0(name).args(args).env_clear().envs(command.env).current_dir(&command.workdir);
    process.uid(command.uid).gid(command.gid).stdin(stdin?).stdout(stdout?).stderr(stderr?);
    let child = children::with_signals_unblocked(&mut process).spawn();
    let child = child.with_context(|| format!("cannot run {}", command.program.display()))?;
    ours.into_iter().try_for_each(|(id, near)| mux.attach(id, near))?;
    Ok(Pid::from_child(&child))
}

/// Replaces any earlier link in one step, since a process may be starting.
fn link(path: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let new = path.with_added_extension("new");
    symlink(target, &new)?;
    fs::rename(new, path)
}
