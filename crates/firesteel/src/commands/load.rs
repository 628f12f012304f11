//! `firesteel load`

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use firesteel_image::{Loaded, Source};

use crate::images::{show_progress, store};

/// Load images from a Docker archive, an OCI layout or a root filesystem folder
#[derive(clap::Args)]
pub struct Args {
    /// Read this archive or folder instead of standard input
    #[arg(short, long, value_name = "PATH")]
    input: Option<PathBuf>,
    /// Give the image this name instead of its own
    #[arg(short, long, value_name = "NAME")]
    tag: Option<String>,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let source = match &args.input {
        Some(path) if path.as_os_str() != "-" => Source::Path(path),
        _ if io::stdin().is_terminal() => bail!("give an archive with -i, or pipe one in"),
        _ => Source::Stdin,
    };
    let name = args.tag.as_deref();
    let loaded = match crate::target::server() {
        Some(server) => Vec::from_iter(
            crate::remote::load(server, source, name)?
                .into_iter()
                .map(|it| Loaded { image: it.image, names: it.names }),
        ),
        None if args.quiet => store()?.load(source, name, &|_, _| {})?,
        None => show_progress(|progress| store()?.load(source, name, progress))?,
    };
    for Loaded { image, names } in loaded {
        if names.is_empty() {
            writeln!(io::stdout(), "Loaded image ID: {}", image.id)?;
        }
        for name in names {
            writeln!(io::stdout(), "Loaded image: {name}")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
