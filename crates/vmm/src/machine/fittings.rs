//! What a machine has for a guest with a kernel of its own.

use anyhow::{Context, Result};
use firesteel_devices::virtio::net::Net;
use firesteel_devices::virtio::vsock::Vsock;
use firesteel_proto::lock;
use firesteel_proto::vmm::{Fittings, Report};

use super::{Board, Machine};

impl Board {
    pub(super) fn fit(&self, fittings: Fittings, is_restored: bool) {
        let (bus, input) = (self.bus.clone(), fittings.console_input.into_file());
        lock(&bus.console.serial)
            .copy_to(fittings.console_output.into_file(), fittings.console_limit);
        *lock(&bus.boot_timer) = fittings.boot_timer.then(|| self.reporter.clone());
        self.threads.ask(Box::new(move || bus.console.type_in(input)));
        // These have work that the guest does not ask for.
        for (_, slot) in self.bus.slots().filter(|_| is_restored) {
            let mut frozen = slot.freeze();
            if frozen.device::<Net>().is_some() || frozen.device::<Vsock>().is_some() {
                slot.wake();
            }
        }
    }
}

impl Machine {
    pub fn press_ctrl_alt_del(&self) -> Result<Report> {
        let keyboard = self.board.bus.keyboard.as_ref().context("the machine has no keyboard")?;
        lock(keyboard).press_ctrl_alt_del().map(|()| Report::Done)
    }
}
