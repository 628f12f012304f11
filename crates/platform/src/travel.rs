//! Sandboxes that go to the store or to another host, and take their lifetime along.

use std::sync::Arc;

use anyhow::Result;
use firesteel_engine::{Destination, Engine, Record, Status, parse_document, print_document};
use firesteel_proto::{ByteSize, lock};

use crate::sandbox::{Note, Sandbox};
use crate::space::Space;
use crate::tenant::Tenant;

impl Space {
    /// What a VM takes along.
    pub fn luggage(&self, vm: &Record) -> Result<String> {
        let note = self.note_of(vm).unwrap_or_default();
        Ok(String::from_utf8(print_document(&note)?)?)
    }

    /// A power cut may have left a note empty. Its VM then stays for good.
    pub(crate) fn note_of(&self, vm: &Record) -> Option<Note> {
        let brought = || parse_document(vm.luggage.as_ref()?.as_bytes()).ok();
        self.notes.get(vm.id.as_str()).ok().flatten().or_else(brought)
    }

    /// Writes a VM to the store, as [`Engine::stow`] does.
    pub fn stow(&self, vm: &Record) -> Result<()> {
        self.engine.stow(&vm.handle(), self.luggage(vm)?)
    }

    /// The same for one that is asleep, if a store is set and the VM could wake elsewhere. Says
    /// whether it was due.
    pub fn stow_if_asleep(&self, vm: &Record) -> Result<bool> {
        let is_due = vm.status == Status::Asleep
            && !vm.remarks.is_stowed
            && vm.remarks.moving_to.is_none()
            && vm.check_stowable().is_ok();
        if is_due && self.engine.has_store()? { self.stow(vm).map(|()| true) } else { Ok(false) }
    }

    pub fn migrate(&self, vm: &str, to: &Destination) -> Result<ByteSize> {
        let record = self.engine.record(vm)?;
        self.engine.migrate(vm, to, Some(self.luggage(&record)?))
    }
}

impl Tenant {
    /// Its engine has no guard.
    pub fn own_space(&self) -> &Space {
        &self.space
    }

    pub fn own_engine(&self) -> &Engine {
        &self.space.engine
    }

    pub fn stow_if_asleep(&self, sandbox: &Sandbox) -> Result<()> {
        let was_due = self.space.stow_if_asleep(&sandbox.record(Record::clone))?;
        if was_due { self.look_at(sandbox) } else { Ok(()) }
    }

    /// Makes a VM that is free in the store a sleeping sandbox here, by its id or its name.
    pub fn recall(&self, vm: &str) -> Result<Arc<Sandbox>> {
        let (record, is_new) = self.space.engine.recall(vm)?;
        if is_new {
            // Any note here is from before it last left.
            self.space.notes.remove(record.id.as_str())?;
        }
        let sandbox = self.find(record.id.as_str())?;
        *lock(&sandbox.note) = self.space.note_of(&record).unwrap_or_default();
        Ok(sandbox)
    }
}
