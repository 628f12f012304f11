//! Leaving a pod's cgroup, all of whose processes are killed with the pod.
//!
//! The pod's own process stays behind. It runs the same command again, which moves out, and with it every
//! keeper that it starts. The two end together.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use rustix::process::{self, Pid, Signal};
use tokio::signal::unix::{SignalKind, signal};

/// The id of the process that has stayed.
const PARENT: &str = "FIRESTEEL_POD";

/// In the process that stays, it returns only at the end, with the exit code.
pub fn leave(cgroup: &Path) -> Result<Option<ExitCode>> {
    let Ok(parent) = std::env::var(PARENT) else { return stay().map(Some) };
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(Pid::as_raw(process::getppid()).to_string() == parent, "the pod has ended");
    let is_cgroup = cgroup.parent().is_some_and(|it| it.join("cgroup.procs").exists());
    ensure!(is_cgroup, "{} is not within a cgroup", cgroup.display());
    fs_err::create_dir_all(cgroup)?;
    fs_err::write(cgroup.join("cgroup.procs"), "0").context("cannot leave the pod's cgroup")?;
    Ok(None)
}

fn stay() -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let [mut interrupt, mut terminate] =
            [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        let mut ended = signal(SignalKind::child())?;
        let mut child = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(PARENT, std::process::id().to_string())
            .spawn()?;
        loop {
            let is_told = tokio::select! {
                _ = interrupt.recv() => true,
                _ = terminate.recv() => true,
                _ = ended.recv() => false,
            };
            if let Some(status) = child.try_wait()? {
                let code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
                return Ok(ExitCode::from(code as u8));
            } else if is_told {
                process::kill_process(Pid::from_child(&child), Signal::TERM)?;
            }
        }
    })
}
