//! What a VM's network is to be, and what it has come to.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use firesteel_net::gateway::Refusal;
use firesteel_net::policy::{Policy, domain};
use firesteel_net::port::{MOST_PUBLISHED, Publish, Published};
use firesteel_proto::net::{Addresses, GATEWAY, TapAddress};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::calls::Kin;
use crate::snapshot::Source;
use crate::spec::check_name;

const MOST_NETWORKS: usize = 32;
const MOST_NAMES: usize = 1024;
/// Linux's limit on the name of a network device.
const LONGEST_DEVICE: usize = 15;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NetSpec {
    pub mode: NetMode,
    pub policy: Policy,
    pub ports: Vec<Publish>,
    /// Private networks, and more names for the VM on them.
    pub networks: Vec<String>,
    pub aliases: Vec<String>,
    /// What holds for one of those networks alone.
    #[serde(default)]
    pub seats: BTreeMap<String, Seat>,
    /// Lines for /etc/hosts.
    pub hosts: Vec<(String, IpAddr)>,
    /// Name servers in place of the host's.
    pub dns: Vec<SocketAddr>,
    pub search: Vec<String>,
    /// The absolute path of a socket that leads to the workload's vsock ports.
    pub vsock: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub aliases: Vec<String>,
    /// The VM does not start without it.
    pub address: Option<Ipv4Addr>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NetMode {
    /// The user-mode stack.
    #[default]
    Auto,
    None,
    /// A TAP device with NAT. The stack still serves DNS, IPv6, ports and private networks.
    Tap,
    Own(OwnTap),
}

/// The user's own TAP device, and the guest's settings for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OwnTap {
    pub device: String,
    pub address: Option<Ipv4Net>,
    pub router: Option<Ipv4Addr>,
}

/// The network cards that a machine has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Cards {
    pub tap: bool,
    pub stack: bool,
}

/// Rules to add to a policy, after those that it has have been dropped if `reset`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PolicyChanges {
    pub reset: bool,
    pub added: Policy,
}

/// What a copy has in place of its original's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NetChanges {
    /// Without any, it publishes the original's on free ports of loopback.
    pub ports: Vec<Publish>,
    /// Without any, it joins the original's.
    pub networks: Vec<String>,
    pub aliases: Vec<String>,
    pub vsock: Option<PathBuf>,
    pub tap: Option<OwnTap>,
}

/// How a VM is reached. It is kept when the VM stops, so that it can have the same again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub ports: Vec<Published>,
    pub networks: Vec<(String, Ipv4Net)>,
    pub tap: Option<TapAddress>,
    /// Since it last started, oldest first.
    pub refusals: Vec<Refusal>,
}

impl Reach {
    pub(crate) fn addresses(&self) -> Addresses {
        Addresses { tap: self.tap, private: self.networks.iter().map(|(_, own)| *own).collect() }
    }
}

impl NetMode {
    pub(crate) fn cards(&self) -> Cards {
        let tap = matches!(self, Self::Tap | Self::Own(_));
        Cards { tap, stack: matches!(self, Self::Auto | Self::Tap) }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::None => "none",
            Self::Tap | Self::Own(_) => "tap",
        }
    }
}

impl PolicyChanges {
    pub fn is_empty(&self) -> bool {
        !self.reset && self.added == Policy::default()
    }

    pub fn apply(&self, policy: &mut Policy) {
        if self.reset {
            *policy = Policy::default();
        }
        policy.extend(&self.added);
    }
}

impl NetSpec {
    pub fn check(&self) -> Result<()> {
        self.policy.check()?;
        let names = self
            .hosts
            .iter()
            .map(|(name, _)| name)
            .chain(&self.aliases)
            .chain(&self.search)
            .chain(self.seats.values().flat_map(|seat| &seat.aliases));
        ensure!(
            names.clone().count() <= MOST_NAMES,
            "a VM has at most {MOST_NAMES} hosts and aliases"
        );
        names.into_iter().try_for_each(|name| domain(name).map(drop))?;
        self.networks.iter().try_for_each(|name| check_name("network name", name))?;
        ensure!(
            self.networks.len() <= MOST_NETWORKS,
            "a VM can be on at most {MOST_NETWORKS} networks"
        );
        ensure!(
            self.ports.len() <= MOST_PUBLISHED,
            "a VM can publish at most {MOST_PUBLISHED} ports"
        );
        ensure!(self.aliases.is_empty() || !self.networks.is_empty(), "an alias needs `--network`");
        let needs_stack = [
            (!self.ports.is_empty(), "publish ports"),
            (!self.networks.is_empty(), "join a private network"),
            (self.policy != Policy::default(), "have a policy"),
        ];
        let needs_stack = needs_stack.into_iter().find_map(|(is_so, what)| is_so.then_some(what));
        match (&self.mode, needs_stack) {
            (NetMode::None, Some(what)) => bail!("a VM with `--net none` cannot {what}"),
            (NetMode::Own(_), Some(what)) => bail!("a VM on your own TAP device cannot {what}"),
            (NetMode::None, _) => {
                ensure!(
                    self.dns.is_empty() && self.search.is_empty(),
                    "a VM with `--net none` has no DNS"
                )
            }
            (NetMode::Own(OwnTap { device, address, router }), _) => {
                ensure!(
                    device.len() <= LONGEST_DEVICE,
                    "{device:?} is too long for a device's name"
                );
                ensure!(
                    router.is_none_or(|router| address.is_some_and(|own| own.contains(&router))),
                    "the gateway must be within the range of `--ip`, such as 192.168.1.5/24"
                );
                ensure!(
                    self.dns.iter().all(|server| server.port() == 53),
                    "on your own TAP device, the guest asks name servers itself, and only on port 53"
                );
            }
            (NetMode::Tap, _) => firesteel_net::tap::check_policy(&self.policy)?,
            (NetMode::Auto, _) => {}
        }
        Ok(())
    }

    /// A copy takes nothing that only one VM can have, and none of its original's callers.
    pub(crate) fn for_copy(self, changes: NetChanges) -> Result<Self> {
        let NetChanges { mut ports, mut networks, aliases, vsock, tap } = changes;
        if ports.is_empty() {
            let address = Ipv4Addr::LOCALHOST.into();
            ports.extend(self.ports.iter().map(|port| Publish { address, host: None, ..*port }));
        }
        if networks.is_empty() {
            networks.clone_from(&self.networks);
        }
        let mode = match (&self.mode, tap) {
            (NetMode::Own(_), Some(own)) => NetMode::Own(own),
            (NetMode::Own(_), None) => {
                bail!("the original is on a TAP device of yours; give the copy one with `--tap`")
            }
            (_, Some(_)) => bail!("a copy can have `--tap` only if its original has"),
            (mode, None) => mode.clone(),
        };
        Ok(Self { mode, ports, networks, aliases, vsock, seats: BTreeMap::new(), ..self })
    }

    /// A copy that is made with its peers has the names and addresses of `original`, on the networks of `kin`.
    pub(crate) fn among(&mut self, original: &Source, kin: &Kin) {
        let (old, rename) =
            (&original.spec.network, |name| kin.networks.get(name).unwrap_or(name).clone());
        self.networks = old.networks.iter().map(rename).collect();
        let seat = |name| {
            let Seat { mut aliases, address } = old.seats.get(name).cloned().unwrap_or_default();
            let had = original.standing.addresses.iter().find(|(own, _)| own == name);
            aliases.extend(
                Some(original.name.clone())
                    .filter(|it| domain(it).is_ok() && !aliases.contains(it)),
            );
            (rename(name), Seat { aliases, address: had.map(|(_, own)| own.addr()).or(address) })
        };
        (self.seats, self.aliases) = (old.networks.iter().map(seat).collect(), old.aliases.clone());
    }

    /// Drops all that opens or names anything of a host, and keeps the rules that only close.
    pub(crate) fn forget_host(&mut self) {
        let Self { mode, mut policy, .. } = std::mem::take(self);
        policy.allow_private.clear();
        let mode = if let NetMode::Own(_) = mode { NetMode::Own(OwnTap::default()) } else { mode };
        *self = Self { mode, policy, ..Self::default() };
    }

    /// The VM's own lines of /etc/hosts.
    pub(crate) fn hosts_file(&self, hostname: &str, addresses: &Addresses) -> String {
        let own = addresses.iter().next().unwrap_or(Ipv4Addr::new(127, 0, 1, 1));
        let others = self.hosts.iter().map(|(name, address)| format!("{address}\t{name}\n"));
        others.chain([format!("{own}\t{hostname}\n")]).collect()
    }

    pub(crate) fn resolver_file(&self) -> String {
        let own = self.mode.cards().stack.then(|| vec![GATEWAY.into()]);
        let servers: Vec<IpAddr> = own.unwrap_or(self.dns.iter().map(SocketAddr::ip).collect());
        let mut text =
            String::from_iter(servers.iter().map(|server| format!("nameserver {server}\n")));
        if !self.search.is_empty() {
            text += &format!("search {}\n", self.search.join(" "));
        }
        // A peer's name is then tried as it is, before the search domains.
        if !self.networks.is_empty() {
            text += "options ndots:0\n";
        }
        text
    }
}
