//! The CPU that a guest has seen, to tell ahead of a move whether another host can stand in for it.

use std::fs::File;

use anyhow::{Context, Result};
use firesteel_devices::state::Section;
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use crate::arch;
use crate::saved::SavedMachine;

#[derive(Serialize, Deserialize)]
pub struct Processor(Section);

impl std::fmt::Debug for Processor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Processor")
    }
}

impl Processor {
    /// That of a guest which has booted on this host.
    pub fn of_host() -> Result<Self> {
        arch::features_offered(&Kvm::new()?).map(Self)
    }

    pub fn of_saved(state: File) -> Result<Self> {
        let saved = SavedMachine::read(state)?;
        arch::features_used(saved.vcpus.first().context("the machine has no vCPU")?).map(Self)
    }

    pub fn check_host(&self) -> Result<()> {
        arch::check_features(&Kvm::new()?, &self.0)
    }
}
