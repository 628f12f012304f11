//! `firesteel store`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use firesteel_engine::{Pruned, StoreSettings, Stored, StoredKind};
use firesteel_proto::ByteSize;
use serde_json::{Value, json};

use crate::{listing, outcome, target};

/// Manage the object store, which keeps snapshots, templates, volumes and sleeping VMs for any host
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Choose the store, with the AWS_* variables that are set now
    Set {
        /// How much this host keeps of what it has fetched
        #[arg(long, value_name = "SIZE", default_value_t = StoreSettings::CACHE)]
        cache: ByteSize,
        /// s3://BUCKET[/PREFIX], or a folder's absolute path
        url: String,
    },
    /// Print the URL of the store
    Url,
    /// Stop using the store. What it has stays there
    Unset,
    /// List what the store has
    Ls(listing::Form),
    /// Remove things from the store. `prune` then frees their room
    Rm {
        /// Remove a VM too, though no copy of it can then be woken
        #[arg(short, long)]
        force: bool,
        /// snapshot, template, volume or vm
        kind: StoredKind,
        /// Names, or the ids of VMs
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Delete the chunks that nothing uses. Other hosts can push and pull meanwhile
    Prune {
        /// Give up on hosts that began to fetch something longer ago than this, and never finished
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        unpin_after: Option<Duration>,
    },
}

pub fn set(url: String, cache: ByteSize) -> Result<()> {
    let home = home()?;
    firesteel_platform::create_folder(&home)?;
    StoreSettings::new(url, cache).save(&home)
}

fn home() -> Result<std::path::PathBuf> {
    target::require_here().and_then(|()| firesteel_host::home())
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Set { cache, url } => set(url, cache).map(|()| ExitCode::SUCCESS),
        Action::Url => listing::print_lines([StoreSettings::required(&home()?)?.url].into_iter()),
        Action::Unset => StoreSettings::remove(&home()?).map(|()| ExitCode::SUCCESS),
        Action::Ls(form) => form.print(
            &crate::engine()?.stored(None)?,
            object,
            ["NAME", "KIND", "STORED", "VM"],
            row,
        ),
        Action::Rm { force, kind, names } => {
            outcome::change_each(&names, |engine, name| engine.remove_stored(kind, name, force))
        }
        Action::Prune { unpin_after } => {
            let Pruned { chunks, size, pins } = crate::engine()?.prune_store(unpin_after)?;
            if pins > 0 {
                eprintln!("Kept {pins} layers that hosts are still fetching");
            }
            listing::print(&format!("Deleted {chunks} chunks, {size}\n"))
        }
    }
}

fn object(Stored { kind, name, created, vm, .. }: &Stored) -> Value {
    let vm = vm.as_ref().map(|it| json!({ "name": it.name, "free": it.is_free }));
    json!({ "name": name, "kind": kind, "stored": listing::time(*created), "vm": vm })
}

fn row(Stored { kind, name, created, vm, .. }: &Stored) -> [String; 4] {
    let vm = vm.as_ref().map_or("-".into(), |it| {
        format!("{} ({})", it.name, if it.is_free { "free" } else { "on a host" })
    });
    [name.clone(), kind.to_string(), format!("{} ago", listing::age(*created)), vm]
}
