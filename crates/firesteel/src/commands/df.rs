//! `firesteel df`

use std::process::ExitCode;

use anyhow::Result;
use firesteel_proto::ByteSize;
use serde_json::json;

use crate::{images, listing};

/// Show the disk space that images, VMs, snapshots, volumes and the caches take
#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array with one object for each kind
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (images, usage) = (images::store()?.list()?, crate::engine()?.disk_usage()?);
    let size = ByteSize(images.iter().map(|image| image.size).sum());
    let own = [
        ("vms", usage.vms),
        ("snapshots", usage.snapshots),
        ("volumes", usage.volumes),
        ("cache", usage.cache),
    ];
    let own = own.map(|(kind, (count, share))| (kind, count, share.size, Some(share.unique)));
    let (count, built, unique) = images::store()?.steps().usage()?;
    let steps = [("build steps", count, built, Some(unique))];
    let kinds = [("images", images.len(), size, None)].into_iter().chain(own).chain(steps);
    if args.json {
        let object = |(kind, count, size, unique)| json!({ "kind": kind, "count": count, "size": size, "unique": unique });
        return listing::print_json(kinds.map(object));
    }
    let rows = kinds.map(|(kind, count, size, unique)| {
        [
            kind.into(),
            count.to_string(),
            size.to_string(),
            unique.map_or("-".into(), |size| size.to_string()),
        ]
    });
    listing::print_table(["KIND", "COUNT", "SIZE", "UNSHARED"], rows)
}
