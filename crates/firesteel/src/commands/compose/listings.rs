//! `compose ps`, `ls`, `port` and `config`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use firesteel_engine::Status;
use firesteel_net::port::Publish;
use firesteel_stack::{Member, Stack};
use serde_json::{Value, json};

use super::{ProjectFlags, Services};
use crate::listing::{self, Form};

/// List the stack's VMs that are running, restarting, paused or asleep
#[derive(clap::Args)]
pub struct Ps {
    /// List those that are stopped too
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    form: Form,
    /// With `json`, print a line for each in Docker Compose's shape
    #[arg(long, value_parser = ["table", "json"], default_value = "table", conflicts_with_all = ["json", "quiet"])]
    format: String,
    #[command(flatten)]
    services: Services,
}

/// By Docker's names.
fn state(Member { vm, .. }: &Member) -> &'static str {
    match vm.status {
        Status::Stopped(_) if vm.goes_on() => "restarting",
        Status::Stopped(_) => "exited",
        _ => vm.status.name(),
    }
}

fn as_docker(member @ Member { vm, role }: &Member) -> Value {
    let ports = listing::live_ports(vm).iter();
    json!({
        "ID": vm.id,
        "Name": vm.name(),
        "Image": vm.spec.image.name,
        "Project": role.project,
        "Service": role.service,
        "State": state(member),
        "Health": vm.health.as_ref().map_or("", |health| health.name()),
        "ExitCode": if let Status::Stopped(ending) = &vm.status { ending.code } else { 0 },
        "Publishers": Value::from_iter(ports.map(|it| json!({ "URL": it.address, "TargetPort": it.guest, "PublishedPort": it.host, "Protocol": it.protocol }))),
    })
}

impl Ps {
    pub fn run(&self, stack: &Stack<'_>) -> Result<ExitCode> {
        let mut members = stack.members(&self.services.names)?;
        members.retain(|it| !it.role.is_helper() && (self.all || it.vm.goes_on()));
        if self.format == "json" {
            return listing::print_lines(members.iter().map(as_docker));
        }
        let row = |Member { vm, role }: &Member| {
            let [_, image, command, created, status, ports, name] = crate::commands::ps::row(vm);
            [name, image, command, role.service.clone(), created, status, ports]
        };
        self.form.print(
            &members,
            |it| listing::vm(&it.vm),
            ["NAME", "IMAGE", "COMMAND", "SERVICE", "CREATED", "STATUS", "PORTS"],
            row,
        )
    }
}

/// List the stacks that have a VM running
#[derive(clap::Args)]
pub struct Ls {
    /// List those that have none too
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    form: Form,
}

impl Ls {
    pub fn run(&self) -> Result<ExitCode> {
        let mut members = firesteel_stack::members(crate::engine()?.list()?);
        members.retain(|it| !it.role.is_helper());
        let stacks = members.chunk_by(|a, b| a.role.project == b.role.project);
        let row = |stack: &[Member]| {
            let mut counts = BTreeMap::new();
            stack.iter().for_each(|it| *counts.entry(state(it)).or_insert(0) += 1);
            let status =
                Vec::from_iter(counts.iter().map(|(state, count)| format!("{state}({count})")));
            let files =
                Vec::from_iter(stack[0].role.files.iter().map(|file| file.display().to_string()));
            [stack[0].role.project.clone(), status.join(", "), files.join(",")]
        };
        let rows = Vec::from_iter(
            stacks.filter(|it| self.all || it.iter().any(|it| it.vm.goes_on())).map(row),
        );
        let object = |[name, status, files]: &[String; 3]| json!({ "name": name, "status": status, "files": files });
        self.form.print(&rows, object, ["NAME", "STATUS", "CONFIG FILES"], Clone::clone)
    }
}

/// Print where a service's port is published
#[derive(clap::Args)]
pub struct Port {
    /// Which of the service's VMs
    #[arg(long, value_name = "NUMBER", default_value_t = 1)]
    index: usize,
    service: String,
    #[arg(value_name = "PORT[/udp]")]
    port: String,
}

impl Port {
    pub fn run(&self, stack: &Stack<'_>) -> Result<ExitCode> {
        let (member, wanted) =
            (stack.member(&self.service, self.index)?, Publish::parse(&self.port)?[0]);
        let found = listing::live_ports(&member.vm)
            .iter()
            .find(|it| (it.guest, it.protocol) == (wanted.guest, wanted.protocol));
        let found = found.with_context(|| {
            format!("the VM {} does not publish {}", member.vm.name(), self.port)
        })?;
        listing::print_lines([SocketAddr::new(found.address, found.host)].iter())
    }
}

/// Print the project as it has been read: merged, interpolated and in long forms
#[derive(clap::Args)]
pub struct Config {
    #[arg(long, value_parser = ["yaml", "json"], default_value = "yaml")]
    format: String,
    /// Print only the services' names
    #[arg(long = "services", conflicts_with = "format")]
    names_only: bool,
    /// Print nothing
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    services: Services,
}

impl Config {
    pub fn run(&self, flags: &ProjectFlags) -> Result<ExitCode> {
        let (named, project) = (&self.services.names, flags.load(&self.services.names)?);
        let services = if named.is_empty() {
            project.with_needs(&project.enabled)
        } else {
            project.with_needs(named)
        }?;
        project
            .remarks(&services)
            .iter()
            .for_each(|remark| eprintln!("firesteel: {}", remark.text));
        let config = project.config(&services);
        let text = match &*self.format {
            _ if self.quiet => String::new(),
            _ if self.names_only => services.iter().map(|name| format!("{name}\n")).collect(),
            "json" => format!("{config:#}\n"),
            _ => firesteel_compose::as_yaml(&config),
        };
        listing::print(&text)
    }
}
