//! /sbin/init of a disk that `build -o` has made, in a machine that firesteel does not run.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use firesteel_proto::agent::Process;
use firesteel_proto::frame;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Pid, WaitOptions, wait};
use rustix::system::{RebootCommand, reboot};

use crate::accounts::Accounts;
use crate::boot::{self, DATA_ONLY};
use crate::children;

pub const PLAN: &str = "/sbin/init.plan";

pub fn install(own: &mut File, process: &Process) -> io::Result<()> {
    fs::create_dir_all("/sbin")?;
    // Busybox has a link here.
    let _ = fs::remove_file("/sbin/init");
    io::copy(
        own,
        &mut File::options().write(true).create_new(true).mode(0o755).open("/sbin/init")?,
    )?;
    frame::send(File::create(PLAN)?, process)
}

/// Runs the image's command on the console, and then restarts the machine, at which a microVM ends.
pub fn serve(plan: &[u8]) -> Result<Infallible> {
    // The kernel may have done some of this, and may lack what the rest needs.
    let _ = mount_remount("/", MountFlags::empty(), c"");
    for (kind, target) in
        [("devtmpfs", "/dev"), ("devpts", "/dev/pts"), ("proc", "/proc"), ("sysfs", "/sys")]
    {
        let _ = boot::mount(kind, target, kind, MountFlags::NOSUID, c"");
    }
    let _ = boot::mount("shm", "/dev/shm", "tmpfs", DATA_ONLY, c"mode=1777");
    let _ = boot::raise_loopback();
    if let Err(error) = run(&frame::receive(plan)?) {
        eprintln!("init: {error:#}");
    }
    children::kill_all();
    children::wait_for_all();
    let _ = mount_remount("/", MountFlags::RDONLY, c"");
    rustix::fs::sync();
    reboot(RebootCommand::Restart)?;
    bail!("the machine did not stop")
}

fn run(Process { argv, env, workdir, user, .. }: &Process) -> Result<()> {
    let (user, (program, arguments)) =
        (Accounts::read()?.resolve(user)?, argv.split_first().context("there is no command")?);
    let mut command = Command::new(OsStr::from_bytes(program));
    command
        .args(arguments.iter().map(|it| OsStr::from_bytes(it)))
        .env_clear()
        .env("HOME", OsStr::from_bytes(&user.home));
    for (name, value) in env.iter().filter_map(|entry| str::from_utf8(entry).ok()?.split_once('='))
    {
        command.env(name, value);
    }
    let child = command.current_dir(workdir).gid(user.gid).uid(user.uid).spawn();
    let child =
        Pid::from_child(&child.with_context(|| format!("cannot run {}", program.escape_ascii()))?);
    while wait(WaitOptions::empty())?.is_some_and(|(ended, _)| ended != child) {}
    Ok(())
}
