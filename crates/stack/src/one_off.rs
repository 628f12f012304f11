//! `compose run`: one more VM of a service, beside the stack.

use anyhow::{Context, Result};
use firesteel_engine::{Restart, Session, VmSpec};
use firesteel_proto::agent::{Input, WindowSize};
use rustix::process::Signal;

use crate::Stack;
use crate::plan::{Prepared, Wanted};
use crate::sharing::{redirect, serve};
use crate::up::{Starter, Up};

/// Below those that Linux gives out by itself.
const PORTS: std::ops::Range<u16> = 20000..32000;

pub struct OneOff {
    pub spec: VmSpec,
    /// The processes that serve it volumes which running VMs have to themselves.
    lenders: Vec<Session>,
}

impl OneOff {
    /// For when its VM has stopped.
    pub fn finish(self) {
        self.lenders
            .iter()
            .for_each(|it| drop(it.input().send(Input::Signal(Signal::KILL.as_raw()))));
    }
}

impl Stack<'_> {
    /// Starts what `service` needs, and gives its spec.
    pub fn one_off(
        &self,
        mut plan: Prepared<'_>,
        service: &String,
        entrypoint: Option<&[String]>,
        words: Option<&[String]>,
    ) -> Result<OneOff> {
        let (spec, role) = plan.preparer.spec(service, &plan.images[service])?;
        let command = plan.preparer.command(service, &plan.images[service], entrypoint, words)?;
        let mut own = Wanted {
            spec: VmSpec { name: Some(role.vm_name()), command, restart: Restart::No, ..spec },
            role,
        };
        own.spec.network.seats.clear();
        self.furnish(&plan, &mut Vec::new())?;
        plan.services.retain(|name| name != service);
        // Otherwise a service that is only ever run this way would count among a volume's users.
        let present = self
            .members(&[])?
            .iter()
            .filter(|it| it.role.service == *service && it.role.number > 0)
            .count();
        self.up(
            &mut plan,
            &Up {
                recreate: Some(false),
                scale: [(service.clone(), present)].into(),
                ..Up::default()
            },
        )?;
        let mut members = self.members(&[])?;
        let needed = members.iter().filter(|it| plan.services.contains(&it.role.service));
        self.await_needs(&own.role, &Vec::from_iter(needed.map(Starter::of)))?;

        members.retain(|it| it.role.number > 0);
        let mut lenders = Vec::new();
        for name in std::collections::BTreeSet::from_iter(
            own.spec.mounts.volumes.iter().filter_map(|it| it.name.clone()),
        ) {
            let mount_of = |spec: &'_ VmSpec| {
                spec.mounts.volumes.iter().find(|it| it.writes() == Some(&name)).cloned()
            };
            let holder = members.iter().find(|it| {
                (it.vm.has_processes() || it.role.is_helper()) && mount_of(&it.vm.spec).is_some()
            });
            let Some(holder) = holder else { continue };
            let mut command = holder.vm.spec.command.clone();
            if holder.role.is_helper() {
                self.start_all(&[Starter::of(holder)], false, |_, error| error)?;
                own.role.needs.insert(holder.role.service.clone(), crate::sharing::NEED);
            } else {
                let port = PORTS.start
                    + u16::from_ne_bytes(firesteel_proto::random()) % PORTS.len() as u16;
                command = serve(
                    port,
                    &mount_of(&holder.vm.spec).context("it has no such volume")?.target,
                );
                lenders.push(
                    self.engine
                        .exec(holder.vm.name(), WindowSize::default(), |_| Ok(command.clone()))?,
                );
            }
            redirect(&mut own.spec, &name, &holder.vm.spec, &command)?;
        }
        own.spec.labels.extend(own.role.labels(&own.spec.name)?);
        Ok(OneOff { spec: own.spec, lenders })
    }
}
