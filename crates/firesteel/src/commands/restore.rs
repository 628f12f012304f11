//! `firesteel restore`

use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::{Original, StoredKind, Transfer, is_missing};

use crate::copy_flags::CopyFlags;

/// Start a new VM from a snapshot, and print its id
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    copy: CopyFlags,
    /// The name of a snapshot, here or in the store
    snapshot: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (engine, name) = (crate::engine()?, &args.snapshot);
    let lacks =
        || engine.spec_of(Original::Snapshot(name.clone())).is_err_and(|it| is_missing(&it));
    if engine.has_store()? && lacks() {
        let what =
            Transfer { kind: StoredKind::Snapshot, local: name.clone(), stored: name.clone() };
        // Another restore may be doing the same.
        engine.pull(what, true).or_else(|error| if lacks() { Err(error) } else { Ok(()) })?;
    }
    args.copy.start(Original::Snapshot(args.snapshot), 1)
}
