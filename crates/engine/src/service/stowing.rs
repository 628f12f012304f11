//! VMs in the store, where another host can wake them, and the leases of those that may fail over.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use firesteel_proto::agent::FailureKind::WrongState;

use super::Service;
use crate::calls::{Order, Tools};
use crate::export;
use crate::keepers::order;
use crate::lease::Lease;
use crate::migration::Departure;
use crate::record::{Record, Status};
use crate::secrets::Secrets;
use crate::storage::depot::{Depot, If};
use crate::storage::parcel::{Content, Packing, Parcel, StoredKind};
use crate::storage::stowage::{self, Stowage};
use crate::vm::Vm;

fn is_released(vm: &Vm) -> Result<bool> {
    Ok(Stowage::of(&vm.folder)?.is_some_and(|it| it.is_released()))
}

impl Service {
    pub(super) fn stow(&self, name: &str, luggage: String) -> Result<()> {
        let (place, vm) = (&self.place, Vm::find(&self.state, name)?);
        if is_released(&vm)? {
            return Ok(());
        }
        vm.record.check_stowable()?;
        ensure!(vm.record.has_processes(), super::not_running(&vm));
        let (depot, before) = (&Depot::open(place)?, vm.record.clone());
        let (draft, manifest) = self.capture(vm)?;
        let mut record = before.for_elsewhere(manifest.layers);
        ensure!(record.layers.memory.is_some(), WrongState.saying("the VM has just stopped"));
        record.set_status(Status::Asleep);
        let content =
            |secrets, lease| Content::Vm { record: record.clone().into(), secrets, lease };
        let mut parcel = Parcel::new(content(Secrets::default(), None), luggage);
        parcel.pack(&Packing { place, depot, folder: &draft }, &record.layers, &record.spec)?;

        let vm = Vm::claim(&self.state, &before.handle())?;
        Departure::check_none(&vm)?;
        // What was packed must be all that there is of one that is to be released.
        let is_same = |now: &Record| (now.since, &now.spec) == (before.since, &before.spec);
        if is_released(&vm)? || !before.is_live() && !is_same(&vm.record) {
            return Ok(());
        }
        parcel.content = content(Secrets::of(&vm.folder)?, Lease::of(&vm.folder)?);
        stowage::commit(depot, &vm, parcel, !before.is_live())
    }

    pub(super) fn recall(&self, id: &str, tools: Tools) -> Result<(Record, bool)> {
        let (place, depot, key) =
            (&self.place, &Depot::open(&self.place)?, StoredKind::Vm.key(id)?);
        let (parcel, _) = Parcel::read(depot, &key)?.ok_or_else(|| StoredKind::Vm.missing(id))?;
        let Content::Vm { record, secrets, lease } = &parcel.content else {
            bail!("{key} is no VM")
        };
        let mut record = Record {
            kernel: tools.kernel,
            luggage: Some(parcel.luggage.clone()),
            ..(**record).clone()
        };
        export::check(&record.spec, &record.layers).and(record.check_stowable())?;
        ensure!(record.id.as_str() == id && record.status == Status::Asleep, "{key} is damaged");
        // Locked, if it is there and out of date.
        let stale = |record: &Record| {
            let found =
                Vm::open(&self.state, record.name())?.filter(|vm| vm.record.id == record.id);
            let Some(vm) = found.map(|vm| vm.lock(&self.state)).transpose()?.flatten() else {
                return anyhow::Ok(Ok(None));
            };
            let is_own = Stowage::of(&vm.folder)?.is_none_or(|own| own.may_take(&parcel));
            Ok(if is_own || vm.record.is_live() { Err(vm.record) } else { Ok(Some(vm)) })
        };
        if let Err(own) = stale(&record)? {
            return Ok((own, false));
        }
        let busy = format!("another host has the VM {}", record.name());
        ensure!(parcel.tenure.is_free, WrongState.saying(busy));
        let draft = self.state.draft()?;
        parcel.unpack(
            &Packing { place, depot, folder: &draft },
            &mut record.layers,
            &record.spec,
            true,
        )?;
        record.layers.sync(&draft).and_then(|()| record.layers.add_tops(&draft))?;
        draft.write(secrets, true)?;
        lease.iter().try_for_each(|lease| draft.write(lease, true))?;
        draft.write(&Stowage::for_copy_of(&parcel), true)?;
        match stale(&record)? {
            Err(own) => return Ok((own, false)),
            // With the old copy locked, so that this cannot be a view from before it was stored.
            Ok(old) => {
                parcel.check_unchanged(depot, &key)?;
                old.map(|vm| self.state.withdraw(vm.folder)).transpose()?;
            }
        }
        Ok((Vm::publish(&self.state, draft, record)?.record, true))
    }

    pub(super) fn revoke(&self, id: &str, turn: &str) -> Result<bool> {
        let (depot, key) = (Depot::open(&self.place)?, StoredKind::Vm.key(id)?);
        let found = Parcel::read(&depot, &key)?.filter(|(it, _)| it.tenure.turn == turn);
        let Some((mut parcel, version)) = found else { return Ok(false) };
        let is_leased = matches!(parcel.content, Content::Vm { lease: Some(_), .. });
        ensure!(is_leased, WrongState.saying("the VM has no lease, so it may be running still"));
        (parcel.tenure.holder, parcel.tenure.is_free) = (None, true);
        parcel.write(&depot, &key, If::Version(version))
    }

    pub(super) fn renew(&self, name: &str, period: Duration) -> Result<bool> {
        let (lease, vm) = (Lease { period }, Vm::claim(&self.state, name)?);
        // From before the write, so that no delay after it can lengthen the lease.
        let deadline = lease.deadline();
        if let Some(own) = Stowage::of(&vm.folder)?.filter(Stowage::is_held)
            && !own.take(&Depot::open(&self.place)?, &vm.record)?
        {
            return Ok(false);
        }
        if Lease::of(&vm.folder)? != Some(lease) {
            vm.folder.write(&lease, true)?;
        }
        let is_unwatched = vm.record.is_live() && !deadline.announce(&vm.folder)?;
        vm.unlock()?;
        if is_unwatched {
            order::<()>(&vm, &Order::EnforceLease(deadline))?;
        }
        Ok(true)
    }
}
