//! PID 1 and agent of every VM. It is the only file in the initramfs and needs nothing from the
//! image.
//!
//! A `run` restores a snapshot of this process and pays a host page fault for each guest page that
//! it then touches. So it has one thread and one poll loop, and does its work as early as it can:
//! at boot if that needs no image, and otherwise in `Prime`.

mod accounts;
mod agent;
mod boot;
mod building;
mod cgroup;
mod changes;
mod children;
mod code;
mod copy;
mod devices;
mod dial;
mod drives;
mod emulated;
mod ext4;
mod files;
mod identity;
mod job;
mod launch;
mod link;
mod load;
mod machine;
mod mounts;
mod network;
mod remote;
mod resize;
mod rootfs;
mod shelf;
mod standalone;
mod stdio;
mod volume;
mod vsock;
mod watch;

use std::process::ExitCode;

use anyhow::{Result, bail};
use firesteel_proto::copy::{ARGV, IDLE, NOTHING};
use firesteel_proto::emulated::{HOME_MODE, ONCE_MODE};
use firesteel_proto::mounts::SERVE_FOLDER;

use crate::emulated::Mode;

fn main() -> ExitCode {
    if !rustix::process::getpid().is_init() {
        let Err(error) = run_errand() else { return ExitCode::SUCCESS };
        eprintln!("{error:#}");
        return ExitCode::FAILURE;
    }
    // The kernel panics when PID 1 exits, and the host then shows what is on the console.
    let Err(error) = run();
    eprintln!("firesteel-guest: {error:#}");
    ExitCode::FAILURE
}

fn run_errand() -> Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [word] if word == ARGV[1] => copy::run(),
        [word] if word == IDLE[1] => loop {
            std::thread::park();
        },
        [word] if word == NOTHING[1] => Ok(()),
        [word] if word == remote::RELAY => remote::relay(),
        [word, rest @ ..] if word == SERVE_FOLDER[1] => remote::serve(rest),
        _ => bail!("this program runs only as PID 1 of a VM"),
    }
}

fn run() -> Result<std::convert::Infallible> {
    if let Ok(plan) = std::fs::read(standalone::PLAN) {
        return standalone::serve(&plan);
    }
    boot::set_up()?;
    match std::env::args_os().next_back() {
        Some(mode) if mode == HOME_MODE => emulated::serve(Mode::Home),
        Some(mode) if mode == ONCE_MODE => emulated::serve(Mode::Once),
        _ => agent::serve(),
    }
}
