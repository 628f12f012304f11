//! A volume that several VMs mount. Two kernels cannot mount one ext4, so one more VM serves it to them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddrV4;
use std::time::Duration;

use anyhow::{Context, Result};
use firesteel_compose::{Condition, Need};
use firesteel_engine::{Command, Seat, VmSpec, VolumeMount};
use firesteel_image::View;
use firesteel_proto::mounts::{Remote, SERVE_FOLDER};

use crate::member::{Member, Role, VOLUME_SERVICE};
use crate::plan::{Prepared, Wanted};

const PORT: u16 = 7000;
/// Of its server, by each of its users. No mount outlives the server.
pub const NEED: Need = Need { condition: Condition::Started, required: true, restart: true };

/// Serves `folder` on `port`, with new keys.
pub fn serve(port: u16, folder: &str) -> Command {
    let words =
        [port.to_string(), folder.into(), crate::random_hex::<16>(), crate::random_hex::<16>()];
    let argv = SERVE_FOLDER.map(String::from).into_iter().chain(words).collect();
    Command { argv, user: Some("0:0".into()), ..Command::default() }
}

/// Has `user` mount the volume `name` from `server`, in which `command` runs.
pub fn redirect(user: &mut VmSpec, name: &str, server: &VmSpec, command: &Command) -> Result<()> {
    let address =
        user.network.networks.iter().find_map(|network| server.network.seats.get(network)?.address);
    let address = address.with_context(|| {
        format!("to share the volume {name}, it must be on a network with the others")
    })?;
    let [.., port, _, reading, writing] = &command.argv[..] else {
        anyhow::bail!("the volume {name} has no server")
    };
    let server = SocketAddrV4::new(address, port.parse()?);
    for VolumeMount { target, writable, .. } in
        user.mounts.volumes.extract_if(.., |it| it.name.as_deref() == Some(name))
    {
        user.mounts.remotes.push((
            target,
            Remote { server, key: if writable { writing } else { reading }.clone(), writable },
        ));
    }
    Ok(())
}

/// A volume, and the services that mount it.
pub struct Shared<'a> {
    pub key: &'a String,
    pub name: &'a String,
    pub users: Vec<&'a String>,
    pub server: Option<&'a Member>,
    /// The first of each user.
    networks: BTreeSet<&'a String>,
}

impl Shared<'_> {
    /// Whether it has a server that all its users can reach.
    pub fn is_served(&self) -> bool {
        self.server.is_some_and(|server| {
            let spec = &server.vm.spec;
            self.networks.iter().all(|it| spec.network.networks.contains(it))
                && spec.mounts.volumes.iter().any(|it| it.writes() == Some(self.name))
        })
    }

    pub fn connect(&self, user: &mut Wanted, server: &VmSpec) -> Result<()> {
        user.role.needs.insert(format!("{VOLUME_SERVICE}{}", self.key), NEED);
        redirect(&mut user.spec, self.name, server, &server.command)
    }
}

impl<'a> Prepared<'a> {
    /// A volume that has had a server keeps it.
    pub(crate) fn shared<'b>(
        &self,
        scale: &BTreeMap<String, usize>,
        members: &'b [Member],
    ) -> Vec<Shared<'b>>
    where
        'a: 'b,
    {
        let (project, mut all) = (self.preparer.project, Vec::new());
        let is_on = |name: &String| {
            project.enabled.contains(name)
                || members.iter().any(|it| it.role.service == *name && it.role.number > 0)
        };
        for (key, volume) in &project.model.volumes {
            let services = project.model.services.iter().filter(|(name, _)| is_on(name));
            let mounts = services
                .flat_map(|(name, service)| service.volumes.iter().map(move |mount| (name, mount)));
            let mounts = Vec::from_iter(
                mounts.filter(|(_, it)| it.kind == "volume" && it.source.as_ref() == Some(key)),
            );
            let count = mounts
                .iter()
                .fold(0usize, |sum, (name, _)| sum.saturating_add(self.replicas(name, scale)));
            let server =
                members.iter().find(|it| it.role.service.strip_prefix(VOLUME_SERVICE) == Some(key));
            if count > 1 && mounts.iter().any(|(_, it)| !it.read_only)
                || server.is_some() && !mounts.is_empty()
            {
                let users = Vec::from_iter(mounts.into_iter().map(|(name, _)| name));
                let first = |name: &&String| project.model.services[*name].networks.keys().next();
                let networks = users
                    .iter()
                    .filter_map(first)
                    .filter_map(|key| Some(&project.model.networks.get(key)?.name))
                    .collect();
                all.push(Shared { key, name: &volume.name, users, server, networks });
            }
        }
        all
    }

    /// It has the image of that user which has the most to fill a new volume with, and runs none of it.
    pub(crate) fn server(&self, shared: &Shared<'_>, wanted: &[Wanted]) -> Result<Wanted> {
        let mut best = None;
        for user in wanted.iter().filter(|it| it.role.number == 1) {
            for mount in
                user.spec.mounts.volumes.iter().filter(|it| it.name.as_ref() == Some(shared.name))
            {
                let view = View::new(self.preparer.store.open_image(&user.spec.image.id)?.1)?;
                let folder = view
                    .find(mount.target.split('/').skip(1).map(str::as_bytes))
                    .filter(|_| mount.seed);
                let worth = (folder.map(|it| !view.names(it).is_empty()), mount.writable);
                if best.as_ref().is_none_or(|(most, _, _)| worth > *most) {
                    best = Some((worth, user, mount));
                }
            }
        }
        let (_, user, mount) = best.context("no service mounts it")?;
        let own = |names: &BTreeSet<String>, wanted: &String| names.get(wanted).cloned();
        let role = Role {
            project: user.role.project.clone(),
            service: format!("{VOLUME_SERVICE}{}", shared.key),
            number: 1,
            files: user.role.files.clone(),
            grace: Duration::ZERO,
            networks: wanted
                .iter()
                .flat_map(|it| {
                    shared.networks.iter().filter_map(|name| own(&it.role.networks, name))
                })
                .collect(),
            volumes: own(&user.role.volumes, shared.name).into_iter().collect(),
            ..Role::default()
        };
        let mut spec = VmSpec {
            name: Some(role.vm_name()),
            command: serve(PORT, &mount.target),
            ..VmSpec::bare(user.spec.image.clone())
        };
        spec.mounts.volumes.push(VolumeMount { writable: true, ..mount.clone() });
        spec.network.policy = crate::service::closed()?;
        spec.network.networks = shared.networks.iter().map(|&name| name.clone()).collect();
        spec.network.seats =
            shared.networks.iter().map(|&name| (name.clone(), Seat::default())).collect();
        Ok(Wanted { spec, role })
    }
}
