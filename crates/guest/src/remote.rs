//! Folders that one VM serves and others mount. Each end is this program once more.

use std::ffi::CString;
use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;

use anyhow::{Context, Result, bail};
use firesteel_proto::mounts::{Remote, SERVE_FOLDER};
use firesteel_share::peers;
use rustix::mount::MountFlags;

use crate::{boot, children};

pub const RELAY: &str = "relay-folder";

/// The folder is then the entry `0` of `place`.
pub fn mount(Remote { server, key, .. }: &Remote, place: &str) -> Result<()> {
    let socket = peers::connect(*server, key).context("cannot reach the VM that has the volume")?;
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    );
    boot::mount("volume", place, "fuse", MountFlags::NODEV, &CString::new(options)?)?;
    let mut relay = Command::new(SERVE_FOLDER[0]);
    relay.arg(RELAY).stdin(device).stdout(OwnedFd::from(socket));
    Ok(children::with_signals_unblocked(&mut relay).spawn().map(drop)?)
}

pub fn relay() -> Result<()> {
    let device = std::io::stdin().as_fd().try_clone_to_owned()?.into();
    Ok(peers::relay(&device, std::io::stdout().as_fd().try_clone_to_owned()?)?)
}

pub fn serve(words: &[String]) -> Result<()> {
    let [port, folder, reading, writing] = words else {
        bail!("it takes a port, a folder and two keys")
    };
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port.parse()?))?;
    Ok(peers::serve(&listener, folder.as_ref(), [reading, writing])?)
}
