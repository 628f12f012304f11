//! Which copy of a VM in the store may run.
//!
//! Its manifest is changed only by conditional writes. Each local copy has a key of its own, and runs
//! only after it has made itself the holder, so no two ever do.

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::agent::FailureKind::WrongState;
use serde::{Deserialize, Serialize};

use super::depot::{Depot, If};
use super::parcel::{Parcel, StoredKind};
use crate::calls::Place;
use crate::folder::{Document, Folder, if_found};
use crate::lease::Lease;
use crate::record::Record;
use crate::state::random_hex;
use crate::vm::Vm;

#[derive(Clone, Serialize, Deserialize)]
pub struct Stowage {
    key: String,
    stage: Stage,
}

/// The last two have the id of the parcel whose content is this copy's.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    /// Its first manifest may or may not have been stored.
    New,
    Held,
    Releasing(String),
    Released(String),
}

impl Document for Stowage {
    const FILE: &str = "stowage.json";
    const FORMAT: u32 = 1;
}

fn key_of(vm: &Record) -> Result<String> {
    StoredKind::Vm.key(vm.id.as_str())
}

fn taken(vm: &Record) -> anyhow::Error {
    let name = vm.name();
    WrongState
        .saying(format_args!(
            "another host has had the VM {name} since, so this copy is out of date; \
             `firesteel fork {name}` runs it as a new VM, and `firesteel rm -f {name}` removes it"
        ))
        .into()
}

impl Stowage {
    pub fn of(folder: &Folder) -> Result<Option<Self>> {
        if_found(folder.read())
    }

    /// For a new copy of a VM that is free.
    pub fn for_copy_of(parcel: &Parcel) -> Self {
        Self { key: random_hex(24), stage: Stage::Released(parcel.id.clone()) }
    }

    pub fn is_released(&self) -> bool {
        matches!(self.stage, Stage::Released(_))
    }

    pub fn is_held(&self) -> bool {
        matches!(self.stage, Stage::New | Stage::Held)
    }

    /// Whether no other host can have had the VM, whatever the store says.
    fn is_only_copy(&self, folder: &Folder) -> Result<bool> {
        Ok(self.is_held() && Lease::of(folder)?.is_none())
    }

    pub fn may_take(&self, parcel: &Parcel) -> bool {
        let is_current =
            matches!(&self.stage, Stage::Releasing(id) | Stage::Released(id) if *id == parcel.id);
        parcel.tenure.holder.as_ref() == Some(&self.key) || parcel.tenure.is_free && is_current
    }

    /// Makes this copy the holder, and says whether it could be.
    pub fn take(&self, depot: &Depot, vm: &Record) -> Result<bool> {
        let key = key_of(vm)?;
        loop {
            let Some((mut parcel, version)) = Parcel::read(depot, &key)? else {
                return Ok(self.stage == Stage::New);
            };
            if !self.may_take(&parcel) {
                return Ok(false);
            }
            (parcel.tenure.holder, parcel.tenure.is_free) = (Some(self.key.clone()), false);
            if parcel.write(depot, &key, If::Version(version))? {
                return Ok(true);
            }
        }
    }
}

/// For a locked VM that is to run or change. It asks the store only if another host could have it.
pub fn claim(place: &Place, vm: &Vm) -> Result<()> {
    let Some(own) = Stowage::of(&vm.folder)? else { return Ok(()) };
    if own.is_only_copy(&vm.folder)? {
        return Ok(());
    }
    let is_taken = Depot::open(place).and_then(|depot| own.take(&depot, &vm.record));
    ensure!(is_taken.context("cannot make sure that no other host has the VM")?, taken(&vm.record));
    if own.is_held() {
        Ok(())
    } else {
        vm.folder.write(&Stowage { stage: Stage::Held, ..own }, true)
    }
}

/// Stores the manifest of a locked VM. If it is `released`, any host may then wake it.
pub fn commit(depot: &Depot, vm: &Vm, mut parcel: Parcel, released: bool) -> Result<()> {
    let (key, old) = (key_of(&vm.record)?, Stowage::of(&vm.folder)?);
    let found = Parcel::read(depot, &key)?;
    let condition = match (found, &old) {
        (Some((theirs, version)), Some(old)) if old.may_take(&theirs) => If::Version(version),
        (None, None) => If::Absent,
        (None, Some(old)) if old.stage == Stage::New || old.is_only_copy(&vm.folder)? => If::Absent,
        _ => bail!(taken(&vm.record)),
    };
    let mut own = old.unwrap_or_else(|| Stowage { key: random_hex(24), stage: Stage::New });
    vm.folder.write(&own, true)?;
    // Not free yet: after a crash, this copy must be able to tell its own write from another's.
    parcel.tenure.holder = Some(own.key.clone());
    ensure!(parcel.write(depot, &key, condition)?, taken(&vm.record));
    own.stage = if released { Stage::Releasing(parcel.id.clone()) } else { Stage::Held };
    vm.folder.write(&own, true)?;
    if released {
        let (found, version) = Parcel::read(depot, &key)?.ok_or_else(|| taken(&vm.record))?;
        parcel.tenure.is_free = true;
        ensure!(
            own.may_take(&found) && parcel.write(depot, &key, If::Version(version))?,
            taken(&vm.record)
        );
        vm.folder.write(&Stowage { stage: Stage::Released(parcel.id), ..own }, true)?;
    }
    Ok(())
}

/// Deletes the manifest of a VM that is being removed, unless another host has the VM.
pub fn forget(place: &Place, folder: &Folder, vm: &Record) -> Result<()> {
    let Some(own) = Stowage::of(folder)? else { return Ok(()) };
    let delete = || match Depot::open_if_set(place)? {
        Some(depot) if own.take(&depot, vm)? => depot.delete(&key_of(vm)?),
        _ => Ok(()),
    };
    match delete() {
        // No host wakes it from there, and the store's outage must not keep it alive here.
        Err(_) if own.is_held() => Ok(()),
        deleted => deleted.context("cannot remove the VM from the store"),
    }
}
