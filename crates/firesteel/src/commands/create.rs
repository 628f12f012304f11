//! `firesteel create`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::image_choice::ImageChoice;
use crate::images;
use crate::vm_flags::VmFlags;

/// Make a VM without starting it, and print its id
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    vm: VmFlags,
    #[command(flatten)]
    image: ImageChoice,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (engine, _hold) = (crate::engine()?, images::hold()?);
    writeln!(io::stdout(), "{}", engine.create(args.image.spec(&args.vm)?)?)?;
    Ok(ExitCode::SUCCESS)
}
