//! This test program as a VMM that has been taken over: it enters the VMM's jail, and does a deed.

#![allow(unsafe_code, reason = "the probe must start before the test harness makes a thread")]

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::{env, process};

use firesteel_jail::{Limits, Prisoner};
use firesteel_proto::channel::{self, Handle};
use rustix::fs::{Mode, OFlags, openat};
use rustix::net::{SendFlags, sendmsg_addr};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

const ROLE: &str = "--as-probe";

#[derive(Debug, Serialize, Deserialize)]
pub enum Deed {
    Read(PathBuf),
    Kill(u32),
    Chmod(PathBuf),
    ChmodOpen(Handle),
    Connect(SocketAddr),
    /// These three send a byte from a socket that is connected elsewhere.
    Reconnect(Handle, SocketAddr),
    SendTo(Handle, SocketAddr),
    SendMessageTo(Handle, SocketAddr),
    Execute(PathBuf),
    /// Writes to a file that it has open only for reading.
    Reopen(Handle),
    /// Overwrites the first so many bytes.
    Scribble(Handle, usize),
    /// Succeeds if it has an environment, a capability, or a descriptor that it was not handed.
    Inherit,
    /// From the file server's jail around a folder, with a path that starts there.
    FromShare {
        folder: PathBuf,
        path: PathBuf,
        writes: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Walls {
    None,
    All,
    /// As if seccomp had let it open files.
    BehindSeccomp,
}

/// Whether the deed's calls succeeded.
#[track_caller]
pub fn attempt(deed: Deed, walls: Walls) -> bool {
    let (socket, far) = UnixStream::pair().unwrap();
    let limits = Limits { memory: None, weight: 100, cpus: 1, threads: 1 };
    let jailed = Some(&limits).filter(|_| walls != Walls::None);
    let mut probe = match deed {
        Deed::FromShare { .. } => Prisoner::spawn_as_user(ROLE, far.into()).unwrap(),
        _ => Prisoner::spawn(ROLE, far.into(), jailed).unwrap(),
    };
    channel::send(&socket, &(deed, walls)).unwrap();
    let (status, words) = (probe.wait().unwrap(), probe.last_words());
    assert!(words.starts_with("entered"), "the probe did not get to its deed: {status}, {words}");
    status.success()
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn play() {
        if env::args_os().nth(1).is_some_and(|first| first == ROLE) {
            process::exit(enter_and_act().is_err().into());
        }
    }
    play
};

fn enter_and_act() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (deed, walls): (Deed, Walls) = channel::receive(&socket)?;
    if let Deed::FromShare { folder, path, writes } = deed {
        let roots =
            firesteel_jail::enter_with(&[(&folder, true)], firesteel_share::policy()).unwrap();
        eprintln!("entered");
        let flags = if writes { OFlags::CREATE | OFlags::WRONLY } else { OFlags::RDONLY };
        return Ok(openat(&roots[0], path, flags, Mode::RUSR).map(drop)?);
    }
    let extra = match (walls, &deed) {
        (Walls::BehindSeccomp, _) => &[libc::SYS_openat, libc::SYS_open, libc::SYS_statx][..],
        (_, Deed::Inherit) => &[libc::SYS_capget],
        _ => &[],
    };
    firesteel_jail::enter(firesteel_vmm::main_thread().allow(extra)).unwrap();
    eprintln!("entered");
    act(deed)
}

fn act(deed: Deed) -> io::Result<()> {
    let (open_to_all, udp) = (Permissions::from_mode(0o666), |fd: OwnedFd| UdpSocket::from(fd));
    match deed {
        Deed::Read(path) => fs::read(path).map(drop),
        Deed::Kill(pid) => Ok(kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL)?),
        Deed::Chmod(path) => fs::set_permissions(path, open_to_all),
        Deed::ChmodOpen(file) => file.into_file().set_permissions(open_to_all),
        Deed::Connect(address) => TcpStream::connect(address).map(drop),
        Deed::Reconnect(socket, address) => {
            let socket = udp(socket.into_fd());
            socket.connect(address).and_then(|()| socket.send(b"x")).map(drop)
        }
        Deed::SendTo(socket, address) => udp(socket.into_fd()).send_to(b"x", address).map(drop),
        Deed::SendMessageTo(socket, address) => {
            let (parts, flags) = ([IoSlice::new(b"x")], SendFlags::empty());
            sendmsg_addr(socket.into_fd(), &address, &parts, &mut Default::default(), flags)?;
            Ok(())
        }
        Deed::Execute(program) => Err(process::Command::new(program).exec()),
        Deed::Reopen(file) => {
            let file = file.into_file();
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            File::options().write(true).open(path)?.write_all_at(b"x", 0)
        }
        Deed::Scribble(file, length) => file.into_file().write_all_at(&vec![b'x'; length], 0),
        Deed::FromShare { .. } => unreachable!(),
        Deed::Inherit => {
            let capabilities = rustix::thread::capabilities(None)?.permitted;
            // SAFETY: this only asks whether the number is in use. 3 is the probe's own socket.
            let mut open = (4..1024).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0);
            let any = env::vars_os().count() > 0 || !capabilities.is_empty() || open.any(|_| true);
            any.then_some(()).ok_or(io::ErrorKind::NotFound.into())
        }
    }
}
