//! Starts a process as a container runtime would, without copying the agent's page tables.
#![allow(unsafe_code, reason = "no library offers vfork straight into a cgroup")]

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io, ptr};

use anyhow::{Context, Result, anyhow};
use firesteel_proto::agent::{Failure, FailureKind, Process};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Uid, chdir, ioctl_tiocsctty, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::accounts::User;
use crate::cgroup::Cgroup;
use crate::children;
use crate::stdio::Stdio;

/// Docker's search path for an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// All that the child needs. It shares the agent's memory, so it allocates nothing itself.
struct Plan<'a> {
    programs: &'a [CString],
    argv: &'a [*const c_char],
    env: &'a [*const c_char],
    workdir: &'a CStr,
    user: &'a User,
    groups: &'a [Gid],
    limits: &'a [(u32, [u64; 2])],
    stdio: &'a Stdio,
    failure: Cell<Option<(Step, Errno)>>,
}

#[derive(Clone, Copy)]
enum Step {
    Streams,
    Workdir,
    Limits,
    User,
    Execute,
}

/// Returns once the program has been executed, or with the reason why it could not be.
pub fn launch(process: &Process, user: &User, stdio: &Stdio, cgroup: &Cgroup) -> Result<Pid> {
    let name = process.argv.first().context("no command was given")?;
    let variable = |prefix: &[u8]| process.env.iter().find_map(|entry| entry.strip_prefix(prefix));
    let home = variable(b"HOME=").is_none().then(|| [b"HOME=", &user.home[..]].concat());
    let search_path = variable(b"PATH=").unwrap_or(DEFAULT_PATH.as_bytes());
    let programs = c_strings(&candidates(name, search_path))?;
    let (argv, env) = (c_strings(&process.argv)?, c_strings(process.env.iter().chain(&home))?);
    let workdir = if process.workdir.is_empty() { "/" } else { &process.workdir };
    if workdir != "/" && !Path::new(workdir).is_dir() {
        let made = fs::create_dir_all(workdir);
        made.with_context(|| format!("cannot create the working folder {workdir}"))?;
    }

    let plan = Plan {
        programs: &programs,
        argv: &pointers(&argv),
        env: &pointers(&env),
        workdir: &CString::new(workdir)?,
        user,
        groups: &user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>(),
        limits: &process.limits,
        stdio,
        failure: Cell::new(None),
    };
    let pid = vfork_into(cgroup, &plan).context("cannot start a process")?;
    let Some((step, errno)) = plan.failure.get() else { return Ok(pid) };
    Err(match step {
        Step::Streams => anyhow!("cannot set up the standard streams: {errno}"),
        Step::Workdir => anyhow!("cannot enter the working folder {workdir}: {errno}"),
        Step::Limits => anyhow!("cannot set its ulimits: {errno}"),
        Step::User => anyhow!("cannot become user {}:{}: {errno}", user.uid, user.gid),
        Step::Execute => explain(name, &programs, Path::new(workdir), errno).into(),
    })
}

/// The paths to try for the program `name`, in order.
fn candidates(name: &[u8], search_path: &[u8]) -> Vec<Vec<u8>> {
    if name.is_empty() || name.contains(&b'/') {
        return vec![name.to_vec()];
    }
    let folders = search_path.split(|&byte| byte == b':');
    folders
        .map(|folder| [if folder.is_empty() { b"." } else { folder }, b"/", name].concat())
        .collect()
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a Vec<u8>>) -> Result<Vec<CString>> {
    let strings = texts.into_iter().map(|text| CString::new(&text[..]));
    strings.collect::<Result<_, _>>().context("the command or its environment holds a NUL byte")
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

fn explain(name: &[u8], programs: &[CString], workdir: &Path, errno: Errno) -> Failure {
    use FailureKind::{CommandNotExecutable, CommandNotFound};
    let mut paths = programs.iter().map(|path| Path::new(OsStr::from_bytes(path.to_bytes())));
    let found = paths.find_map(|path| fs::metadata(workdir.join(path)).ok());
    let found = found.filter(|_| !name.is_empty());
    let (kind, cause) = match (errno, found) {
        (Errno::NOENT, Some(_)) => (
            CommandNotFound,
            "the interpreter that it names is not in the image \
             (check its #! line and its line endings, or the C library that it was built for)",
        ),
        (Errno::NOENT, None) if name.contains(&b'/') => (CommandNotFound, "no such file"),
        (Errno::NOENT, None) => (CommandNotFound, "not found in the image's PATH"),
        (Errno::ACCESS, Some(found)) if found.is_dir() => (CommandNotExecutable, "it is a folder"),
        (Errno::ACCESS, _) => (CommandNotExecutable, "permission denied"),
        (Errno::NOEXEC, _) => (
            CommandNotExecutable,
            "it is neither a program for this architecture nor a script that starts with #!",
        ),
        _ => (CommandNotExecutable, &*errno.to_string()),
    };
    Failure { kind, message: format!("cannot run `{}`: {cause}", String::from_utf8_lossy(name)) }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

impl Plan<'_> {
    /// Runs in the child, and returns only if it fails.
    fn execute(&self) -> Result<std::convert::Infallible, (Step, Errno)> {
        children::unblock_signals();
        self.take_streams().map_err(|errno| (Step::Streams, errno))?;
        chdir(self.workdir).map_err(|errno| (Step::Workdir, errno))?;
        for &(resource, [rlim_cur, rlim_max]) in self.limits {
            // SAFETY: it reads one `rlimit`.
            if unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur, rlim_max }) } < 0 {
                return Err((Step::Limits, last_errno()));
            }
        }
        self.become_user().map_err(|errno| (Step::User, errno))?;
        let mut failure = Errno::NOENT;
        for program in self.programs {
            // SAFETY: both arrays end with a null pointer, and their strings outlive the plan.
            unsafe { libc::execve(program.as_ptr(), self.argv.as_ptr(), self.env.as_ptr()) };
            match last_errno() {
                Errno::NOENT | Errno::NOTDIR => {}
                // A folder of PATH that this user may not search hides no program.
                Errno::ACCESS if self.programs.len() > 1 && rustix::fs::stat(program).is_err() => {}
                Errno::ACCESS => failure = Errno::ACCESS,
                errno => return Err((Step::Execute, errno)),
            }
        }
        Err((Step::Execute, failure))
    }

    fn take_streams(&self) -> rustix::io::Result<()> {
        let [stdin, stdout, stderr] = &self.stdio.theirs;
        setsid()?;
        if self.stdio.ours.terminal.is_some() {
            ioctl_tiocsctty(stdin)?;
        }
        dup2_stdin(stdin)?;
        dup2_stdout(stdout)?;
        dup2_stderr(stderr)
    }

    fn become_user(&self) -> rustix::io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.user.uid), Gid::from_raw(self.user.gid));
        set_thread_groups(self.groups)?;
        if !gid.is_root() {
            set_thread_res_gid(gid, gid, gid)?;
        }
        if !uid.is_root() {
            set_thread_res_uid(uid, uid, uid)?;
        }
        Ok(())
    }
}

extern "C" fn child(plan: &Plan) -> ! {
    let Err(failure) = plan.execute();
    plan.failure.set(Some(failure));
    // SAFETY: this ends the child at once, and runs none of the agent's exit handlers.
    unsafe { libc::_exit(127) }
}

/// Moving a process into a cgroup waits for an RCU grace period; starting it there does not.
fn vfork_into(cgroup: &Cgroup, plan: &Plan) -> io::Result<Pid> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: `clone_args` is plain data, in which zero means "not used".
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_INTO_CGROUP;
    args.exit_signal = libc::SIGCHLD as u64;
    args.cgroup = cgroup.as_fd().as_raw_fd() as u64;
    let result: i64;
    // SAFETY: this thread, the only one, sleeps until the child has executed or exited. The child
    // uses only the stack below this frame, and never returns into it.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {child}",
            "2:",
            child = sym child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const args,
            in("rsi") size_of_val(&args),
            in("rdx") ptr::from_ref(plan),
            out("rcx") _,
            out("r11") _,
        );
    }
    Pid::from_raw(result.max(0) as i32).ok_or_else(|| io::Error::from_raw_os_error(-result as i32))
}
