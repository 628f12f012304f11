//! `firesteel save`

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::images::store;

/// Save images as a tar that is both a Docker archive and an OCI layout
#[derive(clap::Args)]
pub struct Args {
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Names or ids
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let write = |output: &mut dyn io::Write| match (crate::target::server(), &args.images[..]) {
        (None, images) => store()?.save(images, output),
        (Some(server), [image]) => crate::remote::pour(
            server.download(&format!("/v1/images/{}/archive", firesteel_server::escape(image)))?,
            output,
        ),
        _ => bail!("a server saves one image at a time"),
    };
    match &args.output {
        Some(path) if path.as_os_str() != "-" && crate::target::server().is_some() => {
            firesteel_image::write_file(path, write)?
        }
        Some(path) if path.as_os_str() != "-" => store()?.save_to(&args.images, path)?,
        _ if io::stdout().is_terminal() => bail!("give a file with -o, or redirect the output"),
        _ => write(&mut crate::stdio::raw_stdout()?)?,
    }
    Ok(ExitCode::SUCCESS)
}
