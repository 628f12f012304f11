//! VMs, snapshots, networks and volumes as the commands print them. The JSON here is part of the interface.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::Result;
use firesteel_engine::{
    Details, Health, NetworkDetails, Record, SnapshotDetails, Status, VmSpec, VolumeDetails,
};
use firesteel_net::gateway::Refusal;
use firesteel_net::port::Published;
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Form {
    /// Print a JSON array with one object for each
    #[arg(long)]
    json: bool,
    /// Print only names
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

impl Form {
    /// Each row starts with its name.
    pub fn print<T, const N: usize>(
        &self,
        all: &[T],
        object: fn(&T) -> Value,
        heading: [&str; N],
        row: fn(&T) -> [String; N],
    ) -> Result<ExitCode> {
        match self {
            Self { json: true, .. } => print_json(all.iter().map(object)),
            Self { quiet: true, .. } => print_lines(all.iter().map(|it| row(it)[0].clone())),
            _ => print_table(heading, all.iter().map(row)),
        }
    }
}

pub fn print(text: &str) -> Result<ExitCode> {
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

pub fn print_json(objects: impl IntoIterator<Item = Value>) -> Result<ExitCode> {
    print(&format!("{:#}\n", Value::from_iter(objects)))
}

pub fn print_table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<ExitCode> {
    print(&crate::table::render(&Vec::from_iter(
        [heading.map(String::from)].into_iter().chain(rows),
    )))
}

pub fn print_lines(lines: impl Iterator<Item = impl std::fmt::Display>) -> Result<ExitCode> {
    print(&String::from_iter(lines.map(|line| format!("{line}\n"))))
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn joined<const N: usize>(objects: [Value; N]) -> Value {
    let fields =
        objects.into_iter().flat_map(|mut object| object.as_object_mut().map(std::mem::take));
    Value::Object(fields.flatten().collect())
}

fn spec(spec: &VmSpec) -> Value {
    json!({
        "image": spec.image.name,
        "image_id": spec.image.id,
        "command": spec.command.argv,
        "labels": spec.labels,
        "cpus": spec.vcpus,
        "memory": spec.memory,
        "balloon": spec.balloon,
        "disk": spec.disk,
    })
}

pub fn vm(vm: &Record) -> Value {
    let own = json!({
        "id": vm.id,
        "name": vm.name(),
        "created": time(vm.created),
        "status": vm.status.name(),
        "since": time(vm.since),
        "paused_because": vm.remarks.held,
        "moving_to": vm.remarks.moving_to,
        "in_store": vm.remarks.is_stowed,
        "exit": if let Status::Stopped(ending) = &vm.status { Some(ending) } else { None },
        "health": vm.health.as_ref().map(Health::name),
        "restarts": vm.restarts.count,
        "restarting": vm.restarts.is_pending(),
        "origin": vm.origin,
        "ports": Value::from_iter(live_ports(vm).iter().map(port)),
    });
    joined([own, spec(&vm.spec)])
}

pub fn usage(Details { record, files, usage, guest_memory, traffic }: &Details) -> Value {
    json!({
        "id": record.id,
        "name": record.name(),
        "cpu_seconds": usage.map(|usage| usage.cpu_time.as_secs_f64()),
        "host_memory": usage.map(|usage| usage.private_memory),
        "guest_memory": guest_memory,
        "net_received": traffic.map(|traffic| traffic.received),
        "net_sent": traffic.map(|traffic| traffic.sent),
        "size": files.size,
        "unique": files.unique,
    })
}

pub fn details(details: &Details) -> Value {
    let (record, command) = (&details.record, &details.record.spec.command);
    let (rates, mounts) = (record.spec.rates, &record.spec.mounts);
    let own = json!({
        "hostname": record.hostname(),
        "env": command.env,
        "workdir": command.workdir,
        "user": command.user,
        "tty": command.terminal,
        "interactive": command.stdin,
        "timeout_seconds": command.timeout.map(|timeout| timeout.as_secs_f64()),
        "stop_signal": record.spec.stop_signal,
        "remove": record.spec.remove,
        "restart": record.spec.restart,
        "health_command": record.spec.health.as_ref().map(|check| &check.argv),
        "health_failure": if let Some(Health::Unhealthy(cause)) = &record.health { Some(cause) } else { None },
        "ulimits": command.ulimits,
        "sysctls": record.spec.sysctls,
        "kernel": record.spec.kernel,
        "jailer": record.spec.jailer,
        "disk_bps": rates.disk.bytes,
        "disk_iops": rates.disk.requests,
        "rng_bps": rates.rng.bytes,
        "net_bps": rates.net.bytes,
        "net_pps": rates.net.requests,
        "network": connectivity(record),
        "code_disks": mounts.disks,
        "volumes": mounts.volumes,
        "shares": mounts.shares,
        "drives": mounts.drives,
        "tmpfs": serde_json::Map::from_iter(mounts.tmpfs.iter().map(|(at, it)| (at.clone(), json!(it)))),
        "read_only": mounts.read_only_root,
        "shm_size": mounts.shm_size,
        "keeper_pid": details.usage.map(|usage| usage.keeper_pid),
        "vmm_pid": details.usage.map(|usage| usage.vmm_pid),
    });
    joined([vm(record), usage(details), own])
}

pub fn live_ports(vm: &Record) -> &[Published] {
    if vm.is_live() { &vm.reach.ports } else { &[] }
}

pub fn port(Published { address, host, guest, protocol }: &Published) -> Value {
    json!({ "address": address, "host": host, "guest": guest, "protocol": protocol })
}

fn connectivity(vm: &Record) -> Value {
    let (spec, reach) = (&vm.spec.network, vm.is_live().then_some(&vm.reach));
    let address = |name: &String| reach?.networks.iter().find(|(own, _)| own == name).map(|n| n.1);
    let networks =
        spec.networks.iter().map(|name| json!({ "name": name, "address": address(name) }));
    let tap = reach.and_then(|reach| reach.tap).map(|tap| {
        let mac = tap.mac.map(|byte| format!("{byte:02x}")).join(":");
        json!({ "address": tap.address, "gateway": tap.router, "mac": mac })
    });
    json!({
        "mode": spec.mode.name(),
        "allow_only": spec.policy.allow_only,
        "allow_private": spec.policy.allow_private,
        "deny": spec.policy.deny,
        "networks": Value::from_iter(networks),
        "aliases": spec.aliases,
        "hosts": Value::from_iter(spec.hosts.iter().map(|(name, at)| format!("{name}:{at}"))),
        "dns": spec.dns,
        "dns_search": spec.search,
        "tap": tap,
        "vsock": spec.vsock,
    })
}

pub fn refusal(Refusal { protocol, destination, name, objection, count, last }: &Refusal) -> Value {
    json!({
        "protocol": protocol,
        "destination": destination,
        "name": name,
        "reason": objection.reason,
        "allowed_by": objection.remedy,
        "count": count,
        "last": time(*last),
    })
}

pub fn network(NetworkDetails { name, network, vms }: &NetworkDetails) -> Value {
    json!({ "name": name, "subnet": network.subnet, "created": time(network.created), "vms": vms })
}

pub fn volume(
    VolumeDetails { name, created, capacity, files, vms, writer }: &VolumeDetails,
) -> Value {
    json!({
        "name": name,
        "created": time(*created),
        "capacity": capacity,
        "size": files.size,
        "unique": files.unique,
        "vms": vms,
        "writer": writer,
    })
}

pub fn snapshot(SnapshotDetails { name, manifest, files }: &SnapshotDetails) -> Value {
    let own = json!({
        "name": name,
        "created": time(manifest.created),
        "vm": manifest.source.as_ref().map(|vm| &vm.name),
        "has_memory": manifest.has_memory(),
        "size": files.size,
        "unique": files.unique,
    });
    joined([own, manifest.source.as_ref().map(|vm| spec(&vm.spec)).unwrap_or_default()])
}

/// How long ago, in the largest unit that fits.
pub fn age(since: SystemTime) -> String {
    let seconds = since.elapsed().unwrap_or_default().as_secs();
    let units = [(86400, "day"), (3600, "hour"), (60, "minute")];
    let (size, unit) =
        units.into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, "second"));
    let count = seconds / size;
    format!("{count} {unit}{}", if count == 1 { "" } else { "s" })
}
