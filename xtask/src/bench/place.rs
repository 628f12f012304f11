//! Where the turns are taken, and by which clock.

use std::env;
use std::io::{self, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use firesteel_host::emulated::{Once, run_once, useful_cpus};
use firesteel_host::kvm;
use firesteel_proto::ByteSize;
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::stdio::dup2_stdout;
use serde::Serialize;

use super::report::Results;
use super::{Plan, turns};

/// A tmpfs in the emulated host.
const MEMORY_FOLDER: &str = "/run";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    Hardware,
    Counted,
    Emulated,
}

impl Clock {
    pub fn choose(wanted: Option<Self>) -> Result<Self> {
        let hardware = kvm::extension().is_some();
        let clock = wanted.unwrap_or(if hardware { Self::Hardware } else { Self::Counted });
        if clock == Self::Hardware {
            ensure!(hardware, "this processor offers no virtualization; choose another --clock");
            kvm::check_access()?;
        }
        Ok(clock)
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Hardware => "by the wall clock, on this machine's KVM",
            Self::Counted => "emulated, by the counted clock",
            Self::Emulated => "emulated, by the wall clock",
        }
    }
}

pub fn measure(clock: Clock, plan: &Plan, host_mib: u64) -> Result<Results> {
    if clock == Clock::Hardware {
        return turns::measure(plan, &env::temp_dir());
    }
    let memory = ByteSize::mib(host_mib);
    let counted = clock == Clock::Counted;
    let cpus = if counted { 1 } else { useful_cpus() };
    let argv = [env::current_exe()?.into(), "measure".into(), serde_json::to_string(plan)?.into()];

    let (mut results, stdout) = (tempfile::tempfile()?, rustix::io::dup(io::stdout())?);
    dup2_stdout(&results)?;
    let code = run_once(Once { memory, cpus, counted }, &argv as &[std::ffi::OsString]);
    dup2_stdout(stdout)?;
    ensure!(code? == 0, "the benchmark failed in the emulated host");
    results.rewind()?;
    serde_json::from_reader(results).context("cannot read the results")
}

/// Prints the results, for [`measure`] to read.
pub fn measure_inside(plan: &Plan) -> Result<()> {
    mount_remount(MEMORY_FOLDER, MountFlags::NOSUID, "size=90%")?;
    // Buildah writes here, whatever it is told.
    for folder in ["/var/tmp", "/var/lib", "/var/cache"] {
        mount("tmpfs", folder, "tmpfs", MountFlags::NOSUID, c"")?;
    }
    println!("{}", serde_json::to_string(&turns::measure(plan, Path::new(MEMORY_FOLDER))?)?);
    Ok(())
}
