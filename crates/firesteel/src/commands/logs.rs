//! `firesteel logs`

use std::process::ExitCode;

use anyhow::Result;

use crate::{outcome, stdio};

/// Print what a VM's command has written
#[derive(clap::Args)]
pub struct Args {
    /// Carry on until the VM stops
    #[arg(short, long)]
    follow: bool,
    /// A name or an id
    vm: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let session = crate::engine()?.logs(&args.vm, args.follow, None)?;
    Ok(outcome::exit_code(session.finish(stdio::print)))
}
