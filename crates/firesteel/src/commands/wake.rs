//! `firesteel wake`

use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::is_missing;

use crate::outcome;

/// Let sleeping VMs carry on, from the store if they have fallen asleep on another host
#[derive(clap::Args)]
pub struct Args {
    /// Names or ids
    #[arg(required = true, value_name = "VM")]
    vms: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    outcome::change_each(&args.vms, |engine, vm| match engine.wake(vm) {
        Err(error) if engine.has_store()? => match engine.recall(vm) {
            Ok((record, true)) => engine.wake(&record.handle()),
            Err(other) if is_missing(&error) && !is_missing(&other) => Err(other),
            _ => Err(error),
        },
        woken => woken,
    })
}
