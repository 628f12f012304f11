//! The flags that describe a VM's network.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use firesteel_engine::spelling::{host, name_server};
use firesteel_engine::{NetChanges, NetMode, NetSpec, OwnTap, PolicyChanges};
use firesteel_image::Settings;
use firesteel_net::policy::{Policy, Rule};
use firesteel_net::port::Publish;
use ipnet::Ipv4Net;

/// For a new VM.
#[derive(clap::Args)]
pub struct NetworkFlags {
    /// How the VM reaches the outside [default: auto]
    #[arg(long, value_name = "MODE", conflicts_with = "tap")]
    net: Option<Mode>,
    #[command(flatten)]
    own: OwnFlags,
    /// Publish each port that the image exposes, on a free port of loopback
    #[arg(short = 'P', long)]
    publish_all: bool,
    #[command(flatten)]
    pub outlook: OutlookFlags,
}

/// What a guest may reach, and how it finds that.
#[derive(clap::Args)]
pub struct OutlookFlags {
    #[command(flatten)]
    rules: RuleFlags,
    /// Add a line to /etc/hosts; `host-gateway` is the address of host.firesteel.internal
    #[arg(long, value_name = "NAME:ADDRESS", value_parser = host)]
    add_host: Vec<(String, IpAddr)>,
    /// Ask this name server in place of the host's
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = name_server)]
    dns: Vec<SocketAddr>,
    /// Try short names in this domain; `.` for none [default: the host's]
    #[arg(long, value_name = "DOMAIN")]
    dns_search: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// A user-mode stack, which needs no root
    Auto,
    /// No network card
    None,
    /// A TAP device with NAT, as root
    Tap,
}

/// What no two VMs share, and so what a copy takes too.
#[derive(clap::Args)]
pub struct OwnFlags {
    /// Publish a port or a range, on loopback unless an address is given
    #[arg(short, long, value_name = "[ADDR:][HOST:]GUEST[/udp]", value_parser = ports)]
    publish: Vec<Box<[Publish]>>,
    /// Join a private network
    #[arg(long, value_name = "NAME")]
    network: Vec<String>,
    /// One more name for the VM on its private networks
    #[arg(long, value_name = "NAME")]
    network_alias: Vec<String>,
    /// Use this TAP device of your own, to which no policy applies
    #[arg(long, value_name = "DEVICE")]
    tap: Option<String>,
    /// The guest's address on that device, such as 192.168.1.5/24
    #[arg(long, value_name = "CIDR", requires = "tap")]
    ip: Option<Ipv4Net>,
    /// The guest's router on that device
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    gateway: Option<Ipv4Addr>,
    /// Listen here for callers of the workload's vsock ports, who first send `CONNECT PORT`
    #[arg(long, value_name = "PATH")]
    vsock: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct RuleFlags {
    /// Close the internet but for this HOST, *.DOMAIN or CIDR, each with an optional :PORT
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = rule)]
    allow_only: Vec<Rule>,
    /// Open a private CIDR[:PORT], or host:PORT for a port of host.firesteel.internal
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = rule)]
    allow_private: Vec<Rule>,
    /// Close this, whatever else allows it; `:PORT` closes a port everywhere
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = rule)]
    deny: Vec<Rule>,
}

/// For a VM that has a policy already.
#[derive(clap::Args)]
pub struct PolicyFlags {
    #[command(flatten)]
    rules: RuleFlags,
    /// Drop the rules that it has, before any are added
    #[arg(long)]
    reset_policy: bool,
}

fn ports(text: &str) -> Result<Box<[Publish]>> {
    Publish::parse(text).map(Vec::into)
}

fn rule(text: &str) -> Result<Rule> {
    text.trim().parse()
}

impl RuleFlags {
    pub fn policy(&self) -> Policy {
        let Self { allow_only, allow_private, deny } = self;
        let [allow_only, allow_private, deny] = [allow_only, allow_private, deny].map(Vec::clone);
        Policy { allow_only, allow_private, deny }
    }
}

impl PolicyFlags {
    pub fn changes(&self) -> PolicyChanges {
        PolicyChanges { reset: self.reset_policy, added: self.rules.policy() }
    }
}

impl OwnFlags {
    pub fn changes(&self) -> Result<NetChanges> {
        let tap = |device| OwnTap { device, address: self.ip, router: self.gateway };
        Ok(NetChanges {
            ports: self.publish.concat(),
            networks: self.network.clone(),
            aliases: self.network_alias.clone(),
            vsock: self.vsock.as_ref().map(std::path::absolute).transpose()?,
            tap: self.tap.clone().map(tap),
        })
    }
}

impl NetworkFlags {
    pub fn spec(&self, image: &Settings) -> Result<NetSpec> {
        let NetChanges { mut ports, mut networks, aliases, vsock, tap } = self.own.changes()?;
        for exposed in image.exposed_ports.keys().filter(|_| self.publish_all) {
            // Otherwise an image could choose the address to listen on.
            ensure!(!exposed.contains(':'), "the image exposes {exposed:?}, which is no port");
            let mut more = Publish::parse(exposed).context("the image exposes an unusable port")?;
            more.retain(|new| {
                !ports.iter().any(|p| (p.guest, p.protocol) == (new.guest, new.protocol))
            });
            ports.extend(more);
        }
        let mut mode = self.net;
        // Docker's spelling.
        if networks == ["none"] && mode.is_none() && tap.is_none() {
            (mode, networks) = (Some(Mode::None), Vec::new());
        }
        let mode = match mode {
            None | Some(Mode::Auto) => tap.map_or(NetMode::Auto, NetMode::Own),
            Some(Mode::None) => NetMode::None,
            Some(Mode::Tap) => NetMode::Tap,
        };
        Ok(NetSpec { ports, networks, aliases, vsock, ..self.outlook.spec(mode) })
    }
}

impl OutlookFlags {
    pub fn spec(&self, mode: NetMode) -> NetSpec {
        let search = match self.dns_search.is_empty()
            && mode != NetMode::None
            && crate::target::server().is_none()
        {
            true => firesteel_net::gateway::search_domains(),
            false => self.dns_search.iter().filter(|domain| *domain != ".").cloned().collect(),
        };
        let (policy, hosts, dns) = (self.rules.policy(), self.add_host.clone(), self.dns.clone());
        NetSpec { mode, policy, hosts, dns, search, ..NetSpec::default() }
    }
}
