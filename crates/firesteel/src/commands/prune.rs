//! `firesteel prune`

use std::io;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use firesteel_engine::Status;

use crate::labels::Filters;
use crate::outcome;

/// Remove stopped VMs, and print their names
#[derive(clap::Args)]
pub struct Args {
    /// Do not ask first
    #[arg(short, long)]
    force: bool,
    /// Also delete the cached snapshots, code disks and build steps, which are made again when needed
    #[arg(long)]
    cache: bool,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (engine, store) = (crate::engine()?, args.cache.then(crate::images::store).transpose()?);
    let mut vms = engine.list()?;
    vms.retain(|vm| {
        matches!(vm.status, Status::Created | Status::Stopped(_)) && args.filters.accept(vm)
    });
    if !args.force && !vms.is_empty() {
        eprint!("Remove {} stopped VMs and their disks? [y/N] ", vms.len());
        let reply = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(
            ["y", "yes"].contains(&&*reply.trim().to_lowercase()),
            "nothing was removed; -f does not ask"
        );
    }
    if let Some(store) = store {
        engine.clear_cache(None)?;
        store.steps().clear()?;
    }
    let names = Vec::from_iter(vms.iter().map(|vm| vm.name().to_owned()));
    outcome::change_each(&names, |engine, vm| engine.remove(vm, false))
}
