//! `firesteel ps`

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::{Record, Status};

use crate::labels::Filters;
use crate::listing::{self, age};

const COMMAND_WIDTH: usize = 24;
const MOST_PORTS: usize = 3;

/// List VMs that are running, paused or asleep
#[derive(clap::Args)]
pub struct Args {
    /// List those that are stopped too
    #[arg(short, long)]
    all: bool,
    /// Print a JSON array with one object for each VM
    #[arg(long)]
    json: bool,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut vms = crate::engine()?.list()?;
    vms.retain(|vm| (args.all || vm.goes_on()) && args.filters.accept(vm));
    if args.json {
        listing::print_json(vms.iter().map(listing::vm))
    } else if args.quiet {
        listing::print_lines(vms.iter().map(|vm| &vm.id))
    } else {
        listing::print_table(
            ["ID", "IMAGE", "COMMAND", "CREATED", "STATUS", "PORTS", "NAME"],
            vms.iter().map(row),
        )
    }
}

pub fn row(vm: &Record) -> [String; 7] {
    let mut command: Vec<char> = vm.spec.command.argv.join(" ").escape_debug().collect();
    if command.len() > COMMAND_WIDTH {
        command.splice(COMMAND_WIDTH - 1.., ['…']);
    }
    let status = match &vm.status {
        _ if let Some(url) = &vm.remarks.moving_to => format!("Moving to {url}"),
        _ if let Some(reason) = &vm.remarks.held => {
            format!("Paused ({})", reason.split(':').next().unwrap_or_default())
        }
        Status::Created => "Created".into(),
        Status::Running if let Some(health) = &vm.health => {
            format!("Up {} ({})", age(vm.since), health.name())
        }
        Status::Running => format!("Up {}", age(vm.since)),
        Status::Paused => format!("Paused {}", age(vm.since)),
        Status::Asleep => format!("Asleep {}", age(vm.since)),
        Status::Stopped(ending) if vm.goes_on() => {
            format!("Restarting ({}) {} ago", ending.code, age(vm.since))
        }
        Status::Stopped(ending) => format!("Exited ({}) {} ago", ending.code, age(vm.since)),
    };
    let (image, created) = (vm.spec.image.name.clone(), format!("{} ago", age(vm.created)));
    let mut ports = Vec::from_iter(listing::live_ports(vm).iter().map(|port| {
        format!("{}->{}/{}", SocketAddr::new(port.address, port.host), port.guest, port.protocol)
    }));
    if ports.len() > MOST_PORTS {
        ports.splice(MOST_PORTS - 1.., ["…".into()]);
    }
    [
        vm.id.to_string(),
        image,
        String::from_iter(command),
        created,
        status,
        ports.join(", "),
        vm.name().into(),
    ]
}
