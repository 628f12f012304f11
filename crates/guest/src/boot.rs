//! What PID 1 sets up before it knows any image: kernel filesystems, limits and loopback.
#![allow(unsafe_code, reason = "rustix has no call that sets an interface's flags")]

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::{fs, io, mem};

use anyhow::{Context, Result};
use rustix::mount::MountFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit, setrlimit};

/// For filesystems that hold neither programs nor devices.
pub const DATA_ONLY: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

const SYSCTLS: [(&str, &str); 8] = [
    // Docker sets these two in every container.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // A container inherits these from its host, where systemd has set them.
    ("fs/file-max", "9223372036854775807"),
    ("fs/protected_hardlinks", "1"),
    ("fs/protected_symlinks", "1"),
    ("vm/max_map_count", "1048576"),
    // The kernel's default follows RAM, and is too few for a file watcher in a small VM.
    ("fs/inotify/max_user_watches", "524288"),
    // Otherwise kcompactd wakes an idle VM twice a second.
    ("vm/compaction_proactiveness", "0"),
];

pub fn set_up() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount("proc", "/proc", "proc", DATA_ONLY, c"")?;
    // The kernel lets a user namespace mount /proc only while some mount of it is wholly in view,
    // and a fork covers `boot_id` in the other.
    mount("proc", "/whole-proc", "proc", DATA_ONLY, c"")?;
    mount("sysfs", "/sys", "sysfs", DATA_ONLY, c"")?;
    mount("cgroup", "/sys/fs/cgroup", "cgroup2", DATA_ONLY, c"")?;
    for (name, value) in SYSCTLS {
        write(&format!("/proc/sys/{name}"), value)?;
    }
    for (resource, limit) in [(Resource::Nofile, Some(1 << 20)), (Resource::Nproc, None)] {
        setrlimit(resource, Rlimit { current: limit, maximum: limit })
            .with_context(|| format!("cannot set the limit {resource:?}"))?;
    }
    raise_loopback().context("cannot bring up the loopback interface")
}

/// Waits for the kernel to free what it has put off freeing.
pub fn settle() {
    // It only saves time, so a kernel without this switch can do without.
    let _ = fs::write("/sys/module/rcutree/parameters/do_rcu_barrier", "1");
}

/// Mounts `source` on `target`, which is made if it is missing.
pub fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, data: &CStr) -> Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(rustix::mount::mount(source, target, kind, flags, data)?))
        .with_context(|| format!("cannot mount {source} ({kind}) on {target}"))
}

pub fn write(path: &str, value: &str) -> Result<()> {
    fs::write(path, value).with_context(|| format!("cannot write `{value}` to {path}"))
}

pub fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: `ifreq` is plain data, for which zero is a valid value.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }).map(drop)
}

/// The result of a C library call that reports failure as -1.
pub fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
