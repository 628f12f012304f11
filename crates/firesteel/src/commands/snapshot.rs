//! `firesteel snapshot`

use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use firesteel_engine::{Engine, SnapshotDetails, StoredKind};

use crate::images::store;
use crate::transfer_flags::{Pull, Push};
use crate::{listing, outcome, stdio};

/// Save VMs, and manage what has been saved
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Save a VM's RAM, vCPUs, devices and disk as of one instant. The VM carries on
    Create {
        /// A name or an id
        vm: String,
        /// A name for the snapshot
        name: String,
    },
    /// List snapshots
    Ls(listing::Form),
    /// Print all that is known of snapshots, as a JSON array
    Inspect {
        /// Names of snapshots
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Write a snapshot and its image as one compressed, checksummed file
    Export {
        /// Write to this file instead of standard output
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// The name of a snapshot
        name: String,
    },
    /// Add the snapshot in a file that `export` wrote, and print its name
    Import {
        /// Read this file instead of standard input
        #[arg(short, long, value_name = "FILE")]
        input: Option<PathBuf>,
        /// A name for the snapshot [default: the one that it had]
        name: Option<String>,
    },
    /// Copy a snapshot and its image to the object store. Only what that lacks is sent
    Push(Push),
    /// Copy a snapshot and its image from the object store
    Pull(Pull),
    /// Remove snapshots. The VMs that came from them are not affected
    Rm {
        /// Names of snapshots
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create { vm, name } => {
            outcome::change_each(&[name], |engine, name| engine.create_snapshot(&vm, name))
        }
        Action::Ls(form) => {
            let heading = ["NAME", "VM", "IMAGE", "HOLDS", "CREATED", "SIZE", "UNSHARED"];
            form.print(&crate::engine()?.snapshots()?, listing::snapshot, heading, row)
        }
        Action::Inspect { names } => {
            let all = crate::engine()?.snapshots()?;
            let find = |name: &String| {
                let found =
                    all.iter().find(|snapshot| snapshot.name == *name).map(listing::snapshot);
                found.with_context(|| format!("there is no snapshot {name}"))
            };
            listing::print_json(names.iter().map(find).collect::<Result<Vec<_>>>()?)
        }
        Action::Export { output, name } => export(&name, output),
        Action::Import { input, name } => import(input, name.as_deref()),
        Action::Push(flags) => flags.run(StoredKind::Snapshot),
        Action::Pull(flags) => flags.run(StoredKind::Snapshot),
        Action::Rm { names } => outcome::change_each(&names, Engine::remove_snapshot),
    }
}

fn export(name: &str, path: Option<PathBuf>) -> Result<ExitCode> {
    let write = |output: &mut dyn Write| crate::engine()?.export_snapshot(&store()?, name, output);
    match path.filter(|path| path.as_os_str() != "-") {
        Some(path) => firesteel_image::write_file(&path, write)
            .with_context(|| format!("cannot export to {}", path.display()))?,
        None if io::stdout().is_terminal() => bail!("give a file with -o, or redirect the output"),
        None => write(&mut stdio::raw_stdout()?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn import(path: Option<PathBuf>, name: Option<&str>) -> Result<ExitCode> {
    let (input, source): (Box<dyn Read + Send>, _) =
        match path.filter(|path| path.as_os_str() != "-") {
            Some(path) => (Box::new(fs_err::File::open(&path)?), path.display().to_string()),
            None if io::stdin().is_terminal() => bail!("give a file with -i, or pipe one in"),
            None => (Box::new(io::stdin()), "from standard input".into()),
        };
    let name = crate::engine()?.import_snapshot(&store()?, input, name);
    writeln!(io::stdout(), "{}", name.with_context(|| format!("cannot import {source}"))?)?;
    Ok(ExitCode::SUCCESS)
}

fn row(SnapshotDetails { name, manifest, files }: &SnapshotDetails) -> [String; 7] {
    let (vm, image) =
        manifest.source.clone().map(|vm| (vm.name, vm.spec.image.name)).unwrap_or_default();
    let holds = if manifest.has_memory() { "memory and disk" } else { "disk" };
    let created = format!("{} ago", listing::age(manifest.created));
    [
        name.clone(),
        vm,
        image,
        holds.into(),
        created,
        files.size.to_string(),
        files.unique.to_string(),
    ]
}
