//! Creating, stopping, waking and removing VMs.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use firesteel_proto::channel;
use rustix::process::Signal;

use super::{Service, not_running, order, running};
use crate::calls::{Order, receive_answer};
use crate::care::{Health, Restart};
use crate::changes::Changes;
use crate::folder::io_kind;
use crate::guest::WRITING_GRACE;
use crate::mounts::volume::Volume;
use crate::network::Network;
use crate::record::{Ending, Record, Status, VmId};
use crate::spec::{VmSpec, check_name};
use crate::state::Area;
use crate::vm::{Vm, kill_keeper, missing};

/// A keeper that takes longer over `rm -f` is killed: its VMM may be holding it up on purpose.
const KEEPER_GRACE: Duration = Duration::from_secs(10);

impl Service {
    pub(super) fn create(&self, spec: VmSpec) -> Result<VmId> {
        spec.network
            .networks
            .iter()
            .try_for_each(|name| Network::borrow(&self.state, name).map(drop))?;
        spec.mounts
            .volumes
            .iter()
            .flat_map(|it| &it.name)
            .try_for_each(|name| Volume::ensure(&self.state, name))?;
        let (draft, mut record) = (self.state.draft()?, Record::new(spec));
        crate::mounts::shelf::stock(
            &self.state,
            &draft,
            &record.spec.mounts,
            &mut record.layers.code,
        )?;
        Ok(Vm::publish(&self.state, draft, record)?.record.id)
    }

    pub(super) fn remove(&self, name: &str, force: bool) -> Result<()> {
        self.remove_with(name, force, true)
    }

    /// If it `waits`, the VM's process and memory have gone when this returns.
    pub(super) fn remove_with(&self, name: &str, force: bool, waits: bool) -> Result<()> {
        let vm = match (Vm::find(&self.state, name), force) {
            (Err(error), true) if check_name("VM name", name).is_ok() => {
                // The folder is there, so it is its record that cannot be read.
                kill_keeper(&self.state.open(Area::Vms, name)?.ok_or(error)?)?;
                return self.state.delete(Area::Vms, name);
            }
            (found, _) => found?,
        };
        if force && let Some(keeper) = vm.connect() {
            let writing =
                if vm.record.spec.mounts.outlive() { WRITING_GRACE } else { Duration::ZERO };
            keeper.set_read_timeout(Some(KEEPER_GRACE + writing))?;
            if channel::send(&keeper, &Order::Destroy).is_ok()
                && receive_answer::<Status>(&keeper)
                    .is_err_and(|error| io_kind(&error) == Some(ErrorKind::WouldBlock))
            {
                kill_keeper(&vm.folder)?;
            }
        }
        if !waits && !vm.folder.is_in_place() {
            return Ok(());
        }
        let Some(vm) = vm.lock(&self.state)? else { return Ok(()) };
        let (status, asleep) = (vm.record.status.name(), vm.record.status == Status::Asleep);
        ensure!(
            !vm.record.is_live() && (force || !asleep),
            "the VM {name} is {status}; stop it first, or use `rm -f`"
        );
        // While it is moving, its manifest in the store may be the other host's.
        if crate::migration::Departure::of(&vm.folder)?.is_none() {
            crate::storage::stowage::forget(&self.place, &vm.folder, &vm.record)?;
        }
        self.state.withdraw(vm.folder).map(drop)
    }

    /// A sleeping VM is woken to stop, since its memory holds writes that its disk does not.
    pub(super) fn stop(&self, name: &str, grace: Duration, keep: bool) -> Result<()> {
        loop {
            let vm = self.awake(name)?;
            let has_stopped = !vm.record.is_live()
                || matches!(order(&vm, &Order::Stop { grace, keep })?, Some(Status::Stopped(_)));
            if has_stopped && vm.record.spec.restart == Restart::No {
                return Ok(());
            }
            let Some(mut vm) = vm.lock(&self.state)? else { return Ok(()) };
            if !vm.record.has_processes() {
                return vm.record.restarts.due.take().map_or(Ok(()), |_| vm.save());
            }
        }
    }

    pub(super) fn await_health(&self, name: &str) -> Result<Record> {
        let vm = self.awake(name)?;
        let changes = Changes::watch(&vm.folder)?;
        loop {
            let now = Vm::open(&self.state, vm.record.name())?.ok_or_else(|| missing(name))?.record;
            if now.health != Some(Health::Starting) || !now.is_live() {
                return Ok(now);
            }
            changes.wait(Some(&self.client), None)?;
        }
    }

    pub(super) fn signal(&self, name: &str, signal: i32) -> Result<()> {
        running(&self.awake(name)?)?;
        match signal == Signal::KILL.as_raw() {
            true => self.stop(name, Duration::ZERO, false),
            false => self.tell_running(name, &Order::Signal(signal)),
        }
    }

    pub(super) fn tell_running(&self, name: &str, what: &Order) -> Result<()> {
        let vm = Vm::find(&self.state, name)?;
        order(&vm, what)?.ok_or_else(|| not_running(&vm))
    }

    pub(super) fn sleep(&self, name: &str) -> Result<()> {
        let vm = Vm::find(&self.state, name)?;
        order::<Status>(&vm, &Order::Sleep)?;
        let vm = vm.lock(&self.state)?.ok_or_else(|| missing(name))?;
        // If it is running, someone has woken it already.
        if vm.record.status == Status::Asleep { Ok(()) } else { running(&vm) }
    }

    pub(super) fn wait(&self, name: &str) -> Result<Ending> {
        let mut vm = Vm::find(&self.state, name)?;
        let mut changes = None;
        loop {
            if let Some(Status::Stopped(ending)) = order(&vm, &Order::Wait)? {
                return Ok(ending);
            }
            let Some(now) = vm.lock(&self.state)? else { bail!("the VM {name} has been removed") };
            vm = now;
            vm.unlock()?;
            match (&vm.record.status, &changes) {
                (Status::Stopped(ending), _) => return Ok(ending.clone()),
                (Status::Running | Status::Paused, _) => {}
                (_, None) => changes = Some(Changes::watch(&vm.folder)?),
                (_, Some(changes)) => changes.wait(Some(&self.client), None)?,
            }
        }
    }
}
