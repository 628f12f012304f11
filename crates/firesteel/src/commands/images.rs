//! `firesteel images`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use firesteel_image::{Listing, Reference};
use firesteel_proto::ByteSize;
use serde_json::{Value, json};

use crate::images::store;

/// List images
#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array with one object for each image
    #[arg(long)]
    json: bool,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut images: Vec<Listing> = crate::target::server()
        .map_or_else(|| store()?.list(), |server| server.list("/v1/images"))?;
    images.sort_by(|a, b| (&b.created, &a.names).cmp(&(&a.created, &b.names)));
    let text = if args.json {
        format!("{:#}\n", Value::from_iter(images.iter().map(object)))
    } else if args.quiet {
        images.iter().map(|image| image.id.short() + "\n").collect()
    } else {
        let heading = ["REPOSITORY", "TAG", "IMAGE ID", "CREATED", "SIZE"].map(String::from);
        crate::table::render(&Vec::from_iter(
            [heading].into_iter().chain(images.iter().flat_map(rows)),
        ))
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn object(image: &Listing) -> Value {
    let names = Vec::from_iter(image.names.iter().map(Reference::to_string));
    json!({ "id": image.id, "names": names, "created": image.created, "size": image.size })
}

fn rows(image: &Listing) -> Vec<[String; 5]> {
    const NONE: &str = "<none>";
    let day = image.created.as_ref().and_then(|time| time.get(..10)).unwrap_or("-");
    let row = |name: Option<&Reference>| {
        [
            name.map_or(NONE.to_owned(), Reference::repository),
            name.and_then(Reference::tag).unwrap_or(NONE).to_owned(),
            image.id.short(),
            day.escape_debug().to_string(),
            ByteSize(image.size).to_string(),
        ]
    };
    if image.names.is_empty() {
        vec![row(None)]
    } else {
        image.names.iter().map(Some).map(row).collect()
    }
}
