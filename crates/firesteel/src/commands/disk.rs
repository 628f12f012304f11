//! `firesteel disk`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::{DiskChange, Update};

use crate::mount_flags::{DISK_FORM, DiskFlag};
use crate::outcome;

/// Pack code disks, and change those of a VM, while it runs or for its next start
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Pack a folder as an EROFS image, without what its .firesteelignore or .dockerignore names
    Pack {
        /// The folder
        folder: PathBuf,
        /// The image to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Mount one more code disk
    Attach(Placement),
    /// Replace a code disk in one step. Open files keep the old one
    Swap(Placement),
    /// Unmount a code disk that no process is using
    Detach {
        /// A name or an id
        vm: String,
        /// Where the disk is mounted
        mount: String,
    },
}

#[derive(clap::Args)]
struct Placement {
    /// A name or an id
    vm: String,
    /// An ext4 or EROFS image, or a folder, and where to mount it; read-only unless `rw`
    #[arg(value_name = DISK_FORM)]
    disk: DiskFlag,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (vm, change) = match args.action {
        Action::Pack { folder, output } => {
            return firesteel_image::pack_disk(&folder, &output).map(|()| ExitCode::SUCCESS);
        }
        Action::Attach(Placement { vm, disk }) => (vm, DiskChange::Attach(disk.store()?)),
        Action::Swap(Placement { vm, disk }) => (vm, DiskChange::Swap(disk.store()?)),
        Action::Detach { vm, mount } => (vm, DiskChange::Detach(mount)),
    };
    let update = Update { disks: vec![change], ..Update::default() };
    outcome::change_each(&[vm], |engine, vm| engine.update(vm, update.clone()))
}
