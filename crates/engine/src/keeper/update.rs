//! Changes a running VM's size, rates, policy and code disks. The layers of `Result` are as in [`super::orders`].

use anyhow::Result;

use super::Keeper;
use crate::spec::{Update, VmSpec};

impl Keeper {
    pub(super) fn update(&mut self, update: &Update) -> Result<Result<()>> {
        let record = &self.vm.record;
        let resizes = update.vcpus.is_some() || update.memory.or(update.balloon).is_some();
        let remounts = !update.disks.is_empty();
        if (resizes || remounts)
            && let Err(error) = self.check_not_paused()
        {
            return Ok(Err(error));
        }
        let spec = match update.applied_to(&record.spec) {
            Ok(spec) => spec,
            Err(error) => return Ok(Err(error)),
        };
        let old = record.spec.clone();
        let mut result = self.follow(&spec, remounts)?;
        if result.is_ok() {
            self.vm.record.spec = spec;
            result = self.vm.save();
        }
        if result.is_err() {
            let _ = self.follow(&old, remounts)?;
            self.vm.record.spec = old;
        }
        if remounts {
            self.empty_bays()?;
        }
        self.guest.throttle(self.vm.record.spec.rates)?;
        self.uplink.set_policy(&self.vm.record.spec.network.policy)?;
        Ok(result)
    }

    /// Gives the guest the size of `spec`, and if it `remounts` its code disks.
    fn follow(&mut self, spec: &VmSpec, remounts: bool) -> Result<Result<()>> {
        match self.guest.fit(spec)? {
            Ok(()) if remounts => self.mount(&spec.mounts),
            fitted => Ok(fitted),
        }
    }
}
