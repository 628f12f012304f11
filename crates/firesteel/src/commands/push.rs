//! `firesteel push`

use std::process::ExitCode;

use anyhow::Result;
use firesteel_image::Reference;

use crate::images::{show_progress, store};
use crate::listing;

/// Upload an image to the registry in its name, and print its name by digest there
#[derive(clap::Args)]
pub struct Args {
    /// Such as registry.example.com/team/app:1; `firesteel tag` gives an image that name
    name: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let digest = show_progress(|progress| store()?.push(&args.name, progress))?;
    listing::print_lines(
        [format!("{}@{digest}", args.name.parse::<Reference>()?.repository())].iter(),
    )
}
