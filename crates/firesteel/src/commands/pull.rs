//! `firesteel pull`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use firesteel_image::{Image, Reference, Store};

use crate::images::{show_progress, store};

/// Download an image from a registry
#[derive(clap::Args)]
pub struct Args {
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    /// Such as alpine, python:3.13 or registry.example.com/team/app@sha256:...
    name: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match crate::target::server() {
        Some(server) => crate::remote::pull(server, &args.name, false)?,
        None if args.quiet => store()?.pull(&args.name, &|_, _| {})?,
        None => with_progress(&store()?, &args.name)?,
    };
    writeln!(io::stdout(), "{}", args.name.parse::<Reference>()?.full())?;
    Ok(ExitCode::SUCCESS)
}

/// Pulls, and shows the progress on stderr.
pub fn with_progress(store: &Store, name: &str) -> Result<Image> {
    eprintln!("Pulling {}", name.parse::<Reference>()?);
    show_progress(|progress| store.pull(name, progress))
}
