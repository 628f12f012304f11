//! Making sandboxes: from an image, a snapshot or another sandbox, or out of a pool.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use firesteel_build::Observer;
use firesteel_engine::{
    Command, CopyOptions, Original, PolicyChanges, Record, Secrets, Timings, Update, VmSpec,
};
use firesteel_image::Store;
use firesteel_proto::agent::FailureKind::Invalid;
use firesteel_proto::lock;

use crate::births::Birth;
use crate::grant::narrow;
use crate::sandbox::Note;
use crate::wishes::{checked_labels, idle_spec, mib};
use crate::{Caller, Forking, Lifetime, NewSandbox, Replay, Sandbox};

/// Running VMs, which are removed unless they are claimed.
pub struct Newborn {
    birth: Birth,
    records: Vec<Record>,
    lifetime: Lifetime,
    /// What a leased VM still lacks.
    pending: Update,
    /// `image`, `snapshot`, `fork` or `pool`.
    pub route: &'static str,
    pub timings: Timings,
}

impl Newborn {
    fn new(
        birth: Birth,
        records: Vec<Record>,
        lifetime: Lifetime,
        route: &'static str,
        timings: Timings,
    ) -> Self {
        Self { birth, records, lifetime, pending: Update::default(), route, timings }
    }

    /// Whether [`Caller::create`] would have nothing to do to it.
    pub fn is_complete(&self, wish: &NewSandbox) -> bool {
        self.pending.is_empty() && wish.secrets.is_empty()
    }
}

impl NewSandbox {
    fn check(&self) -> Result<()> {
        let sources = [&self.image, &self.dockerfile, &self.template, &self.snapshot]
            .into_iter()
            .flatten()
            .count();
        ensure!(
            sources == 1,
            Invalid.saying("give one of image, dockerfile, template and snapshot")
        );
        let is_new = self.command.is_some()
            || self.workdir.is_some()
            || self.user.is_some()
            || self.disk_mib.is_some();
        let is_copy = self.template.is_some() || self.snapshot.is_some();
        ensure!(
            !(is_new && is_copy),
            Invalid
                .saying("a template or a snapshot has its own command, workdir, user and disk_mib")
        );
        Secrets { values: self.secrets.clone() }.check()
    }
}

impl Caller {
    /// Takes a VM from the template's pool, if that has one and it can be made to fit. It waits for nothing.
    pub fn lease(&self, wish: &NewSandbox) -> Result<Option<Newborn>> {
        wish.check()?;
        let fits = wish.name.is_none()
            && wish.volumes.is_empty()
            && wish.shares.is_empty()
            && wish.cpus.is_none()
            && wish.memory_mib.is_none();
        let has_room = self.grant.max_sandboxes.is_none_or(|most| self.tenant.count() < most);
        let Some(template) = wish.template.as_ref().filter(|_| fits && has_room) else {
            return Ok(None);
        };
        let (mut timings, mut pending, snapshot) =
            (Timings::default(), wish.update()?, self.tenant.space.template(template)?.snapshot);
        let mut policy = std::mem::take(&mut pending.policy).added;
        narrow(&mut policy, &self.policy())?;
        let Some(warm) =
            self.tenant.lease(template, &snapshot, |it| self.grant.check_size(&it.spec).is_ok())
        else {
            return Ok(None);
        };
        if warm.record.spec.network.policy != policy {
            pending.policy = PolicyChanges { reset: true, added: policy };
        }
        timings.end("lease");
        Ok(Some(Newborn {
            pending,
            ..Newborn::new(warm.birth, vec![warm.record], wish.lifetime, "pool", timings)
        }))
    }

    /// `leased` is what [`Self::lease`] has given.
    pub fn create(
        &self,
        wish: &NewSandbox,
        leased: Option<Newborn>,
        observer: &dyn Observer,
    ) -> Result<Newborn> {
        let engine = self.engine();
        let give_secrets = |vm: &str| {
            let changes =
                wish.secrets.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
            if wish.secrets.is_empty() {
                Ok(())
            } else {
                engine.change_secrets(vm, changes.collect()).map(drop)
            }
        };
        if let Some(mut leased) = leased {
            let (vm, update) = (&leased.records[0].handle(), std::mem::take(&mut leased.pending));
            let fitted = if update.is_empty() { Ok(()) } else { engine.update(vm, update) };
            // If the fault is the wish's, a direct start will tell of it.
            if let Ok(record) =
                fitted.and_then(|()| give_secrets(vm)).and_then(|()| engine.record(vm))
                && record.is_live()
            {
                leased.timings.end("fit the leased VM");
                return Ok(Newborn { records: vec![record], ..leased });
            }
        }
        let (birth, mut timings) =
            (self.tenant.space.births.begin(wish.name.clone(), "sb")?, Timings::default());
        let mut update = wish.update()?;
        update.labels = birth.labels(update.labels);
        let source = || match &wish.template {
            Some(name) => self.tenant.space.template(name).map(|it| Some(it.snapshot)),
            None => Ok(wish.snapshot.clone()),
        };
        let route = if let Some(snapshot) = source()? {
            update.policy.reset |= wish.template.is_some();
            let options = CopyOptions {
                name: Some(birth.name.clone()),
                update,
                mounts: wish.mounts(),
                ..CopyOptions::default()
            };
            let start = |name| engine.fork(Original::Snapshot(name), 1, options.clone());
            // The template may have been replaced since it was looked up.
            let again = |error| source()?.filter(|it| *it != snapshot).map_or(Err(error), start);
            start(snapshot.clone()).or_else(again).and_then(|_| give_secrets(&birth.name))?;
            timings.end("restore");
            "snapshot"
        } else {
            let store = self.store()?;
            let _hold = store.hold()?;
            let spec = VmSpec {
                name: Some(birth.name.clone()),
                ..update.applied_to(&self.spec(wish, &store, observer)?)?
            };
            timings.end("find the image");
            if wish.command.is_some() && !wish.secrets.is_empty() {
                engine.create(spec).and_then(|_| give_secrets(&birth.name))?;
                engine.start(&birth.name, false, None)?;
                timings.end("start with secrets");
            } else {
                engine.run(spec, None, &mut timings).and_then(|_| give_secrets(&birth.name))?;
            }
            "image"
        };
        let record = engine.record(&birth.name)?;
        Ok(Newborn::new(birth, vec![record], wish.lifetime, route, timings))
    }

    fn spec(&self, wish: &NewSandbox, store: &Store, observer: &dyn Observer) -> Result<VmSpec> {
        let image = match (&wish.image, &wish.dockerfile) {
            (Some(name), _) => store.find_or_pull(name, &|_, _| {})?,
            (None, text) => self.space().build_text(
                store,
                text.as_deref().unwrap_or_default(),
                &self.build_options()?,
                observer,
            )?,
        };
        let (mut spec, mounts) =
            (idle_spec(&wish.image.clone().unwrap_or(image.id.short()), &image)?, wish.mounts());
        (spec.mounts.volumes, spec.mounts.shares) = (mounts.volumes, mounts.shares);
        let has_disk = |path: &&String| {
            wish.code_disks.iter().any(|disk| Path::new(path).starts_with(&disk.path))
        };
        spec.mounts.add_image_volumes(image.settings.volumes.keys().filter(|path| !has_disk(path)));
        let usual = spec.command;
        spec.command = Command {
            argv: wish.command.clone().unwrap_or(usual.argv),
            workdir: wish.workdir.clone().or(usual.workdir),
            user: wish.user.clone().or(usual.user),
            ..usual
        };
        Ok(VmSpec { disk: wish.disk_mib.map_or(spec.disk, mib), ..spec })
    }

    pub fn fork(&self, sandbox: &Sandbox, wish: &Forking) -> Result<Newborn> {
        let (engine, mut timings) = (self.engine(), Timings::default());
        let (birth, count) =
            (self.tenant.space.births.begin(wish.name.clone(), "sb")?, wish.count.unwrap_or(1));
        let options = CopyOptions {
            name: Some(birth.name.clone()),
            labels: birth.labels(checked_labels(&wish.labels)?),
            ..CopyOptions::default()
        };
        let names = options.names(count)?;
        engine.fork(Original::Vm(sandbox.handle.clone()), count, options)?;
        timings.end("fork");
        let records =
            names.iter().flatten().map(|name| engine.record(name)).collect::<Result<_>>()?;
        Ok(Newborn::new(birth, records, wish.lifetime, "fork", timings))
    }

    /// Once this returns, they outlive the platform, unless that is transient.
    pub fn claim(&self, newborn: Newborn, replay: Option<Replay>) -> Result<Vec<Arc<Sandbox>>> {
        let (note, tenant) = (Note::new(newborn.lifetime, replay), &self.tenant);
        for record in
            newborn.records.iter().filter(|_| note != Note::default() && !tenant.is_transient)
        {
            tenant.space.notes.put_quickly(record.id.as_str(), &note)?;
        }
        let mut census = lock(&tenant.census);
        let unclaimed = match tenant.is_transient {
            true => Some(Arc::new(newborn.birth)),
            false => newborn.birth.claim().map(|()| None)?,
        };
        let enrol = |record| {
            let sandbox = tenant.enrol(&mut census, record, note.clone());
            unclaimed.iter().for_each(|birth| _ = sandbox.birth.set(birth.clone()));
            sandbox
        };
        Ok(newborn.records.into_iter().map(enrol).collect())
    }
}
