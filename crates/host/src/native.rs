//! Starts this executable again, on this machine, with nothing inherited but one descriptor.
#![allow(unsafe_code, reason = "std can neither close inherited descriptors nor reset all signals")]

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::{io, mem, ptr};

use anyhow::{Context, Result};
use firesteel_proto::lock;
use rustix::process::{Pid, WaitOptions, waitpid};

static CHILDREN: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// Clears up after those that have ended. A program that lives long calls this now and then.
pub fn reap() {
    lock(&CHILDREN).retain(|&child| matches!(waitpid(Some(child), WaitOptions::NOHANG), Ok(None)));
}

/// [`crate::Host::spawn`], for a process that is itself where the VMs run.
pub fn spawn_here(role: &str) -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    spawn_with(role, theirs.into()).map(|()| ours)
}

/// Starts `firesteel ROLE` with `stdin` as descriptor 0. It works even if the file was replaced.
pub fn spawn_with(role: &str, stdin: OwnedFd) -> Result<()> {
    let name = CString::new(role)?;
    let argv = [c"firesteel".as_ptr(), name.as_ptr(), ptr::null()].map(<*const _>::cast_mut);
    let check = |code| if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) };
    let mut child = 0;
    // SAFETY: both objects are initialised before use and destroyed once, and the arrays of strings
    // end with a null pointer.
    let spawned = unsafe {
        let (mut files, mut options, mut signals) = (mem::zeroed(), mem::zeroed(), mem::zeroed());
        libc::posix_spawn_file_actions_init(&mut files);
        libc::posix_spawnattr_init(&mut options);
        libc::posix_spawnattr_setsigmask(&mut options, &signals);
        libc::sigfillset(&mut signals);
        libc::posix_spawnattr_setsigdefault(&mut options, &signals);
        let flags = libc::POSIX_SPAWN_SETSIGMASK | libc::POSIX_SPAWN_SETSIGDEF;
        libc::posix_spawnattr_setflags(&mut options, flags as libc::c_short);
        let null = c"/dev/null".as_ptr();
        let steps = [
            libc::posix_spawn_file_actions_adddup2(&mut files, stdin.as_raw_fd(), 0),
            libc::posix_spawn_file_actions_addopen(&mut files, 1, null, libc::O_WRONLY, 0),
            libc::posix_spawn_file_actions_adddup2(&mut files, 1, 2),
            // A pipe or a lock that the caller's shell left open would be held for a VM's life.
            libc::posix_spawn_file_actions_addclosefrom_np(&mut files, 3),
            libc::posix_spawn_file_actions_addchdir_np(&mut files, c"/".as_ptr()),
        ];
        let spawned = steps.into_iter().try_for_each(check).and_then(|()| {
            let (program, env) = (c"/proc/self/exe".as_ptr(), [ptr::null_mut()]);
            check(libc::posix_spawn(
                &mut child,
                program,
                &files,
                &options,
                argv.as_ptr(),
                env.as_ptr(),
            ))
        });
        libc::posix_spawn_file_actions_destroy(&mut files);
        libc::posix_spawnattr_destroy(&mut options);
        spawned
    };
    lock(&CHILDREN).extend(Pid::from_raw(child));
    spawned.with_context(|| format!("cannot start `firesteel {role}`"))
}
