//! The devices behind a VM's mounts, opened for its start.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use firesteel_proto::channel::Handle;
use firesteel_proto::vmm::{Device, SHARES_SLOT, SHELF_SLOT};

use super::volume::{self, Volume};
use super::{MountSpec, writer};
use crate::calls::Place;
use crate::folder::Folder;
use crate::layers::{self, Pile};
use crate::outside;
use crate::record::Record;
use crate::state::State;

/// The named volumes that a VM writes, by their index in its spec.
#[derive(Default)]
pub struct Attached(pub BTreeMap<usize, Volume>);

impl Attached {
    /// They stay locked.
    pub fn claim(state: &State, mounts: &MountSpec, vm: &Record) -> Result<Self> {
        let named =
            mounts.volumes.iter().enumerate().filter_map(|(index, it)| Some((it.writes()?, index)));
        // In one order for all VMs, so that no two wait for each other.
        let named = BTreeMap::from_iter(named).into_iter();
        named
            .map(|(name, index)| Ok((index, Volume::claim(state, name, vm)?)))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Brings the volumes in `record` up to date, whose layers are in `folder`.
    pub fn open(
        place: &Place,
        folder: &Folder,
        record: &mut Record,
    ) -> Result<(Self, Vec<(u8, Device)>)> {
        let (state, mounts, is_warm) =
            (place.state(), &record.spec.mounts, record.layers.memory.is_some());
        let mut devices = host_devices(place, mounts)?;
        record.layers.volumes.resize_with(mounts.volumes.len(), Pile::default);
        for (mount, pile) in mounts.volumes.iter().zip(&mut record.layers.volumes) {
            match &mount.name {
                None if pile.files.is_empty() => {
                    *pile = volume::new_pile(folder, volume::DEFAULT_SIZE)?
                }
                Some(name) if !mount.writable && (!is_warm || pile.files.is_empty()) => {
                    Volume::ensure(&state, name)?;
                    *pile = writer::capture(place, name, folder)?;
                    layers::add_top(folder, &mut pile.files)?;
                }
                _ => {}
            }
        }
        let mut attached = Self::claim(&state, mounts, record)?;
        for (index, slot) in mounts.volume_slots().enumerate() {
            let Some(volume) = attached.0.get_mut(&index) else {
                let Pile { size, files } = &record.layers.volumes[index];
                devices.push((slot, layers::device(folder, files, *size, !record.spec.remove)?));
                continue;
            };
            // A sleeping VM has the content that its memory goes with.
            let saved = std::mem::take(&mut record.layers.volumes[index]);
            if !saved.files.is_empty() {
                if volume.was_written_by(record) {
                    volume.adopt(folder, saved)?;
                } else {
                    ensure!(
                        !is_warm,
                        "another VM has had its volume since; `--cold` starts it anew"
                    );
                }
            }
            let Pile { size, files } = &volume.record.pile;
            layers::settle(&volume.folder, files, *size)?;
            devices.push((slot, layers::device(&volume.folder, files, *size, true)?));
        }
        if !record.layers.code.is_empty() {
            let bays = record
                .layers
                .code
                .iter()
                .map(|bay| Ok((bay.number, Handle::new(folder.read_file(&bay.file)?))));
            devices.push((SHELF_SLOT, Device::Shelf(bays.collect::<Result<_>>()?)));
        }
        Ok((attached, devices))
    }

    /// Lets others see who has the volumes, once that VM can be found.
    pub fn unlock(&self) -> Result<()> {
        self.0.values().try_for_each(|volume| Ok(volume.folder.as_file().unlock()?))
    }
}

fn host_devices(place: &Place, mounts: &MountSpec) -> Result<Vec<(u8, Device)>> {
    const IMPORTED: &str = "an imported snapshot names no path of this host";
    for share in &mounts.shares {
        ensure!(
            share.source.is_absolute(),
            "{IMPORTED}; restore it with `-v SOURCE:{}`",
            share.target
        );
    }
    let mut devices = Vec::new();
    for (slot, drive) in mounts.drive_slots().zip(&mounts.drives) {
        ensure!(drive.source.is_absolute(), "{IMPORTED}; restore it with `--drive FILE`");
        let file = outside::open_drive(&place.outside, drive)?;
        devices.push((
            slot,
            Device::Drive {
                file,
                writable: drive.writable,
                may_differ: drive.shared,
                traits: Default::default(),
            },
        ));
    }
    if !mounts.shares.is_empty() {
        devices.push((
            SHARES_SLOT,
            Device::Shares(outside::open_shares(&place.outside, &mounts.shares)?),
        ));
    }
    Ok(devices)
}
