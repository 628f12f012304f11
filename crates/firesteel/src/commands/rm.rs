//! `firesteel rm`

use std::process::ExitCode;

use anyhow::Result;

use crate::outcome;

/// Remove VMs, with their disks and the volumes that have no name
#[derive(clap::Args)]
pub struct Args {
    /// Remove those that are running or asleep too
    #[arg(short, long)]
    force: bool,
    /// Names or ids
    #[arg(required = true, value_name = "VM")]
    vms: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    outcome::change_each(&args.vms, |engine, vm| engine.remove(vm, args.force))
}
