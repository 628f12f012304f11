//! The parent's side: starting this executable in its cgroup and namespaces, and ending it.

#![allow(unsafe_code, reason = "std cannot start a process in a cgroup or a PID namespace")]

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{mem, ptr};

use anyhow::{Context, Result};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, geteuid, kill_process, waitpid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::cgroup::{Cgroup, Limits};
use crate::check;

/// A prisoner's second argument is one of these, or the uid that it is to take.
pub const UNJAILED: &str = "unjailed";
pub const ANY_USER: &str = "jailed";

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
        let (terms, namespaces) = match limits {
            None => (UNJAILED.into(), 0),
            Some(_) if geteuid().is_root() => {
                ((FIRST_UID + thread::gettid().as_raw_pid() as u32).to_string(), libc::CLONE_NEWPID)
            }
            Some(_) if namespaces_are_restricted() => (ANY_USER.into(), 0),
            Some(_) => (ANY_USER.into(), libc::CLONE_NEWUSER | libc::CLONE_NEWPID),
        };
        Self::start(role, terms, namespaces, stdin, limits)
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

    /// Its `/proc/PID/pagemap`. A file that root opened would show it physical addresses too.
    pub fn pagemap(&self) -> Result<File> {
        let (path, held) = (format!("/proc/{}/pagemap", self.pid), thread::capabilities(None)?);
        let effective = held.effective - CapabilitySet::SYS_ADMIN;
        thread::set_capabilities(None, CapabilitySets { effective, ..held })?;
        let file = File::open(&path);
        thread::set_capabilities(None, held)?;
        file.with_context(|| format!("cannot open {path}"))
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
        rustix::stdio::dup2_stdin(&self.stdin)?;
        rustix::stdio::dup2_stdout(&self.output)?;
        rustix::stdio::dup2_stderr(&self.output)?;
        if in_user_namespace {
            // No uid is mapped there, so `execve` would take away what it needs to raise its walls.
            let held = thread::capabilities(None)?;
            let inheritable = CapabilitySet::SYS_ADMIN;
            thread::set_capabilities(None, CapabilitySets { inheritable, ..held })?;
            thread::configure_capability_in_ambient_set(inheritable, true)?;
        }
        let [role, terms] = self.arguments.map(CStr::as_ptr);
        let (argv, env) = ([c"firesteel".as_ptr(), role, terms, ptr::null()], [ptr::null()]);
        // SAFETY: this process uses no descriptor from here on, zero is the empty set of signals,
        // and both arrays of strings end with a null pointer.
        unsafe {
            check(libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0))?;
            check(libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()))?;
            libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), env.as_ptr());
        }
        Err(io::Error::last_os_error())
    }
}
