//! `firesteel rmi`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::images::store;
use crate::outcome;

/// Remove names, and images that have no name left
#[derive(clap::Args)]
pub struct Args {
    /// Remove all the names of an id, and names of images that VMs use
    #[arg(short, long)]
    force: bool,
    /// Names or ids
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    Ok(outcome::for_each(&args.images, |image| {
        let removed = match crate::target::server() {
            Some(server) => server.call(
                "DELETE",
                &format!("/v1/images/{}?force={}", firesteel_server::escape(image), args.force),
                &(),
            )?,
            None => crate::engine()?.remove_image(&store()?, image, args.force)?,
        };
        for name in removed.untagged {
            writeln!(io::stdout(), "Untagged: {name}")?;
        }
        if let Some(id) = removed.deleted {
            writeln!(io::stdout(), "Deleted: {id}")?;
        }
        Ok(())
    }))
}
