//! `firesteel sleep`

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::{outcome, target};

/// Save VMs to disk, and to the store if one is set, and free their processes and RAM
#[derive(clap::Args)]
pub struct Args {
    /// Names or ids
    #[arg(required = true, value_name = "VM")]
    vms: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    outcome::change_each(&args.vms, |engine, vm| {
        engine.sleep(vm)?;
        if engine.has_store()? {
            let stowed = target::space()?.stow_if_asleep(&engine.record(vm)?);
            stowed.with_context(|| format!("the VM {vm} is asleep here, but not in the store"))?;
        }
        Ok(())
    })
}
