//! Someone who uses a tenant's things, within a grant.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use firesteel_build::{Options, with_proxy};
use firesteel_engine::{Engine, Guard, Need, NetSpec, Status, Ticket, VmSpec};
use firesteel_host::LOCAL_TENANT;
use firesteel_image::{Image, Progress, Reference, Store, Stranger};
use firesteel_net::policy::{Policy, Rule, Target};
use firesteel_proto::ByteSize;
use firesteel_proto::agent::FailureKind::Quota;

use crate::{Grant, Platform, Pool, Sandbox, Space, Tenant};

#[derive(Clone)]
pub struct Caller {
    platform: &'static Platform,
    pub tenant: Arc<Tenant>,
    pub grant: Arc<Grant>,
}

impl Caller {
    pub fn new(platform: &'static Platform, tenant: Arc<Tenant>, grant: Grant) -> Self {
        Self { platform, tenant, grant: grant.into() }
    }

    /// That of its grant, with the ports that the operator has closed to all.
    pub(crate) fn policy(&self) -> Policy {
        let (mut policy, closed) =
            (self.grant.policy.clone(), &self.platform.settings.closed_ports);
        policy
            .deny
            .extend(closed.iter().map(|&ports| Rule { target: Target::Any, ports: Some(ports) }));
        policy
    }

    pub fn engine(&self) -> Engine {
        self.tenant.space.engine.guarded(Arc::new(self.clone()))
    }

    pub fn space(&self) -> Space {
        Space { engine: self.engine(), ..self.tenant.space.clone() }
    }

    /// What it pulls, it pulls as this caller.
    pub fn store(&self) -> Result<Store> {
        let caller = self.clone();
        Ok(Store::open(&self.tenant.images)?.with_puller(Box::new(move |store, name, progress| {
            caller.pull(store, name, None, progress)
        })))
    }

    pub fn pull(
        &self,
        store: &Store,
        name: &str,
        login: Option<(String, String)>,
        progress: Progress,
    ) -> Result<Image> {
        let reference: Reference = name.parse()?;
        self.admit(Need::Storage)?;
        if self.tenant.name != LOCAL_TENANT
            && self.platform.settings.public_images.contains(&reference)
        {
            let operators = Store::open(self.platform.home.join("images"))?;
            let image = operators.find_or_pull(name, progress)?;
            let ((json, layers), _hold) = (operators.open_image(&image.id)?, store.hold()?);
            return store.add_image(&json, &layers, &[reference]);
        }
        with_proxy(&self.policy(), |proxy| {
            store.pull_for(Some(&Stranger { proxy, login }), name, progress)
        })
    }

    pub fn network(&self) -> NetSpec {
        NetSpec { policy: self.policy(), ..NetSpec::default() }
    }

    pub fn build_options(&self) -> Result<Options> {
        self.admit(Need::Storage)?;
        let usual = Options::default();
        let vcpus = usual.vcpus.min(self.grant.max_cpus.unwrap_or(u8::MAX));
        let memory = self.grant.max_memory.map_or(usual.memory, |most| most.min(usual.memory));
        Ok(Options { network: self.network(), vcpus, memory, ..usual })
    }

    pub fn set_pool(&self, template: String, size: usize) -> Result<()> {
        self.tenant.space.set_pool(&Pool { template, size, grant: (*self.grant).clone() })
    }

    /// Of several callers, one wakes it and the others wait.
    pub fn wake(&self, sandbox: &Sandbox) -> Result<()> {
        if sandbox.record(|it| it.status == Status::Asleep) {
            self.engine().wake(&sandbox.handle).and_then(|()| self.tenant.look_at(sandbox))?;
        }
        Ok(())
    }

    fn check_storage(&self, most: ByteSize) -> Result<()> {
        let usage = self.tenant.space.engine.disk_usage()?;
        let images: u64 = Store::open(&self.tenant.images)?.list()?.iter().map(|it| it.size).sum();
        // What VMs share with their snapshots counts once.
        let used = ByteSize(
            images
                + usage.vms.1.unique.0
                + usage.cache.1.unique.0
                + usage.snapshots.1.size.0
                + usage.volumes.1.size.0,
        );
        ensure!(
            used < most,
            Quota.saying(format_args!("the token allows {most} of storage, and {used} is used"))
        );
        Ok(())
    }
}

impl Guard for Caller {
    fn confine(&self, spec: &mut VmSpec) -> Result<()> {
        self.grant.confine(spec, &self.policy())
    }

    fn check_path(&self, path: &Path, writable: bool) -> Result<()> {
        self.grant.check_path(path, writable)
    }

    fn admit(&self, need: Need) -> Result<Ticket> {
        let (Platform { admission, settings, .. }, tenant) = (self.platform, &self.tenant);
        Ok(match need {
            Need::Vms { new, starts, memory } => {
                let making =
                    tenant.tally.admit(&tenant.space.engine, new, self.grant.max_sandboxes)?;
                Box::new((making, admission.admit(settings, starts, memory)?))
            }
            Need::Storage => {
                self.grant.max_storage.map_or(Ok(()), |most| self.check_storage(most))?;
                Box::new(admission.admit(settings, 0, ByteSize(0))?)
            }
        })
    }
}
