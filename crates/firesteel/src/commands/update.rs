//! `firesteel update`

use std::process::ExitCode;

use anyhow::Result;
use firesteel_engine::Update;
use firesteel_proto::ByteSize;

use crate::network_flags::PolicyFlags;
use crate::outcome;
use crate::rate_flags::RateFlags;

const CHANGES: [&str; 12] = [
    "memory",
    "cpus",
    "balloon",
    "disk_bps",
    "disk_iops",
    "rng_bps",
    "net_bps",
    "net_pps",
    "allow_only",
    "allow_private",
    "deny",
    "reset_policy",
];

/// Change the memory, vCPUs, rate limits or network policy of VMs, while they run or for their next start
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("changes").required(true).multiple(true).args(CHANGES))]
pub struct Args {
    /// RAM; a running VM can gain up to 64g over what it booted with
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// The number of vCPUs; for a running VM, up to its --max-cpus
    #[arg(long, value_name = "COUNT")]
    cpus: Option<u8>,
    /// How much of its RAM the guest is to leave to the host; 0 gives it all back
    #[arg(long, value_name = "SIZE")]
    balloon: Option<ByteSize>,
    #[command(flatten)]
    rates: RateFlags,
    #[command(flatten)]
    policy: PolicyFlags,
    /// Names or ids
    #[arg(required = true, value_name = "VM")]
    vms: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { memory, cpus: vcpus, balloon, rates, policy, vms } = args;
    let update = Update {
        vcpus,
        memory,
        balloon,
        rates: rates.changes(),
        policy: policy.changes(),
        ..Update::default()
    };
    outcome::change_each(&vms, |engine, vm| engine.update(vm, update.clone()))
}
