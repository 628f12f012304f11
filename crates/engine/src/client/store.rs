//! The object store: snapshots, volumes and VMs in it.

use std::time::Duration;

use anyhow::Result;
use firesteel_proto::ByteSize;
use firesteel_store::{Pruned, Settings};

use super::{Engine, Way};
use crate::calls::{Call, Tools, Transfer};
use crate::record::Record;
use crate::storage::parcel::{Stored, StoredKind, Stowed};

impl Engine {
    /// Whether this machine has a store set. A server is not asked.
    pub fn has_store(&self) -> Result<bool> {
        let Way::Here(host) = &self.way else { return Ok(false) };
        Ok(Settings::of(&host.tenancy().home)?.is_some())
    }

    /// Gives how much the store did not have yet. `luggage` is any text to keep with it.
    pub fn push(&self, what: Transfer, luggage: String, replace: bool) -> Result<ByteSize> {
        self.call(Call::Push { what, luggage, replace })
    }

    /// If it is `lazy`, RAM and disks are fetched as VMs come to need them.
    pub fn pull(&self, what: Transfer, lazy: bool) -> Result<()> {
        self.call(Call::Pull { what, lazy })
    }

    pub fn stored(&self, kind: Option<StoredKind>) -> Result<Vec<Stored>> {
        self.call(Call::Stored(kind))
    }

    pub fn find_stored(&self, kind: StoredKind, name: &str) -> Result<Option<Stored>> {
        self.call(Call::FindStored(kind, name.into()))
    }

    /// A VM needs `force`.
    pub fn remove_stored(&self, kind: StoredKind, name: &str, force: bool) -> Result<()> {
        self.call(Call::RemoveStored { kind, name: name.into(), force })
    }

    /// Deletes the chunks that nothing uses. Pins older than `pin_life` no longer count.
    pub fn prune_store(&self, pin_life: Option<Duration>) -> Result<Pruned> {
        self.call(Call::PruneStore(pin_life))
    }

    /// Stores a VM under its id. One that is live carries on here. One that sleeps is then free for any
    /// host to wake, unless it has woken meanwhile.
    pub fn stow(&self, vm: &str, luggage: String) -> Result<()> {
        self.call(Call::Stow { vm: vm.into(), luggage })
    }

    pub fn stowed(&self) -> Result<Vec<Stowed>> {
        Ok(self.stored(Some(StoredKind::Vm))?.into_iter().flat_map(|it| it.vm).collect())
    }

    pub fn find_stowed(&self, id: &str) -> Result<Option<Stowed>> {
        Ok(self.find_stored(StoredKind::Vm, id)?.and_then(|it| it.vm))
    }

    /// Gives this host a sleeping copy of a VM that is free in the store, by its id or its name, in
    /// place of one that is out of date. Says whether it has, or has found the VM here.
    pub fn recall(&self, vm: &str) -> Result<(Record, bool)> {
        let mut found = Vec::from_iter(self.find_stowed(vm)?);
        if found.is_empty() {
            found = self.stowed()?.into_iter().filter(|it| it.name == vm).collect();
        }
        anyhow::ensure!(found.len() < 2, "the store has several VMs named {vm}; give an id");
        let Stowed { id, restarts, .. } = found.pop().ok_or_else(|| StoredKind::Vm.missing(vm))?;
        let tools = if restarts { self.tools_with(None)? } else { Tools::none() };
        self.call(Call::Recall { id, tools })
    }

    /// Frees a VM whose lease has surely run out, unless its `turn` has changed. Says whether it has.
    pub fn revoke(&self, id: &str, turn: &str) -> Result<bool> {
        self.call(Call::Revoke { id: id.into(), turn: turn.into() })
    }

    /// Says whether the VM is still this host's, and if so changes its turn. From then on the VM stands
    /// still whenever `period` has passed since the last such change, or since it was started.
    pub fn renew(&self, vm: &str, period: Duration) -> Result<bool> {
        self.call(Call::Renew { vm: vm.into(), period })
    }
}
