//! The parent's side: starting this executable in its cgroup and namespaces, and ending it.

#![allow(unsafe_code, reason = "std cannot start a process in a cgroup or a PID namespace")]

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::{mem, ptr};

use anyhow::{Context, Result};
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, geteuid, kill_process, waitpid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::cgroup::{Cgroup, Limits};
use crate::check;

/// A prisoner's second argument is one of these, or the uid that it is to take.
pub const UNJAILED: &str = "unjailed";
pub const ANY_USER: &str = "jailed";

/// In a prisoner that is a copy of its parent, what its second argument would have been.
pub static TERMS: OnceLock<String> = OnceLock::new();

/// Root's prisoners get this plus the id of the thread that started them. Ids from here on are
/// above those that distributions give to users, containers and subordinate ranges.
const FIRST_UID: u32 = 0x7000_0000;
/// Where it is 1, a user namespace can be made but not used, and each attempt is logged.
const UBUNTU_RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const MOST_LAST_WORDS: u64 = 4096;

/// A child that is killed when this is dropped, or when the thread that started it ends.
pub struct Prisoner {
    pid: Pid,
    status: Option<ExitStatus>,
    /// Its stdout and stderr. Writes fail once the pipe is full.
    output: File,
    cgroup: Option<Cgroup>,
}

impl Prisoner {
    /// Starts `firesteel ROLE`, which must call [`crate::enter`]. It gets no environment and no
    /// descriptor of ours but `stdin`. Without `limits`, it is not jailed.
    pub fn spawn(role: &str, stdin: OwnedFd, limits: Option<&Limits>) -> Result<Self> {
        let (terms, namespaces) = terms(limits.is_some());
        Self::start(role, terms, namespaces, stdin, limits)
    }

    /// Like [`Self::spawn`], for a process with one thread and no secret but its environment. The prisoner
    /// is a copy of it, in the same cgroup. That calls `prepare` while it still has our descriptors, and then `play`.
    pub fn fork(
        socket: UnixStream,
        is_jailed: bool,
        prepare: impl FnOnce(&UnixStream),
        play: fn(&UnixStream) -> Result<()>,
    ) -> Result<Self> {
        let ((terms, namespaces), (output, far)) =
            (terms(is_jailed), pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?);
        let fork = |flags: libc::c_int| {
            // SAFETY: with one thread, no lock is held in the child's copy of memory.
            check(unsafe { libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD, 0, 0, 0, 0) })
        };
        let pid = or_without(fork(namespaces), || fork(0)).context("cannot start a process")?;
        if let Some(pid) = Pid::from_raw(pid as i32) {
            return Ok(Self { pid, status: None, output: output.into(), cgroup: None });
        }
        TERMS.get_or_init(|| terms);
        prepare(&socket);
        forget_the_environment();
        let played = keep_only(socket.as_fd(), far.as_fd())
            .map_err(anyhow::Error::from)
            .and_then(|()| play(&io::stdin().as_fd().try_clone_to_owned()?.into()));
        played.as_ref().inspect_err(|error| eprint!("{error:#}")).ok();
        // SAFETY: this may be called at any point. Nothing that owned a closed descriptor is dropped.
        unsafe { libc::_exit(played.is_err().into()) }
    }

    /// Like [`Self::spawn`], for a role that calls [`crate::enter_with`].
    pub fn spawn_as_user(role: &str, stdin: OwnedFd) -> Result<Self> {
        Self::start(role, ANY_USER.into(), 0, stdin, None)
    }

    fn start(
        role: &str,
        terms: String,
        namespaces: libc::c_int,
        stdin: OwnedFd,
        limits: Option<&Limits>,
    ) -> Result<Self> {
        let (output, far) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let arguments = [CString::new(role)?, CString::new(terms)?];
        let child = Child { arguments: [&arguments[0], &arguments[1]], stdin, output: far };
        let start = |cgroup: Option<BorrowedFd<'_>>| {
            or_without(child.start(namespaces, cgroup), || child.start(0, cgroup))
        };
        let started = match limits.and_then(Cgroup::create) {
            Some((cgroup, entrance)) => {
                let inside = start(Some(entrance.as_fd())).map(|pid| (pid, Some(cgroup)));
                or_without(inside, || Ok((start(None)?, None)))
            }
            None => start(None).map(|pid| (pid, None)),
        };
        let (pid, cgroup) = started.with_context(|| format!("cannot start `firesteel {role}`"))?;
        Ok(Self { pid, status: None, output: output.into(), cgroup })
    }

    /// Gives the controllers that took them, which are none where there is no cgroup.
    pub fn set_limits(&self, limits: &Limits) -> Vec<&'static str> {
        self.cgroup.as_ref().map_or(Vec::new(), |cgroup| cgroup.set(limits))
    }

    /// Its `/proc/PID/pagemap`.
    pub fn pagemap(&self) -> Result<File> {
        let path = format!("/proc/{}/pagemap", self.pid);
        open_pagemap(CWD, &path).with_context(|| format!("cannot open {path}"))
    }

    /// By which another thread can signal it, and never a later process.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        Ok(rustix::process::pidfd_open(self.pid, rustix::process::PidfdFlags::empty())?)
    }

    /// Returns before it has ended.
    pub fn kill(&self) {
        if self.status.is_none() {
            let _ = kill_process(self.pid, Signal::KILL);
        }
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        if self.status.is_none() {
            let ended = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
            self.status = ended?.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
        }
        self.status.ok_or(ErrorKind::NotFound.into())
    }

    /// The start of what it has written to stdout and stderr.
    pub fn last_words(&self) -> String {
        let mut bytes = Vec::new();
        // If it is still running, this ends with an error after all that there is.
        let _ = (&self.output).take(MOST_LAST_WORDS).read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).trim().into()
    }
}

impl Drop for Prisoner {
    fn drop(&mut self) {
        self.kill();
        let _ = self.wait();
    }
}

/// The terms for [`crate::enter`], and the namespaces that the prisoner starts in.
fn terms(is_jailed: bool) -> (String, libc::c_int) {
    match is_jailed {
        false => (UNJAILED.into(), 0),
        _ if geteuid().is_root() => {
            ((FIRST_UID + thread::gettid().as_raw_pid() as u32).to_string(), libc::CLONE_NEWPID)
        }
        _ if namespaces_are_restricted() => (ANY_USER.into(), 0),
        _ => (ANY_USER.into(), libc::CLONE_NEWUSER | libc::CLONE_NEWPID),
    }
}

/// Opens it as an ordinary user would. Root's would show physical addresses too.
pub fn open_pagemap(folder: impl AsFd, path: &str) -> io::Result<File> {
    let held = thread::capabilities(None)?;
    let effective = held.effective - CapabilitySet::SYS_ADMIN;
    thread::set_capabilities(None, CapabilitySets { effective, ..held })?;
    let file = openat(folder, path, OFlags::CLOEXEC, Mode::empty());
    thread::set_capabilities(None, held)?;
    Ok(file?.into())
}

/// Makes these the standard streams, and closes all else.
fn keep_only(stdin: BorrowedFd<'_>, output: BorrowedFd<'_>) -> io::Result<()> {
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(output)?;
    rustix::stdio::dup2_stderr(output)?;
    close_the_rest()
}

/// Closes all but the standard streams. The process must have no use for any other descriptor that it has.
pub fn close_the_rest() -> io::Result<()> {
    // SAFETY: see above.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }).map(drop)
}

fn forget_the_environment() {
    unsafe extern "C" {
        static environ: *mut *mut libc::c_char;
    }
    // SAFETY: there is one thread. The list ends with a null pointer, and its strings are writable.
    unsafe {
        for variable in (0..).map(|index| *environ.add(index)).take_while(|it| !it.is_null()) {
            variable.write_bytes(0, libc::strlen(variable));
        }
    }
}

pub fn namespaces_are_restricted() -> bool {
    fs::read(UBUNTU_RESTRICTION).is_ok_and(|text| text.starts_with(b"1"))
}

/// Does without a layer that the host refuses, but never for a passing lack of resources.
fn or_without<T>(with: io::Result<T>, without: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    match with {
        Err(error) if !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM)) => {
            without()
        }
        other => other,
    }
}

struct Child<'a> {
    arguments: [&'a CStr; 2],
    stdin: OwnedFd,
    output: OwnedFd,
}

impl Child<'_> {
    /// Forks, and returns when the child has called `execve` or failed. Moving it into its cgroup
    /// afterwards would wait for an RCU grace period.
    fn start(&self, namespaces: libc::c_int, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Pid> {
        let flags = (namespaces | libc::CLONE_VFORK) as u64;
        // SAFETY: without CLONE_VM the child has its own copy of memory, as after `fork`, and it
        // makes only system calls. Zero is a valid `clone_args`.
        let pid = check(unsafe {
            match cgroup {
                Some(cgroup) => {
                    let mut request: libc::clone_args = mem::zeroed();
                    (request.flags, request.cgroup) =
                        (flags | CLONE_INTO_CGROUP, cgroup.as_raw_fd() as u64);
                    request.exit_signal = libc::SIGCHLD as u64;
                    libc::syscall(libc::SYS_clone3, &request, size_of_val(&request))
                }
                // Container runtimes deny `clone3`.
                None => libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD as u64, 0, 0, 0, 0),
            }
        })?;
        Pid::from_raw(pid as i32).map_or_else(
            || {
                let Err(error) = self.execute(namespaces & libc::CLONE_NEWUSER != 0);
                let _ = rustix::io::write(rustix::stdio::stderr(), b"it could not be started");
                // SAFETY: this may be called at any point.
                unsafe { libc::_exit(error.raw_os_error().unwrap_or(1)) }
            },
            Ok,
        )
    }

    fn execute(&self, in_user_namespace: bool) -> io::Result<std::convert::Infallible> {
        keep_only(self.stdin.as_fd(), self.output.as_fd())?;
        if in_user_namespace {
            // No uid is mapped there, so `execve` would take away what it needs to raise its walls.
            let held = thread::capabilities(None)?;
            let inheritable = CapabilitySet::SYS_ADMIN;
            thread::set_capabilities(None, CapabilitySets { inheritable, ..held })?;
            thread::configure_capability_in_ambient_set(inheritable, true)?;
        }
        let [role, terms] = self.arguments.map(CStr::as_ptr);
        let (argv, env) = ([c"firesteel".as_ptr(), role, terms, ptr::null()], [ptr::null()]);
        // SAFETY: zero is the empty set of signals, and both arrays of strings end with a null pointer.
        unsafe {
            check(libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()))?;
            libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), env.as_ptr());
        }
        Err(io::Error::last_os_error())
    }
}
