//! Taking snapshots of VMs, and putting VMs back to them.

use std::mem::take;

use anyhow::{Result, anyhow, bail, ensure};
use firesteel_proto::channel::Handle;

use super::{Service, order};
use crate::calls::Order;
use crate::layers::{self, Layers, Pile};
use crate::mounts::volume::Volume;
use crate::mounts::{Attached, VolumeMount, writer};
use crate::record::{Ending, Status};
use crate::snapshot::{self, Manifest, Snapshot, Source};
use crate::spec::{VmSpec, check_name};
use crate::state::{Area, Draft, random_hex};
use crate::vm::{Vm, missing};

pub(super) fn manifest(vm: &Vm, layers: Layers) -> Manifest {
    Manifest::new(Some(Source::of(&vm.record)), layers)
}

impl Service {
    /// Saves a VM in any state into a draft, whose layers may not have reached the disk yet.
    pub(super) fn capture(&self, mut vm: Vm) -> Result<(Draft, Manifest)> {
        let (draft, name) = (self.state.draft()?, vm.record.name().to_owned());
        loop {
            let folder = Handle::new(draft.as_file().try_clone()?);
            if let Some(layers) = order(&vm, &Order::Snapshot { folder, path: draft.path.clone() })?
            {
                return Ok((draft, manifest(&vm, layers)));
            }
            vm = vm.lock(&self.state)?.ok_or_else(|| missing(&name))?;
            if !vm.record.is_live() {
                let manifest = self.capture_at_rest(&mut vm, &mut Attached::default(), &draft)?;
                return Ok((draft, manifest));
            }
            vm.unlock()?;
        }
    }

    pub(super) fn create_snapshot(&self, vm: &str, name: &str) -> Result<()> {
        Snapshot::check_free(&self.state, name)?;
        let (draft, manifest) = self.capture(Vm::find(&self.state, vm)?)?;
        manifest.publish(&self.state, draft, name)
    }

    pub(super) fn remove_snapshot(&self, name: &str) -> Result<()> {
        check_name("snapshot name", name)?;
        self.state.open(Area::Snapshots, name)?.ok_or_else(|| snapshot::missing(name))?;
        self.state.delete(Area::Snapshots, name)
    }

    /// The VM is asleep in between, so a crash at any step leaves it whole: before or after.
    pub(super) fn rollback(&self, name: &str, snapshot: &str) -> Result<String> {
        let target = Snapshot::find(&self.state, snapshot)?;
        let mut vm = Vm::find(&self.state, name)?;
        let was_live = vm.record.is_live();
        loop {
            order::<Status>(&vm, &Order::Sleep)?;
            vm = vm.lock(&self.state)?.ok_or_else(|| missing(name))?;
            if !vm.record.is_live() {
                break;
            }
            vm.unlock()?;
        }
        let replaced = self.replace(&mut vm, &target);
        drop(vm);
        match replaced {
            Ok(undo) => {
                let hint = || format!("`firesteel rollback {name} {undo}` undoes this rollback");
                self.awake(name).map_err(|error| anyhow!("{error:#}; {}", hint())).map(|_| undo)
            }
            Err(error) if was_live => self.awake(name).and(Err(error)),
            Err(error) => Err(error),
        }
    }

    /// Saves a locked VM that is not running, and gives it the content of `target` instead.
    fn replace(&self, vm: &mut Vm, target: &Snapshot) -> Result<String> {
        vm.make_own(&self.place)?;
        let saved = &target.source()?.spec;
        let name = vm.record.name();
        let same_cards = saved.network.mode.cards() == vm.record.spec.network.mode.cards();
        ensure!(
            same_cards || !target.manifest.has_memory(),
            "the snapshot is of a VM with another `--net` than {name} has"
        );
        let own = &vm.record.spec.mounts;
        if let Some(path) =
            saved.mounts.writable_paths().find(|&path| own.writable_paths().all(|it| it != path))
        {
            bail!("the snapshot is of a VM that can write {}, which {name} cannot", path.display());
        }
        let undo = format!("{}-undo-{}", &name[..name.len().min(48)], random_hex(6));
        // A named volume goes back too, if the VM has it now. Of any other it gets a branch.
        let mut mounts = saved.mounts.clone();
        for volume in &mut mounts.volumes {
            let is_own = own
                .volumes
                .iter()
                .any(|it| (&it.name, it.writable) == (&volume.name, volume.writable));
            volume.name.take_if(|_| !is_own);
        }
        let (mut held, draft) =
            (Attached::claim(&self.state, own, &vm.record)?, self.state.draft()?);
        held.unlock()?;
        self.capture_at_rest(vm, &mut held, &draft)?.publish(&self.state, draft, &undo)?;

        let mut layers = target.share_with(&vm.folder)?;
        layers.add_tops(&vm.folder)?;
        let mut adoptions = Vec::new();
        for (mount, pile) in mounts.volumes.iter().zip(&mut layers.volumes) {
            let is_same = |own: &VolumeMount| own.writes().is_some() && own.name == mount.name;
            if let Some(index) = vm.record.spec.mounts.volumes.iter().position(is_same) {
                // A sleeping VM keeps its own note of them, and so its wake can make up for a crash.
                adoptions
                    .push((index, if layers.memory.is_some() { pile.clone() } else { take(pile) }));
            }
        }
        held.0.values().try_for_each(Volume::keep_claim)?;
        let stopped = Status::Stopped(Ending { code: 0, ..Ending::killed() });
        let record = &mut vm.record;
        record.set_status(if layers.memory.is_some() { Status::Asleep } else { stopped });
        let VmSpec { name, hostname, labels, remove, jailer, network, .. } = record.spec.clone();
        record.spec =
            VmSpec { name, hostname, labels, remove, jailer, network, mounts, ..saved.clone() };
        record.layers = layers;
        (record.health, record.restarts) =
            (target.source()?.standing.health.clone(), Default::default());
        vm.save()?;
        for (index, pile) in adoptions {
            held.0.get_mut(&index).map_or(Ok(()), |volume| volume.adopt(&vm.folder, pile))?;
        }
        vm.record.layers.remove_others(&vm.folder).map(|()| undo)
    }

    /// Links the layers of a locked VM that is not running into `draft`, with those of its named
    /// volumes. The caller may have `held` some of those.
    pub(super) fn capture_at_rest(
        &self,
        vm: &mut Vm,
        held: &mut Attached,
        draft: &Draft,
    ) -> Result<Manifest> {
        let is_asleep = vm.record.status == Status::Asleep;
        let mut changed = false;
        for (files, size) in vm.record.layers.disks(vm.record.spec.disk).filter(|_| !is_asleep) {
            changed |= layers::seal_at_rest(&vm.folder, files, size)?;
        }
        if changed {
            vm.save_and_tidy()?;
        }
        let (mut layers, mounts) = (vm.record.layers.sealed(), &vm.record.spec.mounts.volumes);
        layers.seal_and_link(&vm.folder, draft)?;
        layers.volumes.resize_with(mounts.len(), Pile::default);
        for (index, mount) in mounts.iter().enumerate().filter(|_| !is_asleep) {
            layers.volumes[index] = match (held.0.get_mut(&index), &mount.name) {
                (Some(volume), _) => volume.share_with(draft)?,
                (None, Some(name)) => writer::capture(&self.place, name, draft)?,
                (None, None) => continue,
            };
        }
        layers.remove_others(draft)?;
        Ok(manifest(vm, layers))
    }
}
