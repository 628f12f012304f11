//! Starting, stopping and removing the VMs that a stack has.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use firesteel_compose::Project;

use crate::Stack;
use crate::member::Member;
use crate::order::{Order, in_order};
use crate::up::Starter;

impl Stack<'_> {
    /// Those of the services, and those that they need.
    pub fn start(&self, services: &[String]) -> Result<()> {
        let (all, mut chosen) = (self.members(&[])?, self.members(services)?);
        ensure!(!all.is_empty(), "the stack {} has no VMs; `compose up` makes them", self.name);
        chosen.retain(|it| it.role.number > 0);
        let mut starters = Vec::from_iter(chosen.iter().map(Starter::of));
        while let Some(needed) = all.iter().find(|it| {
            starters.iter().all(|own| !own.role.is(&it.role))
                && starters.iter().any(|own| own.role.needs(&it.role))
        }) {
            starters.push(Starter::of(needed));
        }
        self.start_all(&starters, false, |service, error| {
            error.context(format!("cannot start {service}"))
        })
    }

    /// Without a `grace`, each has its own.
    pub fn stop(&self, services: &[String], grace: Option<Duration>) -> Result<()> {
        self.stop_all(&Vec::from_iter(&self.members(services)?), grace)
    }

    /// With them, those that have asked to be restarted with them.
    pub fn restart(&self, services: &[String], grace: Option<Duration>) -> Result<()> {
        self.members(services)?;
        let mut chosen = self.members(&[])?;
        let follows = |it: &Member| {
            it.role.needs.iter().any(|(other, need)| need.restart && services.contains(other))
        };
        chosen.retain(|it| {
            it.role.number > 0
                && (services.is_empty() || services.contains(&it.role.service) || follows(it))
        });
        self.stop_all(&Vec::from_iter(&chosen), grace)?;
        let mut all = self.members(&[])?;
        let is_chosen = |it: &Member| {
            chosen
                .iter()
                .any(|own| own.role.is(&it.role) || it.role.is_helper() && own.role.needs(&it.role))
        };
        all.retain(|it| is_chosen(it) || it.vm.is_live());
        all.retain(|it| it.role.number > 0);
        self.start_all(&Vec::from_iter(all.iter().map(Starter::of)), false, |service, error| {
            error.context(format!("cannot start {service}"))
        })
    }

    pub(crate) fn stop_all(&self, members: &[&Member], grace: Option<Duration>) -> Result<()> {
        in_order(
            members,
            |it| &it.role,
            Order::NeededLast,
            |Member { vm, role }| {
                if vm.goes_on() {
                    // One that was to be removed may have gone by itself.
                    let stopped = self.engine.stop(vm.name(), grace.unwrap_or(role.grace));
                    stopped.or_else(|error| if vm.spec.remove { Ok(()) } else { Err(error) })?;
                    self.front.tell(vm.name(), "stopped");
                }
                Ok(())
            },
        )
    }

    pub(crate) fn remove(&self, Member { vm, .. }: &Member) -> Result<()> {
        self.engine.remove(vm.name(), true).map(|()| self.front.tell(vm.name(), "removed"))
    }

    /// Removes every VM, and the networks that are the stack's own. With `volumes`, those too.
    pub fn down(
        &self,
        project: Option<&Project>,
        volumes: bool,
        grace: Option<Duration>,
    ) -> Result<()> {
        let members = self.members(&[])?;
        self.stop_all(&Vec::from_iter(&members), grace)?;
        in_order(&self.members(&[])?, |it| &it.role, Order::NeededLast, |it| self.remove(it))?;
        let model = project.map(|project| &project.model);
        let named = model
            .iter()
            .flat_map(|it| it.networks.values())
            .filter(|it| !it.external)
            .map(|it| &it.name);
        let own = BTreeSet::from_iter(named.chain(members.iter().flat_map(|it| &it.role.networks)));
        for network in self.engine.networks()?.iter().filter(|it| own.contains(&it.name)) {
            match self.engine.remove_network(&network.name) {
                Ok(()) => self.front.tell(&network.name, "removed"),
                Err(error) => self.front.warn(&format!("{error:#}")),
            }
        }
        let named = model
            .iter()
            .flat_map(|it| it.volumes.values())
            .filter(|it| !it.external)
            .map(|it| &it.name);
        let own = BTreeSet::from_iter(named.chain(members.iter().flat_map(|it| &it.role.volumes)));
        let all = if volumes { self.engine.volumes()? } else { Vec::new() };
        let remove = |name: &String| {
            self.engine.remove_volume(name).map(|()| self.front.tell(name, "removed"))
        };
        Vec::from_iter(all.iter().map(|it| &it.name).filter(|name| own.contains(name)).map(remove))
            .into_iter()
            .collect()
    }
}
