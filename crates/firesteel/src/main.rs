//! The `firesteel` command.

mod build_flags;
mod build_progress;
mod commands;
mod copy_flags;
mod environment;
mod health_flags;
mod image_choice;
mod images;
mod jailer_flag;
mod labels;
mod listing;
mod mount_flags;
mod network_flags;
mod outcome;
mod process_flags;
mod rate_flags;
mod signals;
mod stdio;
mod storage_flags;
mod table;
mod vm_flags;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::Engine;
use firesteel_host::Host;
use firesteel_proto::agent::FailureKind;

fn main() -> ExitCode {
    let first = env::args_os().nth(1).unwrap_or_default();
    let result = match firesteel_engine::role(&first) {
        Some(played) => played.map(|()| ExitCode::SUCCESS),
        None => match commands::Cli::read() {
            Ok(cli) => cli.run(),
            // Here the usual code for a wrong flag would pass for the command's own.
            Err(error)
                if error.use_stderr() && ["run", "repo", "exec"].iter().any(|it| first == *it) =>
            {
                let _ = error.print();
                Ok(FailureKind::Other.exit_code().into())
            }
            Err(error) => error.exit(),
        },
    };
    result.unwrap_or_else(|error| {
        eprintln!("firesteel: {error:#}");
        ExitCode::FAILURE
    })
}

fn engine() -> Result<Engine> {
    let host = Host::detect(&firesteel_host::home()?)?;
    Ok(Engine::new(host.with_notice(|line| eprintln!("firesteel: {line}"))))
}
