//! Creating, listing, copying and removing named volumes.

use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use firesteel_proto::{ByteSize, frame};
use serde::{Deserialize, Serialize};

use super::inspect::room;
use super::{Room, Service, order};
use crate::calls::{VolumeSource, answer};
use crate::export::machine;
use crate::layers::{self, Pile};
use crate::mounts::volume::{self, Volume, VolumeRecord};
use crate::mounts::{Attached, writer};
use crate::record::Record;
use crate::state::{Area, Draft};
use crate::storage::hollow;
use crate::vm::{self, Vm};

#[derive(Debug, Serialize, Deserialize)]
pub struct VolumeDetails {
    pub name: String,
    pub created: SystemTime,
    pub capacity: ByteSize,
    pub files: Room,
    /// The VMs that mount it, in any state.
    pub vms: Vec<String>,
    /// That one of them which is writing it now, or is asleep.
    pub writer: Option<String>,
}

fn users<'a>(vms: &'a [Record], name: &str) -> impl Iterator<Item = &'a Record> {
    vms.iter()
        .filter(move |vm| vm.spec.mounts.volumes.iter().any(|it| it.name.as_deref() == Some(name)))
}

impl Service {
    pub(super) fn create_volume(&self, name: &str, size: ByteSize) -> Result<()> {
        ensure!(
            Volume::create(&self.state, name, volume::usable_size(size)?)?,
            volume::taken(name)
        );
        Ok(())
    }

    pub(super) fn volumes(&self) -> Result<Vec<VolumeDetails>> {
        let (mut all, mut names, vms) =
            (Vec::new(), self.state.names(Area::Volumes)?, Vm::all(&self.state)?);
        names.sort();
        for name in names {
            let Some(folder) = self.state.open(Area::Volumes, &name)? else { continue };
            let VolumeRecord { created, pile } = match folder.read() {
                Err(_) if !folder.is_in_place() => continue,
                record => record?,
            };
            let writes =
                |vm: &&Record| vm.spec.mounts.volumes.iter().any(|it| it.writes() == Some(&name));
            let writer =
                vms.iter().filter(writes).find(|vm| vm.has_processes()).map(|vm| vm.name().into());
            let vms = users(&vms, &name).map(|vm| vm.name().into()).collect();
            all.push(VolumeDetails {
                created,
                capacity: pile.size,
                files: room([folder]),
                vms,
                writer,
                name,
            });
        }
        Ok(all)
    }

    pub(super) fn remove_volume(&self, name: &str) -> Result<()> {
        ensure!(Volume::exists(&self.state, name)?, volume::missing(name));
        let holder = match users(&Vm::all(&self.state)?, name).next() {
            Some(vm) => vm.name().into(),
            None => match Volume::lock_folder(&self.state, name, None)? {
                Ok((_writer, _, folder)) => return self.state.withdraw(folder).map(drop),
                Err(holder) => holder,
            },
        };
        bail!(
            firesteel_proto::agent::FailureKind::WrongState
                .saying(format_args!("the VM {holder} has the volume {name}; remove that first"))
        )
    }

    pub(super) fn grow_volume(&self, name: &str, size: ByteSize) -> Result<()> {
        writer::grow(&self.place, name, volume::usable_size(size)?)
    }

    /// Gives a draft with the volume's content as of now, as sealed layers.
    pub(super) fn capture_volume(&self, source: &VolumeSource) -> Result<(Draft, Pile)> {
        let draft = self.state.draft()?;
        let (name, target) = match source {
            VolumeSource::Named(name) => {
                return writer::capture(&self.place, name, &draft).map(|pile| (draft, pile));
            }
            VolumeSource::Mounted { vm, target } => (vm, target),
        };
        let vm = self.awake(name)?;
        if let Some(pile) = order(&vm, &writer::capture_order(target.clone(), &draft)?)? {
            return Ok((draft, pile));
        }
        let mut vm = vm.lock(&self.state)?.ok_or_else(|| vm::missing(name))?;
        ensure!(!vm.record.has_processes(), "the VM {name} has just started; try again");
        let index = vm.record.spec.mounts.volume_at(target)?;
        let pile = self
            .capture_at_rest(&mut vm, &mut Attached::default(), &draft)?
            .layers
            .volumes
            .remove(index);
        ensure!(!pile.files.is_empty(), "the VM {name} has never run, so it has no volume yet");
        layers::remove_others(&pile.files, &draft).map(|()| (draft, pile))
    }

    pub(super) fn add_volume(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<(Draft, Pile)>,
    ) -> Result<()> {
        ensure!(!Volume::exists(&self.state, name)?, volume::taken(name));
        let (draft, mut pile) = make()?;
        pile.files.iter().try_for_each(|file| draft.sync_file(file))?;
        layers::add_top(&draft, &mut pile.files)?;
        ensure!(Volume::publish(&self.state, draft, name, pile)?, volume::taken(name));
        Ok(())
    }

    pub(super) fn clone_volume(&self, source: &VolumeSource, name: &str) -> Result<()> {
        self.add_volume(name, || self.capture_volume(source))
    }

    pub(super) fn export_volume(&self, source: &VolumeSource) {
        match self.capture_volume(source) {
            Ok((draft, pile)) => self.pour((), |output| {
                hollow::complete(&self.place, &draft, &pile.files)?;
                machine::write_pages(&draft, &pile.files, output)
            }),
            Err(error) => answer::<()>(&self.client, Err(error)),
        }
    }

    pub(super) fn import_volume(&self, name: &str) -> Result<()> {
        self.add_volume(name, || {
            self.state.sweep()?;
            let draft = self.state.draft()?;
            answer(&self.client, Ok(()));
            let (file, mut layer) =
                machine::read_pages(&mut &self.client, &draft, volume::LARGEST)?;
            layer.commit()?;
            ensure!(frame::receive::<bool>(&self.client)?, "it changed while it was being read");
            Ok((draft, Pile { size: ByteSize(layer.size()), files: vec![file] }))
        })
    }
}
