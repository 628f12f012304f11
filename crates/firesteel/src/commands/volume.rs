//! `firesteel volume`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use firesteel_engine::{DEFAULT_VOLUME_SIZE, Engine, StoredKind, VolumeDetails, VolumeSource};
use firesteel_proto::ByteSize;

use crate::transfer_flags::{Pull, Push};
use crate::{listing, outcome};

const SOURCE: &str = "NAME|VM:MOUNT";

/// Manage named volumes, which outlive VMs
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make an empty volume. `run -v` makes one too, if it is missing
    Create {
        /// How much it holds. Only what is written takes room on the host
        #[arg(long, default_value_t = DEFAULT_VOLUME_SIZE)]
        size: ByteSize,
        /// A name for the volume
        name: String,
    },
    /// List volumes
    Ls(listing::Form),
    /// Print all that is known of volumes, as a JSON array
    Inspect(Names),
    /// Remove volumes that no VM has
    Rm(Names),
    /// Make a volume larger, even while it is in use
    Grow {
        /// The name of a volume
        name: String,
        /// Its new size
        size: ByteSize,
    },
    /// Make a volume that starts with another's content, at once and even while that is in use
    Clone {
        /// A volume's name, or a VM and where it has the volume
        #[arg(value_name = SOURCE, value_parser = source)]
        source: VolumeSource,
        /// A name for the new volume
        name: String,
    },
    /// Write a volume as a sparse ext4 image, even while it is in use
    Export {
        /// The image to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// A volume's name, or a VM and where it has the volume
        #[arg(value_name = SOURCE, value_parser = source)]
        source: VolumeSource,
    },
    /// Back a volume up to the object store, even while it is in use. Only what that lacks is sent
    Push(Push),
    /// Make a volume of a backup in the object store
    Pull(Pull),
    /// Make a volume of an ext4 image
    Import {
        /// The image to read
        #[arg(short, long, value_name = "FILE")]
        input: PathBuf,
        /// A name for the volume
        name: String,
    },
}

#[derive(clap::Args)]
struct Names {
    /// Names of volumes
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

fn source(text: &str) -> Result<VolumeSource> {
    Ok(match text.split_once(':') {
        Some((vm, target)) => VolumeSource::Mounted { vm: vm.into(), target: target.into() },
        None => VolumeSource::Named(text.into()),
    })
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create { size, name } => {
            outcome::change_each(&[name], |engine, name| engine.create_volume(name, size))
        }
        Action::Ls(form) => {
            let heading = ["NAME", "CAPACITY", "SIZE", "UNSHARED", "WRITER", "CREATED"];
            form.print(&crate::engine()?.volumes()?, listing::volume, heading, row)
        }
        Action::Inspect(Names { names }) => {
            let all = crate::engine()?.volumes()?;
            let find = |name: &String| {
                let found = all.iter().find(|volume| volume.name == *name).map(listing::volume);
                found.with_context(|| format!("there is no volume {name}"))
            };
            listing::print_json(names.iter().map(find).collect::<Result<Vec<_>>>()?)
        }
        Action::Rm(Names { names }) => outcome::change_each(&names, Engine::remove_volume),
        Action::Grow { name, size } => {
            outcome::change_each(&[name], |engine, name| engine.grow_volume(name, size))
        }
        Action::Clone { source, name } => {
            outcome::change_each(&[name], |engine, name| engine.clone_volume(source.clone(), name))
        }
        Action::Export { output, source } => {
            crate::engine()?.export_volume(source, &output).map(|()| ExitCode::SUCCESS)
        }
        Action::Push(flags) => flags.run(StoredKind::Volume),
        Action::Pull(flags) => flags.run(StoredKind::Volume),
        Action::Import { input, name } => {
            outcome::change_each(&[name], |engine, name| engine.import_volume(&input, name))
        }
    }
}

fn row(
    VolumeDetails { name, created, capacity, files, writer, .. }: &VolumeDetails,
) -> [String; 6] {
    let [capacity, size, unique] = [capacity, &files.size, &files.unique].map(ToString::to_string);
    let created = format!("{} ago", listing::age(*created));
    [name.clone(), capacity, size, unique, writer.clone().unwrap_or("-".into()), created]
}
