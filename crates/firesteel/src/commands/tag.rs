//! `firesteel tag`

use std::process::ExitCode;

use anyhow::Result;
use firesteel_server::escape;
use serde_json::{Value, json};

use crate::images::store;

/// Give an image another name
#[derive(clap::Args)]
pub struct Args {
    /// Its name or id
    image: String,
    /// The new name, such as app:1.2
    name: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match crate::target::server() {
        Some(server) => drop(server.call::<Value>(
            "POST",
            &format!("/v1/images/{}/tags", escape(&args.image)),
            &json!({ "name": args.name }),
        )?),
        None => store()?.tag(&args.image, &args.name)?,
    }
    Ok(ExitCode::SUCCESS)
}
