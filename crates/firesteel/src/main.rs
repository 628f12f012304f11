//! The `firesteel` command.

mod build_flags;
mod build_progress;
mod commands;
mod copy_flags;
mod environment;
mod grant_flags;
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
mod remote;
mod signals;
mod stdio;
mod storage_flags;
mod table;
mod target;
mod transfer_flags;
mod vm_flags;

use std::env;
use std::process::ExitCode;

use firesteel_proto::agent::FailureKind;

use crate::target::engine;

fn main() -> ExitCode {
    if let Some(code) = firesteel_firecracker::role(env::args_os()) {
        return code;
    }
    let first = env::args_os().nth(1).unwrap_or_default();
    let result = match firesteel_engine::role(&first) {
        Some(played) => played.map(|()| ExitCode::SUCCESS),
        None => match commands::Cli::read() {
            Ok(cli) => cli.run(),
            // Here the usual code for a wrong flag would pass for the command's own.
            Err(error) if error.use_stderr() && passes_on_a_code() => {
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

/// Whether the command, after any flags for all commands, is one that exits as a process in a VM has.
fn passes_on_a_code() -> bool {
    let mut words = env::args_os().skip(1);
    while let Some(word) = words.next() {
        match word.to_str().unwrap_or_default() {
            "-H" | "--host" | "--tenant" => drop(words.next()),
            word if !word.starts_with('-') => return ["run", "repo", "exec"].contains(&word),
            _ => {}
        }
    }
    false
}
