//! `up`: makes the VMs that differ from the project anew, and starts all in order.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use firesteel_compose::Condition;
use firesteel_engine::{Health, Record, Status, Timings};
use firesteel_proto::lock;

use crate::Stack;
use crate::member::{Member, Role};
use crate::order::{Order, in_order};
use crate::plan::{Prepared, Seating, Wanted};

#[derive(Clone, Default)]
pub struct Up {
    /// So many VMs for a service, whatever the file says.
    pub scale: BTreeMap<String, usize>,
    /// Whether VMs are made anew whether or not they differ, or never.
    pub recreate: Option<bool>,
    pub remove_orphans: bool,
    /// Whether it returns only once all are healthy.
    pub wait: bool,
}

/// A VM that is to run.
pub struct Starter {
    pub name: String,
    pub role: Role,
    pub way: Way,
}

pub enum Way {
    Running,
    Existing,
    New(Box<firesteel_engine::VmSpec>),
}

impl Starter {
    pub fn of(Member { vm, role }: &Member) -> Self {
        Self {
            name: vm.name().into(),
            role: role.clone(),
            way: if vm.is_live() { Way::Running } else { Way::Existing },
        }
    }
}

impl Stack<'_> {
    /// If it fails, it stops what it has started. It removes no volume.
    pub fn up(&self, plan: &mut Prepared<'_>, options: &Up) -> Result<()> {
        let mut networks = Vec::new();
        let ready = self.reconcile(plan, options, &mut networks);
        if ready.is_err() {
            networks.iter().for_each(|name| drop(self.engine.remove_network(name)));
        }
        self.start_all(&ready?, options.wait, |service, error| {
            let is_port = format!("{error:#}").contains("cannot publish");
            error.context(
                plan.preparer
                    .project
                    .at(&["services", service, "ports"][..2 + usize::from(is_port)]),
            )
        })
    }

    fn reconcile(
        &self,
        plan: &mut Prepared<'_>,
        options: &Up,
        networks: &mut Vec<String>,
    ) -> Result<Vec<Starter>> {
        let (project, vms) = (plan.preparer.project, self.engine.list()?);
        for name in options.scale.keys() {
            ensure!(
                project.model.services.contains_key(name),
                "there is no service {name} to scale"
            );
        }
        let members = self.among(vms.clone());
        let mut shared = plan.shared(&options.scale, &members);
        shared.retain(|it| {
            it.users
                .iter()
                .any(|user| plan.services.contains(user) && plan.replicas(user, &options.scale) > 0)
        });
        // Those that have such a volume now must let go of it.
        for user in shared.iter().filter(|it| !it.is_served()).flat_map(|it| &it.users) {
            if !plan.services.contains(user) && members.iter().any(|it| it.role.service == **user) {
                plan.images.extend(plan.preparer.images(&[user])?);
                plan.services.push((*user).clone());
            }
        }
        let mut wanted = plan.wanted(&options.scale, &members)?;
        let mut seating = Seating::new(self.furnish(plan, networks)?, &vms, plan);
        let (old, mut servers) =
            (|role: &Role| members.iter().find(|it| it.role.is(role)), Vec::new());
        for volume in &shared {
            let server = match volume.server.filter(|_| volume.is_served()) {
                Some(Member { vm, role }) => Wanted { spec: vm.spec.clone(), role: role.clone() },
                None => {
                    let mut server = plan.server(volume, &wanted)?;
                    seating.seat(&mut server.spec, volume.server)?;
                    server.seal().with_context(|| project.at(&["volumes", volume.key]))?
                }
            };
            for user in wanted.iter_mut().filter(|it| volume.users.contains(&&it.role.service)) {
                volume
                    .connect(user, &server.spec)
                    .with_context(|| project.at(&["services", &user.role.service, "volumes"]))?;
            }
            servers.push(server);
        }
        let finish = |mut it: Wanted| {
            let at = project.at(&["services", &it.role.service]);
            seating.seat(&mut it.spec, old(&it.role)).and_then(|()| it.seal()).context(at)
        };
        let wanted = wanted
            .into_iter()
            .map(finish)
            .chain(servers.into_iter().map(Ok))
            .collect::<Result<Vec<_>>>()?;
        for Wanted { role, .. } in &wanted {
            for (other, _) in role
                .needs
                .iter()
                .filter(|(_, need)| need.condition == Condition::Healthy && need.required)
            {
                let lacks_check =
                    wanted.iter().any(|it| it.role.service == *other && it.spec.health.is_none());
                ensure!(
                    !lacks_check,
                    "{}: {other} has no health check",
                    project.at(&["services", &role.service, "depends_on", other])
                );
            }
        }

        let is_outdated = |old: &Member, new: &Wanted| {
            let differs = old.role.digest != new.role.digest;
            options.recreate.filter(|_| !old.role.is_helper()).unwrap_or(differs)
        };
        let mut leaving = Vec::new();
        for member in members.iter().filter(|it| it.role.number > 0) {
            let (service, name) = (&member.role.service, member.vm.name());
            let is_orphan =
                !member.role.is_helper() && !project.model.services.contains_key(service);
            let leaves = match wanted.iter().find(|it| it.role.is(&member.role)) {
                Some(new) => is_outdated(member, new),
                None if is_orphan => options.remove_orphans,
                None => plan.services.contains(service) && options.recreate != Some(false),
            };
            leaving.extend(leaves.then_some(member));
            if is_orphan && !leaves {
                self.front.warn(&format!(
                    "the file has no service for the VM {name}; `--remove-orphans` removes it"
                ));
            }
        }
        self.replace(wanted, &members, &leaving)
    }

    /// Nothing has been stopped before this.
    fn replace(
        &self,
        wanted: Vec<Wanted>,
        members: &[Member],
        leaving: &[&Member],
    ) -> Result<Vec<Starter>> {
        let leaves = |member: &Member| leaving.iter().any(|it| it.vm.id == member.vm.id);
        let is_renewed = |it: &Member| leaves(it) || it.role.is_helper() && !it.vm.has_processes();
        let follows = |member: &Member| {
            let restarts_with = |other: &Member| {
                member.role.needs.get(&other.role.service).is_some_and(|it| it.restart)
            };
            wanted.iter().any(|it| it.role.is(&member.role))
                && members.iter().any(|it| is_renewed(it) && restarts_with(it))
        };
        let stopping = Vec::from_iter(members.iter().filter(|it| leaves(it) || follows(it)));
        self.stop_all(&stopping, None)?;
        let mut starters = Vec::new();
        for member in leaving.iter().filter(|old| wanted.iter().all(|it| !it.role.is(&old.role))) {
            self.remove(member)?;
        }
        for Wanted { spec, role } in wanted {
            let name = spec.name.clone().unwrap_or_default();
            starters.push(match members.iter().find(|old| old.role.is(&role)) {
                None => Starter { name, role, way: Way::New(spec.into()) },
                Some(old) if leaves(old) => {
                    // At once, since only its record tells whose its anonymous volumes are.
                    self.remove(old).and_then(|()| self.engine.create(spec))?;
                    Starter { name, role, way: Way::Existing }
                }
                Some(old) if stopping.iter().any(|it| it.vm.id == old.vm.id) => {
                    Starter { way: Way::Existing, ..Starter::of(old) }
                }
                Some(old) => Starter::of(old),
            });
        }
        Ok(starters)
    }

    /// If one fails, all that this has started are stopped again. `explain` is given its service.
    pub(crate) fn start_all(
        &self,
        all: &[Starter],
        wait: bool,
        explain: impl Fn(&str, anyhow::Error) -> anyhow::Error + Sync,
    ) -> Result<()> {
        let started = Mutex::new(Vec::new());
        let start = |it: &Starter| {
            self.await_needs(&it.role, all)?;
            ensure!(!self.front.is_interrupted(), "it was interrupted");
            match &it.way {
                Way::Running => {}
                Way::Existing => drop(self.engine.start(&it.name, false, None)?),
                Way::New(spec) => {
                    drop(self.engine.run((**spec).clone(), None, &mut Timings::default())?)
                }
            }
            let is_new = !matches!(it.way, Way::Running);
            lock(&started).extend(is_new.then(|| it.name.clone()));
            self.front.tell(&it.name, if is_new { "started" } else { "running" });
            self.front.runs(&it.role.service, &it.name);
            let is_job = all.iter().any(|other| {
                other
                    .role
                    .needs
                    .get(&it.role.service)
                    .is_some_and(|need| need.condition == Condition::Completed)
            });
            if wait && !is_job { self.await_health(&it.name, false) } else { Ok(()) }
        };
        let result = in_order(
            all,
            |it| &it.role,
            Order::NeededFirst,
            |it| start(it).map_err(|error| explain(&it.role.service, error)),
        );
        if result.is_err() {
            let mut members = self.members(&[])?;
            members.retain(|it| lock(&started).iter().any(|name| name == it.vm.name()));
            self.stop_all(&Vec::from_iter(&members), None)?;
        }
        result
    }

    pub(crate) fn await_needs(&self, role: &Role, all: &[Starter]) -> Result<()> {
        for other in all.iter().filter(|other| role.needs(&other.role)) {
            let (service, need) = (&other.role.service, role.needs[&other.role.service]);
            let met = match need.condition {
                Condition::Started => Ok(()),
                Condition::Healthy => self.await_health(&other.name, true),
                Condition::Completed => self.await_success(&other.name),
            };
            match met.with_context(|| format!("it depends on {service}")) {
                Err(error) if !need.required => {
                    self.front.warn(&format!("{}: {error:#}", role.service))
                }
                met => met?,
            }
        }
        Ok(())
    }

    fn await_health(&self, vm: &str, needs_check: bool) -> Result<()> {
        match self.engine.await_health(vm)? {
            Record { status: Status::Stopped(ending), .. } => {
                let cause = ending.error.unwrap_or(format!("exit code {}", ending.code));
                bail!("{vm} has stopped: {cause}; `firesteel logs {vm}` has its output")
            }
            Record { health: Some(Health::Unhealthy(cause)), .. } => {
                bail!("{vm} is unhealthy: {cause}")
            }
            Record { health: Some(Health::Starting), .. } => bail!("{vm} is paused"),
            Record { health: None, .. } if needs_check => bail!("{vm} has no health check"),
            _ => Ok(()),
        }
    }

    fn await_success(&self, vm: &str) -> Result<()> {
        if self.engine.wait(vm)?.code != 0 {
            // A log is followed through every restart.
            self.engine.logs(vm, true, None)?.finish(|_, _| Ok(()))?;
            let code = self.engine.wait(vm)?.code;
            ensure!(
                code == 0,
                "{vm} has ended with exit code {code}; `firesteel logs {vm}` has its output"
            );
        }
        Ok(())
    }
}
