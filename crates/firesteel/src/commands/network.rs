//! `firesteel network`

use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::{Engine, NetworkDetails};
use ipnet::Ipv4Net;

use crate::{listing, outcome};

/// Manage private networks, on which VMs reach each other by name
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a private network
    Create {
        /// Its addresses [default: a free /20 of 10.192.0.0/10]
        #[arg(long, value_name = "CIDR")]
        subnet: Option<Ipv4Net>,
        /// A name for the network
        name: String,
    },
    /// List private networks
    Ls(listing::Form),
    /// Remove private networks that no VM is running or asleep on
    Rm {
        /// Names of networks
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create { subnet, name } => {
            outcome::change_each(&[name], |engine, name| engine.create_network(name, subnet))
        }
        Action::Ls(form) => form.print(
            &crate::engine()?.networks()?,
            listing::network,
            ["NAME", "SUBNET", "VMS", "CREATED"],
            row,
        ),
        Action::Rm { names } => outcome::change_each(&names, Engine::remove_network),
    }
}

fn row(NetworkDetails { name, network, vms }: &NetworkDetails) -> [String; 4] {
    let created = format!("{} ago", listing::age(network.created));
    [name.clone(), network.subnet.to_string(), vms.len().to_string(), created]
}
