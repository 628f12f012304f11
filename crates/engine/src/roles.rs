//! The other processes that the binary becomes. Each talks over the socket that is its stdin.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rustix::process::setsid;

use crate::{keeper, service};

pub const KEEPER: &str = "--as-keeper";
pub const VMM: &str = "--as-vmm";
pub const FILE_SERVER: &str = "--as-file-server";
pub const SWITCH: &str = "--as-switch";
pub const SERVICE: &str = "--as-service";

/// Plays the role that the program's first argument names, if it names one. A program that uses
/// [`crate::Engine`] must call this first thing, and exit if it gives a result.
pub fn role(argument: &OsStr) -> Option<Result<()>> {
    let play: fn(UnixStream) -> Result<()> = match argument.to_str()? {
        KEEPER => |socket| {
            setsid()?;
            keeper::serve(socket)
        },
        VMM => |socket| firesteel_vmm::serve(&socket),
        FILE_SERVER => |socket| firesteel_share::serve(&socket),
        SWITCH => |listener| {
            setsid()?;
            firesteel_net::switch::serve(&OwnedFd::from(listener).into())
        },
        SERVICE => service::serve,
        firesteel_jail::TRIAL => firesteel_jail::play_trial(),
        _ => return None,
    };
    Some(take_stdin().and_then(play))
}

/// Leaves the result as the only holder of the socket, so that closing it hangs up.
fn take_stdin() -> Result<UnixStream> {
    let socket = std::io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(rustix::stdio::stdout())?;
    Ok(socket.into())
}
