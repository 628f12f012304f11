//! Changing a VM's size, and asking its guest how it uses its memory.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::frame;
use firesteel_proto::vmm::GuestMemory;

use super::{Service, order};
use crate::calls::Order;
use crate::mounts::shelf;
use crate::record::Status;
use crate::spec::Update;
use crate::vm::{Vm, missing};

/// A guest that takes longer is shown without its figures.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

impl Service {
    pub(super) fn update(&self, name: &str, update: Update) -> Result<()> {
        let vm = self.awake(name)?;
        if order::<()>(&vm, &Order::Update(update.clone().into()))?.is_some() {
            return Ok(());
        }
        let mut vm = vm.lock(&self.state)?.ok_or_else(|| missing(name))?;
        let status = &vm.record.status;
        ensure!(
            matches!(status, Status::Created | Status::Stopped(_)),
            "the VM {name} is now {}; try again",
            status.name()
        );
        vm.make_own(&self.place)?;
        vm.record.spec = update.applied_to(&vm.record.spec)?;
        let (mounts, bays) = (&vm.record.spec.mounts, &mut vm.record.layers.code);
        shelf::stock(&self.state, &vm.folder, mounts, bays)?;
        bays.retain(|bay| bay.is_mounted(mounts));
        vm.save_and_tidy()
    }
}

/// `None` unless the VM is running and its guest answers.
pub(super) fn guest_memory(vm: &Vm) -> Option<GuestMemory> {
    let keeper = (vm.record.status == Status::Running).then(|| vm.connect())??;
    let (socket, far) = UnixStream::pair().ok()?;
    socket.set_read_timeout(Some(PATIENCE)).ok()?;
    channel::send(&keeper, &Order::GuestMemory(Handle::new(far))).ok()?;
    frame::receive(&socket).ok()
}
