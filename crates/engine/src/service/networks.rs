//! Creating, listing and removing private networks, and asking a VM about its network.

use std::os::unix::net::UnixStream;

use anyhow::{Result, bail, ensure};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::frame;
use firesteel_proto::vmm::Traffic;
use ipnet::Ipv4Net;

use super::Service;
use super::update::PATIENCE;
use crate::calls::Order;
use crate::folder::if_found;
use crate::network::{Network, NetworkDetails};
use crate::record::Record;
use crate::spec::check_name;
use crate::state::Area;
use crate::vm::Vm;

impl Service {
    fn all_networks(&self) -> Result<Vec<(String, Network)>> {
        let mut all = Vec::new();
        for name in self.state.names(Area::Networks)? {
            let network =
                self.state.open(Area::Networks, &name)?.map(|folder| if_found(folder.read()));
            all.extend(network.transpose()?.flatten().map(|network| (name, network)));
        }
        all.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(all)
    }

    pub(super) fn create_network(&self, name: &str, subnet: Option<Ipv4Net>) -> Result<()> {
        // Held so that no two get the same subnet.
        let area = self.state.open_area(Area::Networks)?;
        area.as_file().lock()?;
        let taken = Vec::from_iter(self.all_networks()?.iter().map(|(_, other)| other.subnet));
        let draft = self.state.draft()?;
        draft.write(&Network::new(name, subnet, &taken)?, true)?;
        let is_new = draft.publish(&self.state, Area::Networks, name)?.is_ok();
        ensure!(is_new, "a network named {name} exists");
        area.sync()
    }

    /// The names of those that hold an address on each network.
    fn members(&self) -> Result<impl Fn(&str) -> Vec<String>> {
        let mut vms = Vm::all(&self.state)?;
        vms.retain(Record::has_processes);
        Ok(move |name: &str| {
            let on_it = vms.iter().filter(|vm| vm.spec.network.networks.iter().any(|n| n == name));
            on_it.map(|vm| vm.name().into()).collect()
        })
    }

    pub(super) fn networks(&self) -> Result<Vec<NetworkDetails>> {
        let members = self.members()?;
        let details =
            |(name, network): (String, _)| NetworkDetails { vms: members(&name), name, network };
        Ok(self.all_networks()?.into_iter().map(details).collect())
    }

    pub(super) fn remove_network(&self, name: &str) -> Result<()> {
        check_name("network name", name)?;
        let Some(folder) = self.state.open(Area::Networks, name)? else {
            bail!("there is no network {name}; `firesteel network ls` lists them")
        };
        let is_free = folder.as_file().try_lock().is_ok();
        if let Some(vm) = self.members()?(name).first() {
            bail!("the VM {vm} is on the network {name}; stop it first");
        }
        ensure!(is_free, "a VM is starting on the network {name}");
        if folder.is_in_place() { self.state.withdraw(folder).map(drop) } else { Ok(()) }
    }
}

/// Brings a live VM's refusals up to date, and gives its traffic if its VMM answers.
pub(super) fn ask_about_network(vm: &mut Vm) -> Option<Traffic> {
    let keeper = vm.record.is_live().then(|| vm.connect())??;
    let (socket, far) = UnixStream::pair().ok()?;
    socket.set_read_timeout(Some(PATIENCE)).ok()?;
    channel::send(&keeper, &Order::Network(Handle::new(far))).ok()?;
    vm.record.reach.refusals = frame::receive(&socket).ok()?;
    frame::receive(&socket).ok()
}
