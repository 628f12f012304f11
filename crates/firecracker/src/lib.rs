//! Firecracker's API, flags and jailer, over firesteel's VMM. docs/firecracker.md lists the differences.
//!
//! The process that a tool starts plays the keeper: it serves the API and opens files, on one thread. The
//! VMM is a jailed copy of it, made when the machine starts.

mod config;
mod console;
mod faults;
mod flags;
mod http;
pub mod jailer;
mod log;
mod machine;
mod metadata;
mod metrics;
mod routes;
mod serve;
mod settings;
mod snapshot;
mod vmm;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
pub use flags::Flags;

/// The release of Firecracker whose interface this is.
const VERSION: &str = "1.17.0";
const WRONG_FLAGS: u8 = 153;

/// Plays Firecracker or its jailer, if the program's name or its first argument says so.
pub fn role(mut words: impl Iterator<Item = OsString>) -> Option<ExitCode> {
    let program = words.next()?;
    // Releases have names such as `firecracker-v1.17.0-x86_64`.
    let named = |name: &OsStr| {
        ["firecracker", "jailer"].into_iter().find(|it| name.as_bytes().starts_with(it.as_bytes()))
    };
    let name = match named(Path::new(&program).file_name()?) {
        Some(name) => name,
        None => words.next().and_then(|first| named(&first).filter(|name| first == *name))?,
    };
    let words = [name.into()].into_iter().chain(words);
    let (played, wrong_flags) = match name {
        "jailer" => (jailer::Flags::try_parse_from(words).map(jailer::run), 1),
        _ => (Flags::try_parse_from(words).map(run), WRONG_FLAGS),
    };
    Some(match played {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => {
            eprintln!("{name}: {error:#}");
            ExitCode::FAILURE
        }
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { wrong_flags.into() } else { ExitCode::SUCCESS }
        }
    })
}

pub use serve::run;

/// For `--id`.
fn instance_id(text: &str) -> Result<String, &'static str> {
    let fits = (1..=64).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    fits.then(|| text.into()).ok_or("an id has 1 to 64 letters, digits and hyphens")
}
