//! The VMs that a project wants, given those that it has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use firesteel_engine::{NetworkDetails, Record, VmSpec};
use firesteel_image::{Digest, Hold, Image};
use ipnet::Ipv4Net;

use crate::Stack;
use crate::images::Preparer;
use crate::member::{Member, Role};

const MOST_VMS: usize = 4096;

/// A project whose images are at hand.
pub struct Prepared<'a> {
    pub(crate) preparer: Preparer<'a>,
    /// Each after those that it needs.
    pub(crate) services: Vec<String>,
    pub(crate) images: BTreeMap<String, Image>,
    _hold: Hold,
}

pub struct Wanted {
    pub spec: VmSpec,
    pub role: Role,
}

impl<'a> Preparer<'a> {
    /// For `named`, or without any for every service that is on, and unless `alone` for those that they need.
    pub fn prepare(self, named: &[String], alone: bool) -> Result<Prepared<'a>> {
        let named = if named.is_empty() {
            Vec::from_iter(&self.project.enabled)
        } else {
            Vec::from_iter(named)
        };
        let mut services = self.project.with_needs(named.clone())?;
        services.retain(|name| !alone || named.contains(name));
        self.check(&services)?;
        let (_hold, images) = (self.store.hold()?, self.images(&services)?);
        Ok(Prepared {
            services: services.into_iter().cloned().collect(),
            images,
            preparer: self,
            _hold,
        })
    }
}

/// Gives each VM addresses that last, so that no start and no copy has to find new ones.
pub struct Seating {
    subnets: BTreeMap<String, Ipv4Net>,
    taken: BTreeSet<(String, Ipv4Addr)>,
    /// Those that the file gives.
    fixed: BTreeSet<(String, Ipv4Addr)>,
}

fn seats(spec: &VmSpec) -> impl Iterator<Item = (String, Ipv4Addr)> {
    spec.network.seats.iter().filter_map(|(network, seat)| Some((network.clone(), seat.address?)))
}

impl Seating {
    pub fn new(networks: Vec<NetworkDetails>, vms: &[Record], plan: &Prepared<'_>) -> Self {
        let held = vms
            .iter()
            .flat_map(|vm| &vm.reach.networks)
            .map(|(network, own)| (network.clone(), own.addr()));
        let model = &plan.preparer.project.model;
        let given = model.services.values().flat_map(|service| &service.networks);
        Self {
            subnets: networks.into_iter().map(|it| (it.name, it.network.subnet)).collect(),
            taken: held.chain(vms.iter().flat_map(|vm| seats(&vm.spec))).collect(),
            fixed: given
                .filter_map(|(key, own)| {
                    Some((model.networks.get(key)?.name.clone(), own.as_ref()?.ipv4_address?))
                })
                .collect(),
        }
    }

    pub fn seat(&mut self, spec: &mut VmSpec, old: Option<&Member>) -> Result<()> {
        for (network, seat) in
            spec.network.seats.iter_mut().filter(|(_, seat)| seat.address.is_none())
        {
            let subnet = *self
                .subnets
                .get(network)
                .with_context(|| format!("the network {network} has just been removed"))?;
            let is_open = |address: &Ipv4Addr| {
                subnet.contains(address) && !self.fixed.contains(&(network.clone(), *address))
            };
            let earlier =
                old.and_then(|old| old.vm.spec.network.seats.get(network)?.address).filter(is_open);
            // Docker's users take the first for the router.
            let free = || {
                subnet
                    .hosts()
                    .skip(1)
                    .filter(is_open)
                    .find(|&it| !self.taken.contains(&(network.clone(), it)))
            };
            let address = earlier
                .or_else(free)
                .with_context(|| format!("the network {network} has no address left"))?;
            self.taken.insert((network.clone(), address));
            seat.address = Some(address);
        }
        Ok(())
    }
}

impl Wanted {
    /// Labels it, with a digest that differs whenever it must be made anew.
    pub fn seal(mut self) -> Result<Self> {
        // These follow the host from one network to the next.
        let search = firesteel_net::gateway::search_domains();
        let own_search = Some(&self.spec.network.search).filter(|own| **own != search).cloned();
        let (mut spec, role) = (self.spec.clone(), Role { files: Vec::new(), ..self.role.clone() });
        spec.network.search = own_search.unwrap_or_default();
        self.role.digest = Digest::of(&serde_json::to_vec(&(spec, role))?).short();
        self.spec.labels.extend(self.role.labels(&self.spec.name)?);
        self.spec.check().map(|()| self)
    }
}

impl Prepared<'_> {
    pub(crate) fn replicas(&self, service: &str, scale: &BTreeMap<String, usize>) -> usize {
        let own = &self.preparer.project.model.services[service];
        scale.get(service).copied().or(own.scale).or(own.deploy.replicas).unwrap_or(1)
    }

    /// The VMs of the services, with their volumes as if each had its own to itself.
    pub(crate) fn wanted(
        &self,
        scale: &BTreeMap<String, usize>,
        members: &[Member],
    ) -> Result<Vec<Wanted>> {
        let (project, mut all) = (self.preparer.project, Vec::new());
        for name in &self.services {
            let (count, own_name) =
                (self.replicas(name, scale), &project.model.services[name].container_name);
            ensure!(count <= MOST_VMS - all.len(), "a stack has at most {MOST_VMS} VMs");
            ensure!(
                count <= 1 || own_name.is_none(),
                "{}: several VMs cannot have one name",
                project.at(&["services", name, "container_name"])
            );
            let (spec, role) = self.preparer.spec(name, &self.images[name])?;
            for number in 1..=count {
                let (mut spec, mut role) = (spec.clone(), Role { number, ..role.clone() });
                spec.name = own_name.clone().or_else(|| Some(role.vm_name()));
                let old = members.iter().find(|old| old.role.is(&role));
                // With names, they outlive the VM when it is made anew.
                for mount in spec.mounts.volumes.iter_mut().filter(|mount| mount.name.is_none()) {
                    let old = old.filter(|old| old.role.anonymous.contains(&mount.target));
                    let earlier = old.and_then(|old| {
                        old.vm
                            .spec
                            .mounts
                            .volumes
                            .iter()
                            .find(|it| it.target == mount.target)?
                            .name
                            .clone()
                    });
                    let name = earlier.unwrap_or_else(|| {
                        format!("{}_{}", project.name, crate::random_hex::<6>())
                    });
                    role.anonymous.insert(mount.target.clone());
                    role.volumes.insert(mount.name.insert(name).clone());
                }
                all.push(Wanted { spec, role });
            }
        }
        Ok(all)
    }
}

impl Stack<'_> {
    /// Makes the networks that the services lack, and notes them in `made`. Gives all that there are.
    pub(crate) fn furnish(
        &self,
        plan: &Prepared<'_>,
        made: &mut Vec<String>,
    ) -> Result<Vec<NetworkDetails>> {
        let project = plan.preparer.project;
        let services = || plan.services.iter().map(|name| &project.model.services[name]);
        let sources = services()
            .flat_map(|it| &it.volumes)
            .filter(|it| it.kind == "volume")
            .flat_map(|it| &it.source);
        for key in BTreeSet::from_iter(sources)
            .into_iter()
            .filter(|key| project.model.volumes[*key].external)
        {
            let name = &project.model.volumes[key].name;
            let exists = self.engine.volumes()?.iter().any(|it| it.name == *name);
            ensure!(
                exists,
                "{}: it is external; `firesteel volume create {name}` makes it",
                project.at(&["volumes", key])
            );
        }
        let known = self.engine.networks()?;
        for key in BTreeSet::from_iter(services().flat_map(|it| it.networks.keys())) {
            let network = &project.model.networks[key];
            let mut provide = || {
                for (driver, usual) in
                    [(&network.driver, "bridge"), (&network.ipam.driver, "default")]
                {
                    ensure!(
                        driver.as_ref().is_none_or(|it| it == usual),
                        "the one driver is `{usual}`"
                    );
                }
                let subnet = network
                    .ipam
                    .config
                    .iter()
                    .flat_map(|pool| &pool.subnet)
                    .find(|it| !it.contains(':'));
                let (name, subnet) =
                    (&network.name, subnet.map(|it| it.parse::<Ipv4Net>()).transpose()?);
                match known.iter().find(|it| it.name == *name) {
                    Some(found) if subnet.is_none_or(|it| it.trunc() == found.network.subnet) => {}
                    Some(found) => bail!(
                        "{name} has the subnet {}; `compose down` removes it",
                        found.network.subnet
                    ),
                    None if network.external => {
                        bail!("it is external; `firesteel network create {name}` makes it")
                    }
                    None => self
                        .engine
                        .create_network(name, subnet)
                        .map(|()| made.push(name.clone()))?,
                }
                Ok(())
            };
            provide().with_context(|| project.at(&["networks", key]))?;
        }
        if made.is_empty() { Ok(known) } else { self.engine.networks() }
    }
}
