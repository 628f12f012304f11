//! `firesteel emulated-host`: the supervisor, which firesteel starts by itself.

use std::process::ExitCode;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(Args {}: Args) -> Result<ExitCode> {
    firesteel_host::emulated::supervise(firesteel_engine::serve_outside).map(|()| ExitCode::SUCCESS)
}
